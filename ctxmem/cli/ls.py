"""`ctxmem ls`: the blocks in a cluster, by model and session."""

import json

import click

from ctxmem.cli.options import json_option, node_option, selector_options, selectors_from
from ctxmem.cli.output import as_plain, print_table, where_columns
from ctxmem.cli.remote import WALK_SECONDS, call, warn_of
from ctxmem.sizes import format_size
from ctxmem.v1 import control_pb2 as pb


@click.command()
@node_option
@selector_options
@json_option
def ls(node: str, as_json: bool, **chosen: str | None) -> None:
    """List what the nodes hold, by namespace and session, largest first."""
    request = pb.ListBlocksRequest(selectors=selectors_from(chosen))
    reply = call(node, "ListBlocks", request, pb.ListBlocksResponse, WALK_SECONDS)
    warn_of(reply.missed)
    if as_json:
        return click.echo(json.dumps(as_plain(reply), indent=2))
    where = where_columns(reply.groups)
    print_table(
        [*map(str.title, where), "Model", "Type", "Session"],
        ["Blocks", "Size", "DRAM", "Flash", "Object"],
        [
            [*(getattr(g, name) for name in where), g.identity.model, g.identity.dtype, g.session,
             g.blocks, format_size(g.bytes), g.dram_blocks, g.flash_blocks, g.object_blocks]
            for g in reply.groups
        ],
    )  # fmt: skip
    if reply.total > len(reply.groups):
        click.echo(
            f"and {reply.total - len(reply.groups):,} more; narrow it with --model or --session"
        )
