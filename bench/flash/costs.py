"""What a cold byte costs the node at one block size: its CPU time, and its time under the GIL.

The blocks move from and into the caller's own memory. The client then copies what it gets, so the
node's CPU time for a get is that of the cold path alone.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from bench import system
from bench.flash.gil import GilClock
from bench.flash.rig import CHAIN_BYTES, Chains, Rig, chain_keys, connect, flush, require
from bench.stores.node import Node
from ctxmem.workload.speed import KIB, MIB, Meter, Stats

CASES = {"costs-16KiB": 16 * KIB, "costs-64KiB": 64 * KIB, "costs-1MiB": MIB}


def measure(rig: Rig, block_bytes: int) -> Stats:
    """Puts the working set through the flush, and gets it after each of two restarts."""
    gil = GilClock(rig.directory)
    rig = dataclasses.replace(rig, wrapper=gil.wrapper)
    keys = [chain_keys(chain, CHAIN_BYTES // block_bytes) for chain in range(rig.chains)]
    figures: Stats = {}

    @contextlib.contextmanager
    def timed(name: str, node: Node) -> Iterator[None]:
        cpu, gb = system.cpu_clock(node.process), rig.working_set / 1e9
        held_before, cpu_before = gil.read(), cpu()
        with Meter() as meter:
            yield
        held, seconds = gil.read().since(held_before), cpu() - cpu_before
        figures[f"{name}_gb_per_s"] = gb / meter.wall
        figures[f"{name}_node_cpu_s_per_gb"] = seconds / gb
        figures[f"{name}_gil_ms_per_gb"] = held.seconds * 1e3 / gb
        figures[f"{name}_gil_cpu_ms_per_gb"] = held.cpu_seconds * 1e3 / gb

    with rig.start() as node, connect(node.address) as client:
        chains = Chains(client, len(keys), block_bytes, own_memory=True)
        chains.fill(keys)
        with timed("put", node):
            chains.put(keys)
            flush(client)
        counters = node.counters()
        require(counters["flash_bytes"] >= rig.working_set, "some blocks are not on flash")
        figures["compression_ratio"] = counters["flash_bytes"] / counters["flash_stored_bytes"]
        node.stop()
    chains.verify_and_clear(keys)
    for name, lookup in (("get", False), ("lookup_get", True)):
        rig.drop_page_cache()
        with rig.start() as node, connect(node.address) as client:
            require(not node.counters()["dram_blocks"], "DRAM is not empty after a restart")
            chains.attach(client)
            with timed(name, node):
                chains.get(keys, lookup)
            node.stop()
        chains.verify_and_clear(keys)
    return figures
