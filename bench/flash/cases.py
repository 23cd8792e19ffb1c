"""The cases. Each is run as this module's main, in isolation."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench import isolation
from bench.flash import latency, limits, peer, rates, startup
from bench.flash.rig import Rig
from ctxmem.workload.speed import MIB, Stats


def _cold_get(rig: Rig) -> Stats:
    rates.put(rig)
    return rates.cold_get(rig, lookup=False) | rates.cold_get(rig, lookup=True)


def _prefetch(rig: Rig) -> Stats:
    rates.put(rig)
    return rates.prefetched_get(rig)


def _terabyte(rig: Rig) -> Stats:
    rig = dataclasses.replace(rig, flash="1TB")
    return rates.put(rig) | rates.cold_get(rig, lookup=True)


CASES: dict[str, Callable[[Rig], Stats]] = {
    "cpu": lambda rig: limits.cpu(),
    "fio": limits.fio,
    "put": rates.put,
    "cold-get": _cold_get,
    "prefetch": _prefetch,
    "latency": partial(latency.measure, flash=True),
    "latency-control": partial(latency.measure, flash=False),
    "start-1m": partial(startup.measure, count=1_000_000),
    "start-10m": partial(startup.measure, count=10_000_000),
    "1tb": _terabyte,
    "mooncake": peer.measure,
}
KEEP_THEIR_FILES = ("start-1m", "start-10m")
RUN_ONCE = ("1tb",)  # it measures memory, which does not vary with timing


def run_case(case: str, directory: str, dram_mib: str) -> Stats:
    return CASES[case](Rig(Path(directory), int(dram_mib) * MIB))


if __name__ == "__main__":
    isolation.child_main(run_case)
