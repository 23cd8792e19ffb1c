"""`ctxmem forget`: take a node that will never return off the roster."""

import click

from ctxmem.cli.options import node_option
from ctxmem.cli.remote import call
from ctxmem.v1 import control_pb2 as pb


@click.command()
@click.argument("address", metavar="HOST:PORT")
@node_option
def forget(address: str, node: str) -> None:
    """Stop counting an absent node as missed by each status and purge.

    Destroy its drives first: purges from now on are not kept for it.
    """
    call(node, "Forget", pb.ForgetRequest(node=address), pb.ForgetResponse)
    click.echo(f"Forgot {address}.")
