"""`ctxmem locate`: which nodes, tiers and drives hold some blocks."""

import json
import re

import click

from ctxmem.cli.options import json_option, narrowed, node_option, one_selector, selector_options
from ctxmem.cli.output import as_plain, print_table
from ctxmem.cli.remote import WALK_SECONDS, call, warn_of
from ctxmem.v1 import control_pb2 as pb


@click.command()
@click.argument("keys", nargs=-1, metavar="[KEY]...")
@node_option
@selector_options
@json_option
def locate(keys: tuple[str, ...], node: str, as_json: bool, **chosen: str | None) -> None:
    """Show where blocks are: those with the KEYs (32 hex digits each), or those of one option."""
    selectors, tenant = narrowed(chosen)
    if len(selectors) + bool(keys) > 1 or not (selectors or keys or tenant):
        raise click.UsageError("give keys, or one of --session, --salt, --model and --tenant")
    if bad := [key for key in keys if not re.fullmatch("[0-9a-fA-F]{32}", key)]:
        raise click.UsageError(f"{bad[0]!r} is not a key of 32 hex digits")
    selector = None if keys else one_selector(chosen)[0]
    request = pb.LocateRequest(keys=bytes.fromhex("".join(keys)), selector=selector, tenant=tenant)
    reply = call(node, "Locate", request, pb.LocateResponse, WALK_SECONDS)
    warn_of(reply.missed)
    if as_json:
        return click.echo(json.dumps(as_plain(reply), indent=2))
    texts, figures = ["Node", "Tier", "Volume"], ["Blocks"]
    rows: list[list[str | int]] = [[p.node, p.tier, p.volume, p.blocks] for p in reply.places]
    if keys:
        texts, figures = ["Key", "Tenant", "Model", "Session", *texts, "Segment"], []
        rows = [
            [
                p.key.hex(),
                p.tenant,
                p.identity.model,
                p.session,
                p.node,
                p.tier,
                p.volume,
                p.segment,
            ]
            for p in reply.places
        ]
    print_table(texts, figures, rows)
