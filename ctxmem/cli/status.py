"""`ctxmem status`: what a node holds."""

import json
from typing import Any

import click

from ctxmem.cli.options import json_option, node_option
from ctxmem.cli.remote import node_status
from ctxmem.sizes import format_size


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
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table("Tier", box=box.SIMPLE_HEAD)
    for heading in ("Blocks", "Size", "Stored", "Capacity", "Full"):
        table.add_column(heading, justify="right")
    for name, tier in node["tiers"].items():
        if capacity := tier["capacity_bytes"]:
            sizes = map(format_size, (tier["bytes"], tier["stored_bytes"], capacity))
            full = tier["stored_bytes"] / capacity
            table.add_row(name, f"{tier['blocks']:,}", *sizes, f"{full:.0%}")

    counters = node["counters"]
    hits, asked = counters["lookup_hit_blocks_total"], counters["lookup_blocks_total"]
    click.echo(f"ctxmem {node['version']} on {node['address']}")
    click.echo(f"gRPC on {node['control_address']}, metrics at {node['metrics_url']}")
    Console().print(table)
    click.echo(
        f"Lookups found {hits:,} of {asked:,} blocks" + (f" ({hits / asked:.0%})" if asked else "")
    )
    click.echo(
        f"Blocks stored: {counters['put_stored_blocks_total']:,}, "
        f"read: {counters['get_hit_blocks_total']:,}, "
        f"evicted: {counters['evicted_blocks_total']:,}"
    )
