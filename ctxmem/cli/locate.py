"""`ctxmem locate`: which tiers and drives hold some blocks."""

import json
import re

import click

from ctxmem.cli.options import json_option, node_option, selector_options, selectors_from
from ctxmem.cli.output import as_plain, print_table
from ctxmem.cli.remote import call
from ctxmem.v1 import control_pb2 as pb


@click.command()
@click.argument("keys", nargs=-1, metavar="[KEY]...")
@node_option
@selector_options
@json_option
def locate(keys: tuple[str, ...], node: str, as_json: bool, **chosen: str | None) -> None:
    """Show where blocks are: those with the KEYs (32 hex digits each), or those of one option."""
    selectors = selectors_from(chosen)
    if len(selectors) + bool(keys) != 1:
        raise click.UsageError("give keys, or one of --session, --salt, --model and --tenant")
    if bad := [key for key in keys if not re.fullmatch("[0-9a-fA-F]{32}", key)]:
        raise click.UsageError(f"{bad[0]!r} is not a key of 32 hex digits")
    request = pb.LocateRequest(
        keys=bytes.fromhex("".join(keys)), selector=next(iter(selectors), None)
    )
    reply = call(node, "Locate", request, pb.LocateResponse, timeout=60)
    if as_json:
        click.echo(json.dumps(as_plain(reply), indent=2))
    elif keys:
        print_table(
            ["Key", "Model", "Session", "Tier", "Volume", "Segment"],
            [],
            [
                [p.key.hex(), p.identity.model, p.session, p.tier, p.volume, p.segment]
                for p in reply.places
            ],
        )
    else:
        print_table(
            ["Tier", "Volume"], ["Blocks"], [[p.tier, p.volume, p.blocks] for p in reply.places]
        )
