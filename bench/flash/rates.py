"""Sustained puts, cold gets, and gets after a prefetch.

One thread makes the calls. Puts are timed to the end of the flush, and cold gets follow a restart
with the page cache dropped.
"""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Iterator

from bench import system
from bench.flash.rig import (
    CHAIN_BLOCKS,
    CHAIN_BYTES,
    Chains,
    Rig,
    chain_keys,
    connect,
    require,
)
from bench.memory import Peak
from bench.stores.node import Node
from ctxmem.workload.speed import MIB, Bytes, Meter, Stats


def put(rig: Rig) -> Stats:
    """Measures the put rate, from the first put to the end of the flush."""
    keys = _keys(rig)
    with rig.start() as node:
        with connect(node.address) as client, Peak(node.process.pid) as peak:
            chains = Chains(client, len(keys))
            chains.fill(keys)
            with _meter(node) as meter:
                chains.put(keys)
                synced = client.flush()
            counters = node.counters()
            unwritten = counters["unwritten_blocks_total"]
            require(synced and not unwritten, f"flush: {synced}; {unwritten:.0f} blocks unwritten")
            require(counters["flash_bytes"] >= rig.working_set, "some blocks are not on flash")
        node.stop()
    return meter.rates("put", rig.working_set) | {
        "unwritten_blocks": unwritten,
        "compression_ratio": counters["flash_bytes"] / counters["flash_stored_bytes"],
        "put_overhead_mib": peak.bytes / MIB,
    }


def cold_get(rig: Rig, lookup: bool, own_memory: bool = False) -> Stats:
    """Reads what `put` left. With `lookup`, each get follows a lookup, which is timed too."""
    keys, name = _keys(rig), "own_" * own_memory + "lookup_" * lookup + "get"
    with _restarted(rig, len(keys), own_memory) as (node, chains), Peak(node.process.pid) as peak:
        with _meter(node) as meter:
            chains.get(keys, lookup)
        chains.verify_and_clear(keys)
    overhead = peak.bytes / MIB
    return meter.rates(name, rig.working_set) | {f"{name}_overhead_mib": overhead}


def prefetched_get(rig: Rig) -> Stats:
    """Prefetches and gets what `put` left, half the DRAM at a time.

    Each get is then repeated, to measure a plain DRAM hit for comparison.
    """
    keys, step = _keys(rig), rig.dram // 2 // CHAIN_BYTES
    first, again = [], []
    with _restarted(rig, step) as (node, chains), Peak(node.process.pid) as peak:
        for start in range(0, len(keys) - step + 1, step):
            group = keys[start : start + step]
            for chain in group:
                chains.lookup(chain)
            first.append(_settled_get(node, chains, group))
            again.append(_settled_get(node, chains, group))
        cold = node.counters()["get_cold_blocks_total"]
    return {
        "prefetched_gb_per_s": statistics.median(first),
        "dram_hit_gb_per_s": statistics.median(again),
        "still_cold_share": cold / (len(first) * step * CHAIN_BLOCKS),
        "prefetch_overhead_mib": peak.bytes / MIB,
    }


def _settled_get(node: Node, chains: Chains, keys: list[Bytes]) -> float:
    while True:
        time.sleep(0.05)  # sleep before both kinds of get, so that the cores are equally idle
        counters = node.counters()
        if not (counters["prefetch_queued_blocks"] or counters["loading_bytes"]):
            break
    with Meter() as meter:
        chains.get(keys)
    chains.verify_and_clear(keys)
    return len(keys) * CHAIN_BYTES / meter.wall / 1e9


@contextlib.contextmanager
def _restarted(rig: Rig, count: int, own_memory: bool = False) -> Iterator[tuple[Node, Chains]]:
    rig.drop_page_cache()
    with rig.start() as node:
        require(not node.counters()["dram_blocks"], "DRAM is not empty after a restart")
        with connect(node.address) as client:
            yield node, Chains(client, count, own_memory=own_memory)
        node.stop()


def _keys(rig: Rig) -> list[Bytes]:
    return [chain_keys(chain) for chain in range(rig.chains)]


def _meter(node: Node) -> Meter:
    return Meter([system.cpu_clock(node.process)])
