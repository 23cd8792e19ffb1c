"""`ctxmem purge`: erase blocks from every tier."""

import json

import click

from ctxmem.cli.options import json_option, node_option, one_selector, selector_options
from ctxmem.cli.output import as_plain
from ctxmem.cli.remote import call
from ctxmem.v1 import control_pb2 as pb

# The node may first wait for other purges, and for drives that hang.
SLACK_SECONDS = 120


@click.command()
@node_option
@selector_options
@click.option(
    "--wait",
    metavar="SECONDS",
    type=click.IntRange(1, 3600),
    default=60,
    show_default=True,
    help="How long to wait for the bytes to be erased.",
)
@json_option
def purge(node: str, wait: int, as_json: bool, **chosen: str | None) -> None:
    """Hide blocks at once, and erase them from every tier.

    Exits with status 1, and names the tier, if one has not erased them; the node keeps trying.
    """
    request = pb.PurgeRequest(selector=one_selector(chosen), wait_seconds=wait)
    reply = call(node, "Purge", request, pb.PurgeResponse, timeout=wait + SLACK_SECONDS)
    click.echo(
        json.dumps(as_plain(reply), indent=2) if as_json else f"Purged {reply.blocks:,} blocks."
    )
    if reply.failures:
        raise click.ClickException(f"not erased yet on {'; '.join(reply.failures)}")
