"""`ctxmem cluster`: changes to a cluster that `ctxmem init` has set up."""

import shlex
from pathlib import Path

import click

from ctxmem.addresses import format_address
from ctxmem.cluster.trial import write_files
from ctxmem.node import values
from ctxmem.node.trial_changes import Files, TrialDirectory

_RELOAD = "Copy each node's ctxmem.toml to its host, and send the node SIGHUP"

_directory_argument = click.argument(
    "directory", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
)


@click.group()
def cluster() -> None:
    """Change the files that `ctxmem init` has written. Each command says what to do next."""


@cluster.command()
@_directory_argument
@click.argument(
    "address", metavar="HOST:PORT", type=lambda text: format_address(*values.as_peer(text))
)
def add_node(directory: Path, address: str) -> None:
    """Add a node, with the tenants of the first one."""
    name, files = TrialDirectory(directory).add_node(address)
    settings = shlex.quote(str(directory / name / "ctxmem.toml"))
    _write(directory, files, f"Start it on its host:\n\n  ctxmem serve --config {settings}")


@cluster.command()
@_directory_argument
@click.argument("name", type=values.as_name)
def add_tenant(directory: Path, name: str) -> None:
    """Add a tenant, with a token."""
    files = TrialDirectory(directory).add_tenant(name)
    _write(directory, files, f"{_RELOAD}. Then give the tenant tenants/{name}.* and ca.pem.")


@cluster.command()
@_directory_argument
@click.argument("name")
@click.option("--finish", is_flag=True, help="Revoke all but the newest token.")
def rotate_token(directory: Path, name: str, finish: bool) -> None:
    """Give a tenant, admin or monitor a new token. The old one works until --finish."""
    trial = TrialDirectory(directory)
    holder = trial.holder_named(name)
    if finish:
        advice = f"{_RELOAD}. Clients with an old token then lose their connections."
        return _write(directory, trial.revoke_old_tokens(holder), advice)
    advice = (
        f"{_RELOAD}. Only then hand out {holder}.token and restart its clients. "
        "Last, run this again with --finish."
    )
    return _write(directory, trial.add_token(holder), advice)


@cluster.command()
@_directory_argument
def renew(directory: Path) -> None:
    """Renew every certificate for a year, with the same keys."""
    advice = (
        "Copy them to their hosts, in any order. Nodes take theirs within seconds. "
        "Restart etcd and the clients before the old ca.pem expires."
    )
    _write(directory, TrialDirectory(directory).renew(), advice)


def _write(directory: Path, files: Files, advice: str) -> None:
    write_files(directory, files)
    click.echo(f"Wrote {', '.join(files)}.\n{advice}")
