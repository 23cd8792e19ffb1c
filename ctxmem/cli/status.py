"""`ctxmem status`: what a node holds."""

import json
import sys
from typing import Any

import click

from ctxmem.addresses import split_addresses
from ctxmem.cli.options import json_option, node_option
from ctxmem.cli.output import print_table
from ctxmem.cli.remote import node_status, warn_of
from ctxmem.sizes import format_size
from ctxmem.v1 import control_pb2 as pb

_NOTICES = {
    "turned_away_blocks_total": "Blocks turned away by the dwpd budget",
    "old_key_segments": "Segments under an old key",
    "unerased_segments": "Segments still to be erased",
}


@click.command()
@node_option
@json_option
def status(node: str, as_json: bool) -> None:
    """Show what each node holds and how often it hits.

    Exits with status 1 if a node that --node names does not answer.
    """
    report = node_status(node)
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        for number, one in enumerate(report["nodes"]):
            click.echo("\n" * bool(number), nl=False)
            _show(one)
    warn_of(pb.Missed(**one) for one in report["missed"])
    if {one["node"] for one in report["missed"]} & set(split_addresses(node)):
        sys.exit(1)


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
    role = f", demoting to {node['demote_to']}" if node["demote_to"] else ""
    state = "" if node["state"] == "serving" else f", closed by a drain ({node['state']})"
    click.echo(f"ctxmem {node['version']} on {node['address']}{role}{state}")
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
    if node["tiers"]["flash"]["capacity_bytes"] and "flash_written_bytes_total" in counters:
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
        if loading := counters.get(f"{tier}_volumes_loading"):
            click.echo(f"{loading} {tier} volume(s) are still loading")
    for name, what in (("etcd", "etcd"), ("peer", node["demote_to"])):
        if counters.get(f"{name}_failing"):
            click.echo(f"It cannot reach {what}; the node's log says why")
    if node["tenants"]:
        rows = [_tenant_row(name, counters) for name, counters in node["tenants"].items()]
        print_table(["Tenant"], ["Blocks", "Size", "Quota", "Hits"], rows)


def _tenant_row(name: str, counters: dict[str, int]) -> list[str | int]:
    quota, asked = counters["quota_bytes"], counters["lookup_blocks_total"]
    hits = f"{counters['lookup_hit_blocks_total'] / asked:.0%}" if asked else ""
    size = format_size(counters["bytes"])
    return [name, counters["blocks"], size, format_size(quota) if quota else "", hits]
