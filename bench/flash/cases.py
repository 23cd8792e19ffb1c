"""The cases. Each is run as this module's main, in isolation."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench import isolation
from bench.flash import (
    costs,
    full_volume,
    gil,
    latency,
    limits,
    many_segments,
    peer,
    rates,
    startup,
)
from bench.flash.rig import Rig
from ctxmem.workload.speed import MIB, Stats


def _cold_get(rig: Rig) -> Stats:
    rates.put(rig)
    figures = rates.cold_get(rig, lookup=False) | rates.cold_get(rig, lookup=True)
    return figures | rates.cold_get(rig, lookup=True, own_memory=True)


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
    **{case: partial(costs.measure, block_bytes=size) for case, size in costs.CASES.items()},
    "gil-control": gil.control,
    **{
        case: partial(full_volume.measure, live_share=share)
        for case, share in full_volume.CASES.items()
    },
    "many-segments": many_segments.measure,
    "latency": partial(latency.measure, flash=True),
    "latency-control": partial(latency.measure, flash=False),
    "start-1m": partial(startup.measure, count=1_000_000),
    "start-10m": partial(startup.measure, count=10_000_000),
    "1tb": _terabyte,
    "mooncake": peer.measure,
}
KEEP_THEIR_FILES = ("start-1m", "start-10m")
IN_MEMORY = ("many-segments",)
# These take long, or measure what does not vary with timing.
RUN_ONCE = (
    "gil-control",
    *full_volume.CASES,
    "many-segments",
    "latency-control",
    "1tb",
    "mooncake",
)


def run_case(case: str, directory: str, dram_mib: str, segments: str) -> Stats:
    return CASES[case](Rig(Path(directory), int(dram_mib) * MIB, many_segments=int(segments)))


if __name__ == "__main__":
    isolation.child_main(run_case)
