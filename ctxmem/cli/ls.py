"""`ctxmem ls`: the blocks on a node, by model and session."""

import json

import click

from ctxmem.cli.options import json_option, node_option, selector_options, selectors_from
from ctxmem.cli.output import as_plain, print_table
from ctxmem.cli.remote import call
from ctxmem.sizes import format_size
from ctxmem.v1 import control_pb2 as pb


@click.command()
@node_option
@selector_options
@json_option
def ls(node: str, as_json: bool, **chosen: str | None) -> None:
    """List what a node holds, by namespace and session, largest first."""
    request = pb.ListBlocksRequest(selectors=selectors_from(chosen))
    reply = call(node, "ListBlocks", request, pb.ListBlocksResponse, timeout=60)
    if as_json:
        return click.echo(json.dumps(as_plain(reply), indent=2))
    print_table(
        ["Model", "Type", "Session"],
        ["Blocks", "Size", "DRAM", "Flash", "Object"],
        [
            [g.identity.model, g.identity.dtype, g.session, g.blocks, format_size(g.bytes),
             g.dram_blocks, g.flash_blocks, g.object_blocks]
            for g in reply.groups
        ],
    )  # fmt: skip
    if reply.total > len(reply.groups):
        click.echo(
            f"and {reply.total - len(reply.groups):,} more; narrow it with --model or --session"
        )
