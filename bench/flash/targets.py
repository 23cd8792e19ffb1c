"""What the flash tier must reach."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from bench.flash import full_volume
from bench.flash.latency import LOADS, PAUSES
from ctxmem.workload.speed import MIB, Stats

GET_OF_FIO, GET_OF_CEILING, PUT_SHARE = 1.25, 0.85, 0.8
CALLS = {"put": "puts", "get": "cold gets", "lookup_get": "cold gets after lookups"}

Results = dict[str, Stats]


@dataclass(frozen=True)
class Target:
    name: str
    measured: float
    bound: float
    unit: str
    at_most: bool = True

    @property
    def met(self) -> bool:
        return self.measured <= self.bound if self.at_most else self.measured >= self.bound


def targets(results: Results) -> Iterator[Target]:
    """Yields the targets whose cases have all run."""
    for group in (_rates, _costs, _full_volume, _many_segments, _latency, _start, _memory):
        yield from group(results)


def _rates(results: Results) -> Iterator[Target]:
    fio, cpu = results.get("fio"), results.get("cpu")
    if fio and cpu and (get := results.get("cold-get")):
        bound = min(GET_OF_FIO * fio["read_gb_per_s"], GET_OF_CEILING * cpu["get_ceiling_gb_per_s"])
        names = {
            "get": "cold get",
            "lookup_get": "cold lookup, then get",
            "own_lookup_get": "cold lookup, then get into the caller's own memory",
        }
        for figure, name in names.items():
            yield Target(name, get[f"{figure}_gb_per_s"], bound, " GB/s", False)
    if fio and cpu and (put := results.get("put")):
        bound = PUT_SHARE * min(fio["write_gb_per_s"], cpu["put_ceiling_gb_per_s"])
        yield Target("sustained put, none dropped", put["put_gb_per_s"], bound, " GB/s", False)
    if prefetch := results.get("prefetch"):
        ratio = prefetch["dram_hit_gb_per_s"] / prefetch["prefetched_gb_per_s"]
        yield Target("time of a prefetched get / a DRAM hit", ratio, 1.1, "x")


def _costs(results: Results) -> Iterator[Target]:
    if (small := results.get("costs-16KiB")) and (large := results.get("costs-1MiB")):
        for call, name in CALLS.items():
            ratio = small[f"{call}_node_cpu_s_per_gb"] / large[f"{call}_node_cpu_s_per_gb"]
            yield Target(f"node CPU a byte at 16 KiB / 1 MiB, {name}", ratio, 1.5, "x")
    if medium := results.get("costs-64KiB"):
        for call, name in CALLS.items():
            yield Target(f"GIL a GB at 64 KiB, {name}", medium[f"{call}_gil_ms_per_gb"], 10, " ms")


def _full_volume(results: Results) -> Iterator[Target]:
    for case in full_volume.CASES:
        if full := results.get(case):
            ratio = full["full_put_gb_per_s"] / full["empty_put_gb_per_s"]
            yield Target(f"puts against an empty volume, {case}", ratio, 0.8, "x", False)
            yield Target(f"write amplification, {case}", full["write_amplification"], 1.3, "x")
            # Dropping the working set would meet the other two targets.
            hits = full["working_set_hits_percent"]
            yield Target(f"hits of the working set, {case}", hits, 99, "%", False)


def _many_segments(results: Results) -> Iterator[Target]:
    if both := results.get("many-segments"):
        many, few = (f"{both[f'{name}_segments']:,.0f}" for name in ("many", "few"))
        for call in ("put", "get"):
            ratio = both[f"many_{call}_gb_per_s"] / both[f"few_{call}_gb_per_s"]
            yield Target(f"{CALLS[call]}, {many} segments / {few}", ratio, 0.9, "x", False)
        yield Target(f"idle CPU, {many} segments", both["many_idle_percent"], 1, "% of a core")


def _latency(results: Results) -> Iterator[Target]:
    if latency := results.get("latency"):
        for load in LOADS:
            for style in PAUSES:
                ratio = latency[f"{load}_{style}_p99_us"] / latency[f"idle_{style}_p99_us"]
                bound = 2 if (load, style) == ("paced", "spaced") else 3
                yield Target(f"p99 of {style} gets, {load} puts / idle", ratio, bound, "x")


def _start(results: Results) -> Iterator[Target]:
    if one := results.get("start-1m"):
        yield Target("start with 1 million blocks, all served", one["all_served_s"], 5, " s")
    if ten := results.get("start-10m"):
        yield Target("start with 10 million blocks, DRAM served", ten["dram_served_s"], 1, " s")
        yield Target("start with 10 million blocks, all served", ten["all_served_s"], 6, " s")
        yield Target("memory a cold block, of 10 million", ten["bytes_per_cold_block"], 64, " B")
    if one and ten:
        # The difference leaves out the buffers and caches that any start fills.
        added = (ten["index_mib"] - one["index_mib"]) * MIB / 9_000_000
        yield Target("memory a cold block, from 1 to 10 million", added, 64, " B")


def _memory(results: Results) -> Iterator[Target]:
    for case, figures in results.items():
        overheads = [value for name, value in figures.items() if name.endswith("_overhead_mib")]
        if overheads and case != "latency-control":
            yield Target(f"peak memory - DRAM - index, {case}", max(overheads), 512, " MiB")
