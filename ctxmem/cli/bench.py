"""`ctxmem bench`: the speed of a running node, as this host sees it."""

from __future__ import annotations

import json
from collections.abc import Sequence

import click
import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

import ctxmem
from ctxmem.cli.options import json_option, node_option
from ctxmem.cli.remote import node_status
from ctxmem.sizes import format_size, parse_size
from ctxmem.workload import speed

BUFFERS = {
    "registered": "from client.alloc",
    "caller_owned": "the caller's own",
    "scattered": f"in {speed.PARTS} parts",
}
SLOW_LINK_BYTES_PER_S = 50e6


def _parse_working_set(context: click.Context, parameter: click.Parameter, text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error
    if size < speed.LARGEST:
        raise click.BadParameter(f"it must hold one block of {format_size(speed.LARGEST)}")
    return size


@click.command()
@node_option
@click.option(
    "--transport",
    type=click.Choice(["auto", "rdma", "shm", "tcp"]),
    default="auto",
    show_default=True,
    help="How the payload moves.",
)
@click.option(
    "--working-set",
    metavar="SIZE",
    default="1GiB",
    show_default=True,
    callback=_parse_working_set,
    help="Bytes to put and get for each figure; at most half of the node's DRAM is used.",
)
@json_option
def bench(node: str, transport: str, working_set: int, as_json: bool) -> None:
    """Measure a node's put, get and lookup speed from this host.

    This can evict cached blocks: it writes about nine times the working set, in a namespace of
    its own and with a short time to live. Every byte that it gets is verified.
    """
    with ctxmem.connect(node, transport=transport) as client:
        working_set = _fit(working_set, node)
        used = client.transport
        try:
            figures = _measure(client, working_set)
        except speed.MeasurementError as error:
            raise click.ClickException(f"The benchmark stopped: {error}.") from error
    if as_json:
        report = {"node": node, "transport": used, "working_set_bytes": working_set}
        click.echo(json.dumps({**report, "figures": figures}, indent=2))
    else:
        click.echo(f"{node} over {used}, working set {format_size(working_set)}")
        Console().print(_rates_table(figures), _latency_table(figures["registered"]))


def _fit(wanted: int, node: str) -> int:
    dram: int = min(n["tiers"]["dram"]["capacity_bytes"] for n in node_status(node)["nodes"])
    fitted = min(wanted, dram // 2) // speed.LARGEST * speed.LARGEST
    if not fitted:
        raise click.ClickException(
            f"The node has {format_size(dram)} of DRAM, "
            f"and the benchmark needs {format_size(2 * speed.LARGEST)}."
        )
    if wanted > dram // 2:
        click.echo(f"Using a working set of {format_size(fitted)} to fit the node.", err=True)
    if fitted < speed.RING_BYTES:
        click.echo("So small a working set may stay in the CPU's cache and look fast.", err=True)
    return fitted


def _measure(client: ctxmem.Client, working_set: int) -> dict[str, speed.Stats]:
    ttl = 60 + 2 * working_set / SLOW_LINK_BYTES_PER_S  # long enough to put and get the whole set
    registered = client.alloc(min(working_set, speed.RING_BYTES))
    owned = np.empty(len(registered), np.uint8)
    plan: dict[str, tuple[speed.ClientStore, Sequence[str]]] = {
        "registered": (speed.ClientStore(client, registered, ttl), tuple(speed.SIZES)),
        "caller_owned": (speed.ClientStore(client, owned, ttl), tuple(speed.SIZES)),
        "scattered": (speed.PagedStore(client, registered, ttl), ("1MiB",)),
    }
    figures = {}
    for name, (store, sizes) in plan.items():

        def progress(step: str, name: str = name) -> None:
            click.echo(f"Buffer {BUFFERS[name]}: {step}", err=True)

        measured = speed.measure(store, working_set, sizes, name == "registered", progress)
        # The node's CPU time is not visible from here, so label the figures as the client's.
        figures[name] = {k.replace("_cpu_", "_client_cpu_"): v for k, v in measured.items()}
    return figures


def _table(first: str, others: Sequence[str]) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD)
    for heading in others:
        table.add_column(heading, justify="right")
    return table


def _rates_table(figures: dict[str, speed.Stats]) -> Table:
    table = _table("GB/s", list(speed.SIZES))
    for name, measured in figures.items():
        for call in ("put", "get"):
            rates = [measured.get(f"{call}_{size}_gb_per_s") for size in speed.SIZES]
            cells = ["" if rate is None else f"{rate:.2f}" for rate in rates]
            table.add_row(f"{call}, buffer {BUFFERS[name]}", *cells)
    return table


def _latency_table(measured: speed.Stats) -> Table:
    table = _table("Microseconds", ["p50", "p99"])
    calls = {"one_get": "get of one 64KiB block"}
    calls |= {f"lookup_{count}": f"lookup of {count:,} keys" for count in speed.LOOKUP_COUNTS}
    for name, title in calls.items():
        table.add_row(title, *(f"{measured[f'{name}_{p}_us']:,.0f}" for p in ("p50", "p99")))
    return table
