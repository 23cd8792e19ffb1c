"""`ctxmem ls`: the blocks in a cluster, by model and session."""

import json
from collections.abc import Iterable, Iterator

import click

from ctxmem.cli.options import json_option, node_option, selector_options, selectors_from
from ctxmem.cli.output import as_plain, print_table, where_columns
from ctxmem.cli.remote import WALK_SECONDS, call, warn_of
from ctxmem.sizes import format_size
from ctxmem.types.differences import are_rivals, differing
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
    where, variants = where_columns(page.groups), _variants(page.groups)
    print_table(
        [*map(str.title, where), "Model", "Type", "Session", *["Differs in"] * bool(variants)],
        ["Blocks", "Size", "DRAM", "Flash", "Object"],
        [
            [*(getattr(g, name) for name in where), g.identity.model, g.identity.dtype, g.session,
             *[variants.get(_name_of(g), "")] * bool(variants),
             g.blocks, format_size(g.bytes), g.dram_blocks, g.flash_blocks, g.object_blocks]
            for g in page.groups
        ],
    )  # fmt: skip


def _name_of(group: pb.BlockGroup) -> tuple[str, bytes]:
    return group.tenant, group.identity.SerializeToString()


def _variants(groups: Iterable[pb.BlockGroup]) -> dict[tuple[str, bytes], str]:
    """For each namespace that has a rival, its settings that differ from the nearest one's."""
    identities = {_name_of(group): group.identity for group in groups}
    variants = {}
    for name, ours in identities.items():
        same_tenant = (theirs for other, theirs in identities.items() if other[0] == name[0])
        if rivals := [differing(ours, one) for one in same_tenant if are_rivals(ours, one)]:
            nearest = min(rivals, key=len).items()
            variants[name] = ", ".join(f"{field}={value}" for field, (value, _) in nearest)
    return variants
