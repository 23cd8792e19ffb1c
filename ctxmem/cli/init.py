"""`ctxmem init`: the certificates, tokens and settings of a trial cluster."""

import shlex
from pathlib import Path

import click

from ctxmem.addresses import format_address, split_addresses
from ctxmem.cluster.trial import Trial, write_files
from ctxmem.node import values

_NODES = "127.0.0.1:7420,127.0.0.1:7430,127.0.0.1:7440"


def _reachable(text: str) -> str:
    return format_address(*values.as_peer(text))


def _nodes(text: str) -> list[str]:
    return split_addresses(",".join(map(_reachable, text.split(","))))


def _tenants(text: str) -> list[str]:
    return list(dict.fromkeys(values.as_name(name.strip()) for name in text.split(",")))


@click.command()
@click.argument("directory", type=click.Path(file_okay=False, resolve_path=True, path_type=Path))
@click.option(
    "--nodes", metavar="HOST:PORT,...", type=_nodes, default=_NODES, show_default=True,
    help="Each node's address, as clients will reach it.",
)  # fmt: skip
@click.option(
    "--tenants", metavar="NAME,...", type=_tenants, default="default", show_default=True,
    help="Each gets a token.",
)  # fmt: skip
@click.option(
    "--etcd", metavar="IP:PORT", type=_reachable, default="127.0.0.1:2379", show_default=True,
    help="Where etcd will listen; it takes the next port too.",
)  # fmt: skip
@click.option("--mutual", is_flag=True, help="Demand a certificate of each client too.")
def init(directory: Path, nodes: list[str], tenants: list[str], etcd: str, mutual: bool) -> None:
    """Write all that a cluster with TLS and tenants needs into DIRECTORY, which must be empty."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if any(directory.iterdir()):
            raise click.ClickException(f"{directory} is not empty; its keys would be lost")
        write_files(directory, Trial(directory, nodes, tenants, etcd, mutual).files())
    except OSError as error:
        raise click.ClickException(f"cannot write {error.filename}: {error.strerror}") from error

    def path(name: str) -> str:
        return shlex.quote(str(directory / name))

    click.echo("Start etcd and the nodes, each on its host, with these files at the same paths:\n")
    click.echo(f"  etcd --config-file {path('etcd/etcd.yaml')}")
    for number in range(1, len(nodes) + 1):
        click.echo(f"  ctxmem serve --config {path(f'node{number}/ctxmem.toml')}")
    click.echo(f"\nAs the operator:\n\n  . {path('admin.env')} && ctxmem status")
    click.echo(f"\nAs a tenant:\n\n  . {path(f'tenants/{tenants[0]}.env')} && ctxmem connect vllm")
