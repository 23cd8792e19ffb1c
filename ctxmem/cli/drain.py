"""`ctxmem drain`: empty a node into the others."""

import json
import time

import click

from ctxmem.addresses import split_addresses
from ctxmem.cli.options import json_option, node_option
from ctxmem.cli.output import as_plain
from ctxmem.cli.progress import progress
from ctxmem.cli.remote import WALK_SECONDS, call
from ctxmem.sizes import format_size
from ctxmem.v1 import control_pb2 as pb

POLL_SECONDS = 0.1

Request, Response = pb.DrainRequest, pb.DrainResponse


@click.command()
@node_option
@click.option("--to", metavar="HOST:PORT,...", help="The other nodes, if there is no etcd.")
@click.option("--cancel", is_flag=True, help="Stop draining, and take puts again.")
@json_option
def drain(node: str, to: str | None, cancel: bool, as_json: bool) -> None:
    """Move a node's blocks to the others, so that it can be stopped without a miss.

    The node serves gets throughout, and takes no puts until its restart or --cancel. It goes on
    if this command is interrupted. Exits with status 1 if a block is on no other node.
    """
    action = Request.CANCEL if cancel else Request.START
    request = Request(action=action, to=split_addresses(to) if to else [])
    reply = call(node, "Drain", request, Response, WALK_SECONDS)
    if not cancel:
        reply = _follow(node, reply)
    if as_json:
        state = Response.State.Name(reply.state).lower()
        click.echo(json.dumps({**as_plain(reply), "state": state}, indent=2))
    if reply.state == Response.INCOMPLETE or (reply.state == Response.SERVING and not cancel):
        raise click.ClickException(f"not drained: {reply.note or 'it was cancelled'}")
    if not as_json:
        click.echo(_summary(reply))


def _follow(node: str, reply: pb.DrainResponse) -> pb.DrainResponse:
    with progress("Draining", 100) as advance:
        shown = 0
        while reply.state == Response.DRAINING:
            time.sleep(POLL_SECONDS)
            reply = call(node, "Drain", Request(), Response)
            percent = min(100, 100 * reply.chains_done // max(1, reply.chains))
            advance(percent - shown)
            shown = percent
    return reply


def _summary(reply: pb.DrainResponse) -> str:
    if reply.state == Response.SERVING:
        return "The node takes puts again."
    amount = f"{reply.blocks:,} blocks ({format_size(reply.bytes)})"
    if reply.state == Response.COPIED:
        return f"Copied {amount}; {reply.note}. It can be stopped."
    return f"Moved {amount}. The node is empty, and can be stopped."
