"""`ctxmem serve`: run a node in the foreground."""

import faulthandler
import logging
import signal
import threading
from pathlib import Path

import click

from ctxmem import logs
from ctxmem.addresses import DEFAULT_ADDRESS
from ctxmem.errors import Error
from ctxmem.node import systemd
from ctxmem.node.signals import Signals
from ctxmem.text import printable

log = logging.getLogger(__name__)


@click.command()
@click.option(
    "--config",
    "file",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="A TOML file of settings, which the other flags override.",
)
@click.option(
    "--listen",
    metavar="HOST:PORT",
    help=f"Where clients connect; port 0 picks a free one.  [default: {DEFAULT_ADDRESS}]",
)
@click.option("--dram", metavar="SIZE", help="Memory for blocks, such as 64GiB.  [default: 1GiB]")
@click.option(
    "--dram-file",
    metavar="PATH",
    help="Keep DRAM in this file, on tmpfs or hugetlbfs, so that it outlives the node.",
)
@click.option(
    "--flash", metavar="DIR:SIZE", multiple=True, help="A flash drive; repeat it for each."
)
@click.option("--object", metavar="URL", help="An object tier: s3://, gs://, az:// or file://.")
@click.option("--state", metavar="DIR", help="Where cold tiers keep their index and master key.")
@click.option(
    "--policy", metavar="NAME", help="What to evict: adaptive or lru.  [default: adaptive]"
)
@click.option("--ttl", metavar="TIME", help="How long an unused block is kept, such as 1h.")
@click.option("--etcd", metavar="URL", multiple=True, help="Join the cluster that this etcd keeps.")
@click.option(
    "--advertise", metavar="HOST[:PORT]", help="How others reach this node.  [default: --listen]"
)
@click.option("--demote-to", metavar="HOST:PORT", help="Be a pool node in front of that node.")
@click.option(
    "--insecure",
    is_flag=True,
    help="Allow listening beyond loopback, although the node has no authentication.",
)
@click.option("--check", is_flag=True, help="Validate the settings and exit, changing nothing.")
def serve(file: Path | None, check: bool, **flags: object) -> None:
    """Run a node until SIGTERM or SIGINT. SIGHUP reloads tenants, tokens and certificates."""
    given = {name: value for name, value in flags.items() if value not in (False, ())}
    if check:
        return _check(file, given)
    _start_logging()
    signals = Signals()

    from ctxmem.node.config import load_config
    from ctxmem.node.node import Node

    with Node(load_config(file, **given)) as node:
        serving = f"STATUS=Serving on {node.address}"
        signals.started()
        click.echo(f"ctxmem ready on {node.address}")
        systemd.notify("READY=1", serving)
        while (received := signals.wait()) == signal.SIGHUP:
            systemd.notify("RELOADING=1")
            log.info("reading the settings again")
            try:
                node.reload(load_config(file, **given))
            except Error as error:
                log.error("not reloaded: %s", error)
                systemd.notify("READY=1", f"{serving}; the last reload failed, see the log")
            else:
                log.info("reloaded")
                systemd.notify("READY=1", serving)
        log.info("stopping on %s", received.name)
        extension = f"EXTEND_TIMEOUT_USEC={node.stop_seconds * 1e6:.0f}"
        systemd.notify("STOPPING=1", "STATUS=Writing out DRAM", extension)
    log.info("stopped")


def _check(file: Path | None, flags: dict[str, object]) -> None:
    from ctxmem.node import preflight
    from ctxmem.node.config import load_config

    for lack in preflight.check(load_config(file, True, **flags)):
        click.echo(printable(f"Warning: {lack}"), err=True)
    click.echo("The settings are valid.")


def _start_logging() -> None:
    logs.start(systemd.stderr_is_journal())
    threading.excepthook = lambda death: log.error(
        "the %s thread has died", death.thread and death.thread.name, exc_info=death.exc_value
    )
    faulthandler.enable()  # a watchdog's SIGABRT then shows where each thread was
