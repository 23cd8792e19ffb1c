"""The latency of a DRAM get while another process puts."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

import numpy as np

import ctxmem
from bench.flash.rig import (
    BLOCK_BYTES,
    CHAIN_BLOCKS,
    CHAIN_BYTES,
    Rig,
    connect,
    flush,
    namespace,
    real_blocks,
    require,
)
from bench.memory import Peak
from bench.stores.node import Node, start_node
from ctxmem.workload.speed import KIB, MIB, Stats, percentiles, random_keys

GET_BYTES, HOT_BLOCKS = 64 * KIB, 16  # few, so that each is used again before it can be evicted
PACED_GB_PER_S = 0.25
LOADS = {"paced": PACED_GB_PER_S, "saturating": float("inf")}
# In back-to-back gets, a stall delays only one of very many. With pauses between gets, the share
# that it delays grows with its length.
PAUSES = {"tight": 0.0, "spaced": 0.001}
# Spaced gets are few, so their p99 takes longer to settle.
SECONDS = {"tight": 1.0, "spaced": 3.0}
RAMP_SECONDS = 0.5


def measure(rig: Rig, flash: bool) -> Stats:
    with rig.start() if flash else start_node(rig.dram) as node, connect(node.address) as client:
        getter = _Getter(client)
        if flash:
            flush(client)
        figures, peak = getter.measure("idle"), 0
        for load, rate in LOADS.items():
            with _putter(node, rate) as peaks:
                time.sleep(RAMP_SECONDS)
                before, start = node.counters(), time.perf_counter()
                figures |= getter.measure(load)
                after, seconds = node.counters(), time.perf_counter() - start
            blocks = after["put_stored_blocks_total"] - before["put_stored_blocks_total"]
            written = after["flash_written_bytes_total"] - before["flash_written_bytes_total"]
            require(written or not flash, "nothing was written behind")
            figures[f"{load}_put_gb_per_s"] = blocks * BLOCK_BYTES / seconds / 1e9
            peak = max(peak, *peaks)
        counters = node.counters()
    return figures | {
        "gets_not_from_dram": counters["get_cold_blocks_total"] + getter.misses,
        "unwritten_blocks": counters["unwritten_blocks_total"],
        "latency_overhead_mib": peak / MIB,
    }


class _Getter:
    def __init__(self, client: ctxmem.Client) -> None:
        self._cache, self._keys = namespace(client, GET_BYTES), random_keys(HOT_BLOCKS)
        self._blocks = real_blocks()[:HOT_BLOCKS, :GET_BYTES].copy()
        self._buffer = client.alloc(GET_BYTES)
        self.misses = 0
        self._put()

    def measure(self, load: str) -> Stats:
        self._put()  # they may have been evicted while the load ramped up
        figures: Stats = {}
        for style, pause in PAUSES.items():
            figures |= percentiles(f"{load}_{style}", self._gets(pause), SECONDS[style])
        return figures

    def _put(self) -> None:
        self._keys = random_keys(HOT_BLOCKS)
        stored = self._cache.put(self._keys, self._blocks, chain=False).ok.all()
        require(stored, "a put was refused")

    def _gets(self, pause: float) -> Iterator[float]:
        for number in itertools.cycle(range(HOT_BLOCKS)):
            if pause:
                time.sleep(pause)
            key, start = self._keys[number : number + 1], time.perf_counter()
            result = self._cache.get(key, self._buffer)
            duration = time.perf_counter() - start
            if result.ok[0]:
                require(np.array_equal(self._buffer, self._blocks[number]), "wrong bytes")
                yield duration
            else:
                self.misses += 1
                self._put()


@contextlib.contextmanager
def _putter(node: Node, gb_per_s: float) -> Iterator[list[int]]:
    """Runs a process that puts during the `with` block.

    Afterwards, the yielded list holds the node's peak memory.
    """
    context, peaks = multiprocessing.get_context("spawn"), list[int]()
    near, far = context.Pipe()
    arguments = node.address, node.process.pid, gb_per_s, far
    process = context.Process(target=_put_until_told, args=arguments, daemon=True)
    process.start()
    far.close()
    near.recv()
    yield peaks
    near.send(None)
    peaks.append(near.recv())
    process.join()


def _put_until_told(address: str, pid: int, gb_per_s: float, pipe: Connection) -> None:
    # Memory is sampled from here, since a thread beside the getter would take its GIL.
    with connect(address) as client, Peak(pid) as peak:
        slot = client.alloc(CHAIN_BYTES)
        slot[:] = real_blocks().reshape(-1)
        cache = namespace(client)
        pipe.send(None)
        due = time.monotonic()
        while not pipe.poll(max(0.0, due - time.monotonic())):
            require(cache.put(random_keys(CHAIN_BLOCKS), slot).ok.all(), "a put was refused")
            due += CHAIN_BYTES / 1e9 / gb_per_s
        client.flush()  # so that the next load starts with nothing dirty
    pipe.send(peak.bytes)
