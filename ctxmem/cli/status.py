"""`ctxmem status`: what a node holds."""

import json
from typing import Any

import click

from ctxmem.cli.options import json_option, node_option
from ctxmem.cli.output import print_table
from ctxmem.cli.remote import node_status
from ctxmem.sizes import format_size

_NOTICES = {
    "turned_away_blocks_total": "Blocks turned away by the dwpd budget",
    "old_key_segments": "Segments under an old key",
    "unerased_segments": "Segments still to be erased",
}


@click.command()
@node_option
@json_option
def status(node: str, as_json: bool) -> None:
    """Show what a node holds and how often it hits."""
    report = node_status(node)
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        for one in report["nodes"]:
            _show(one)


def _show(node: dict[str, Any]) -> None:
    rows = []
    for name, tier in node["tiers"].items():
        if capacity := tier["capacity_bytes"]:
            sizes = map(format_size, (tier["bytes"], tier["stored_bytes"], capacity))
            full = tier["stored_bytes"] / capacity
            ratio = f"{tier['bytes'] / tier['stored_bytes']:.2f}x" if tier["stored_bytes"] else ""
            rows.append([name, tier["blocks"], *sizes, f"{full:.0%}", ratio])

    counters = node["counters"]
    hits, asked = counters["lookup_hit_blocks_total"], counters["lookup_blocks_total"]
    click.echo(f"ctxmem {node['version']} on {node['address']}")
    click.echo(f"gRPC on {node['control_address']}, metrics at {node['metrics_url']}")
    print_table(["Tier"], ["Blocks", "Size", "Stored", "Capacity", "Full", "Ratio"], rows)
    click.echo(
        f"Lookups found {hits:,} of {asked:,} blocks" + (f" ({hits / asked:.0%})" if asked else "")
    )
    click.echo(
        f"Blocks stored: {counters['put_stored_blocks_total']:,}, "
        f"read: {counters['get_hit_blocks_total']:,}, "
        f"evicted: {counters['evicted_blocks_total']:,}"
    )
    if node["tiers"]["flash"]["capacity_bytes"]:
        click.echo(
            f"Flash written: {format_size(counters['flash_written_bytes_total'])}, "
            f"{node['flash_dwpd']:.2f} drive writes per day"
        )
    for name, label in _NOTICES.items():
        if count := counters.get(name):
            click.echo(f"{label}: {count:,}")
    for tier in ("flash", "object"):
        if failing := counters.get(f"{tier}_volumes_failing"):
            click.echo(f"{failing} {tier} volume(s) cannot be written; the node's log says why")
