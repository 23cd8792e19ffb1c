"""`ctxmem ls`: the blocks in a cluster, by model and session."""

import json
from collections.abc import Iterator

import click

from ctxmem.cli.options import json_option, node_option, selector_options, selectors_from
from ctxmem.cli.output import as_plain, print_table, where_columns
from ctxmem.cli.remote import WALK_SECONDS, call, warn_of
from ctxmem.sizes import format_size
from ctxmem.v1 import control_pb2 as pb


@click.command()
@node_option
@selector_options
@click.option(
    "--all",
    "every_page",
    is_flag=True,
    help="Go on past the 500 largest, a page at a time. With --json, each page is one line.",
)
@json_option
def ls(node: str, every_page: bool, as_json: bool, **chosen: str | None) -> None:
    """List what the nodes hold, by namespace and session, largest first."""
    listed = 0
    for page in _pages(node, pb.ListBlocksRequest(selectors=selectors_from(chosen))):
        warn_of(page.missed)
        listed += len(page.groups)
        if as_json:
            click.echo(json.dumps(as_plain(page), indent=None if every_page else 2))
        else:
            _print(page)
        if not every_page:
            break
    if page.total > listed and not as_json:
        advice = (
            "" if every_page else "; see them with --all, or narrow it with --model or --session"
        )
        click.echo(f"and {page.total - listed:,} more{advice}")


def _pages(node: str, request: pb.ListBlocksRequest) -> Iterator[pb.ListBlocksResponse]:
    """Yields the first page even if it is empty."""
    page = call(node, "ListBlocks", request, pb.ListBlocksResponse, WALK_SECONDS)
    yield page
    while tokens := [group.page_token for group in page.groups if group.page_token]:
        request.page_token = tokens[-1]
        page = call(node, "ListBlocks", request, pb.ListBlocksResponse, WALK_SECONDS)
        if page.groups or page.missed:
            yield page


def _print(page: pb.ListBlocksResponse) -> None:
    where = where_columns(page.groups)
    print_table(
        [*map(str.title, where), "Model", "Type", "Session"],
        ["Blocks", "Size", "DRAM", "Flash", "Object"],
        [
            [*(getattr(g, name) for name in where), g.identity.model, g.identity.dtype, g.session,
             g.blocks, format_size(g.bytes), g.dram_blocks, g.flash_blocks, g.object_blocks]
            for g in page.groups
        ],
    )  # fmt: skip
