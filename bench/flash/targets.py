"""What the flash tier must reach."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from bench.flash.latency import LOADS, PAUSES
from ctxmem.workload.speed import Stats

CODEC_RATIO, SHARE = 1.4, 0.8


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


def targets(results: dict[str, Stats]) -> Iterator[Target]:
    """Yields the targets whose cases have all run."""
    fio, cpu = results.get("fio"), results.get("cpu")
    if fio and cpu and (get := results.get("cold-get")):
        bound = SHARE * min(CODEC_RATIO * fio["read_gb_per_s"], cpu["get_ceiling_gb_per_s"])
        yield Target("cold get", get["get_gb_per_s"], bound, " GB/s", False)
        yield Target("cold lookup, then get", get["lookup_get_gb_per_s"], bound, " GB/s", False)
    if fio and cpu and (put := results.get("put")):
        bound = SHARE * min(fio["write_gb_per_s"], cpu["put_ceiling_gb_per_s"])
        yield Target("sustained put, none dropped", put["put_gb_per_s"], bound, " GB/s", False)
    if prefetch := results.get("prefetch"):
        ratio = prefetch["dram_hit_gb_per_s"] / prefetch["prefetched_gb_per_s"]
        yield Target("time of a prefetched get / a DRAM hit", ratio, 1.1, "x")
    if latency := results.get("latency"):
        for load in LOADS:
            for style in PAUSES:
                ratio = latency[f"{load}_{style}_p99_us"] / latency[f"idle_{style}_p99_us"]
                yield Target(f"p99 of {style} gets, {load} puts / idle", ratio, 3, "x")
    if million := results.get("start-1m"):
        yield Target("start, 1 million blocks", million["ready_s"], 5, " s")
    if ten_million := results.get("start-10m"):
        yield Target("start, 10 million blocks", ten_million["ready_s"], 50, " s")
        if million:
            ratio = ten_million["ready_s"] / million["ready_s"]
            yield Target("start, 10 million / 1 million", ratio, 10, "x")
    for case, figures in results.items():
        overheads = [value for name, value in figures.items() if name.endswith("_overhead_mib")]
        if overheads and case != "latency-control":
            yield Target(f"peak memory - DRAM - index, {case}", max(overheads), 512, " MiB")
