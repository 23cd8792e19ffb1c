"""`ctxmem top`: a live view of a cluster."""

import contextlib
import json
import os
import select
import sys
import termios
import time
import tty
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import click
from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

import ctxmem
from ctxmem.cli.options import json_option, node_option
from ctxmem.cli.remote import WALK_SECONDS, call, node_status
from ctxmem.cluster.activity import activity
from ctxmem.errors import DeniedError
from ctxmem.sizes import format_size
from ctxmem.text import printable
from ctxmem.v1 import control_pb2 as pb

SESSIONS = 10
# A node of the first release walks its index for a listing, so listings get this share of the time.
LISTING_SHARE = 0.02
_TIERS = {"dram": "DRAM", "flash": "Flash", "object": "Object"}

View = dict[str, Any]


@click.command()
@node_option
@click.option(
    "--interval",
    metavar="SECONDS",
    type=click.FloatRange(0.1, 3600),
    default=2,
    show_default=True,
    help="The time that each view covers.",
)
@click.option("--once", is_flag=True, help="Print one view and exit, as it does into a pipe.")
@json_option
def top(node: str, interval: float, once: bool, as_json: bool) -> None:
    """Watch the nodes, their tiers, the hit rate, the throughput and the largest sessions.

    Press q or Ctrl-C to end it. With --json it prints one view.
    """
    if once or as_json or not sys.stdout.isatty():
        if problem := (view := next(_views(node, interval, time.sleep))).get("problem"):
            raise click.ClickException(problem)
        return click.echo(json.dumps(view, indent=2)) if as_json else _print(view)
    with contextlib.suppress(KeyboardInterrupt), _keyboard() as wait:
        views = _views(node, interval, wait)
        # A wrong address is an error, and a later outage is a line in the view.
        with Live(_render(next(views)), screen=True, auto_refresh=False) as live:
            for view in views:
                live.update(_render(view), refresh=True)


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[float], None]]:
    """Gives a way to wait, which q interrupts as Ctrl-C does."""

    def wait(seconds: float) -> None:
        until = time.monotonic() + seconds
        while select.select([sys.stdin], [], [], max(0.0, until - time.monotonic()))[0]:
            typed = os.read(sys.stdin.fileno(), 64)
            if not typed or b"q" in typed.lower():
                raise KeyboardInterrupt

    if not sys.stdin.isatty():
        yield time.sleep
        return
    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin, termios.TCSANOW)
    try:
        yield wait
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)


def _print(view: View) -> None:
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(_render(view))


def _views(addresses: str, interval: float, wait: Callable[[float], None]) -> Iterator[View]:
    before, began = node_status(addresses), time.monotonic()
    sessions, next_listing = None, 0.0
    while True:
        wait(interval)
        try:
            addresses, after = _status_from_any(addresses, before)
            now = time.monotonic()
            if now >= next_listing:
                sessions = _largest_sessions(addresses)
                next_listing = now + (time.monotonic() - now) / LISTING_SHARE
        except ctxmem.Error as error:
            yield {"problem": str(error)}
            continue
        yield activity(before, after, now - began) | {"sessions": sessions}
        before, began = after, now


def _status_from_any(addresses: str, last: View) -> tuple[str, View]:
    """Turns to another node of the last view if need be. Returns whom to ask from now on."""
    try:
        return addresses, node_status(addresses)
    except ctxmem.ConnectError:
        for node in last["nodes"] if len(last["nodes"]) > 1 else ():
            with contextlib.suppress(ctxmem.ConnectError):
                return node["address"], node_status(node["address"])
        raise


def _largest_sessions(addresses: str) -> list[View] | None:
    """Returns None if the token may not list sessions."""
    request, reply = pb.ListBlocksRequest(), pb.ListBlocksResponse
    try:
        groups = call(addresses, "ListBlocks", request, reply, WALK_SECONDS).groups
    except DeniedError:
        return None
    sums: defaultdict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for group in groups:
        own = group.blocks - group.peer_blocks  # the node behind lists those
        sums[group.session, group.tenant, group.identity.model].update(
            blocks=own, bytes=group.bytes * own // group.blocks, dram_blocks=group.dram_blocks
        )
    largest = sorted(sums.items(), key=lambda item: -item[1]["bytes"])[:SESSIONS]
    return [{"session": s, "tenant": t, "model": m, **held} for (s, t, m), held in largest]


def _render(view: View) -> Group:
    if problem := view.get("problem"):
        return Group(Text(f"{printable(problem)}; retrying", "red"))
    asked = view["asked_blocks"]
    hit_rate = f"Hit rate {_share(view['hit_rate'])} of {asked:,} blocks"
    saved = f"{view['saved_tokens_per_s']:,.0f} tokens/s saved"
    ever = _share(view["hit_rate_since_start"])
    away = [printable(f"{one['node']}: {one['cause']}") for one in view["missed"]]
    return Group(
        Text(f"{hit_rate}, {saved}; {ever} since the nodes started", "bold"),
        Text(f"Hits    {_shares(view['hits'], asked)}"),
        Text(f"Misses  {_shares(view['misses'], asked)}"),
        Text(
            f"Moved   get {_rate(view['get_bytes_per_s'])}   put {_rate(view['put_bytes_per_s'])}"
        ),
        _nodes_table(view["nodes"]),
        *(Text(line, "red") for line in away),
        _sessions_table(view["sessions"]),
    )


def _nodes_table(nodes: list[View]) -> Table:
    tiers = [tier for tier in _TIERS if any(n["tiers"][tier]["capacity_bytes"] for n in nodes)]
    table = _table(["Node", "State"], [*map(_TIERS.__getitem__, tiers), "Get", "Put"])
    for node in sorted(nodes, key=lambda node: node["address"]):
        table.add_row(
            Text(printable(node["address"])),
            Text(node["state"], "green" if node["state"] == "serving" else "red"),
            *(_fullness(node["tiers"][tier]) for tier in tiers),
            _rate(node["get_bytes_per_s"]),
            _rate(node["put_bytes_per_s"]),
        )
    return table


def _sessions_table(sessions: list[View] | None) -> Table | Text:
    if sessions is None:
        return Text("Listing sessions needs a tenant's or the admin token.", "dim")
    table = _table(["Session", "Tenant", "Model"], ["Blocks", "Size", "In DRAM"])
    for one in sessions:
        table.add_row(
            *(Text(printable(one[name] or "(none)")) for name in ("session", "tenant", "model")),
            f"{one['blocks']:,}",
            format_size(one["bytes"]),
            _share(min(1, one["dram_blocks"] / max(1, one["blocks"]))),
        )
    return table


def _table(texts: list[str], figures: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in texts:
        # Names of sessions often differ only at their ends.
        table.add_column(heading, overflow="fold" if heading == "Session" else "ellipsis")
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _fullness(tier: Mapping[str, int]) -> str:
    size = tier["capacity_bytes"]
    return f"{tier['stored_bytes'] / size:.0%} of {format_size(size)}" if size else ""


def _rate(bytes_per_s: float) -> str:
    return (
        f"{bytes_per_s / 1e9:.2f} GB/s" if bytes_per_s >= 1e9 else f"{bytes_per_s / 1e6:.1f} MB/s"
    )


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _shares(counts: Mapping[str, int], whole: int) -> str:
    ranked = sorted(counts.items(), key=lambda item: -item[1])
    return "   ".join(f"{name.replace('_', ' ')} {count / whole:.0%}" for name, count in ranked)
