"""What ctxmem must reach, mostly as ratios to what was measured beside it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from bench.dram.memory import FILL_SIZES
from ctxmem.workload.speed import LOOKUP_COUNTS, SIZES, Stats


@dataclass(frozen=True)
class Target:
    case: str
    figure: str
    baseline: str | None  # the case to compare with; without one, the figure stands alone
    bound: float
    at_most: bool = False

    def measured(self, results: dict[str, Stats]) -> float | None:
        """None if a case did not run. A ratio above 1 is always in ctxmem's favour."""
        ours = results.get(self.case, {}).get(self.figure)
        if ours is None or self.baseline is None:
            return ours
        theirs = results.get(self.baseline, {}).get(self.figure)
        if theirs is None:
            return None
        return theirs / ours if self.figure.endswith("_us") else ours / theirs

    def met_by(self, value: float) -> bool:
        return value <= self.bound if self.at_most else value >= self.bound


def _rates(
    case: str,
    sizes: Iterable[str],
    baseline: str,
    bound: float,
    calls: Iterable[str] = ("put", "get"),
) -> list[Target]:
    figures = [f"{call}_{size}_gb_per_s" for size in sizes for call in calls]
    return [Target(case, figure, baseline, bound) for figure in figures]


TARGETS = (
    *_rates("ctxmem-shm", SIZES, "mooncake-shm", 2),
    *_rates("ctxmem-tcp", ("1MiB", "8MiB"), "mooncake-tcp", 2),
    *_rates("ctxmem-tcp", ("1MiB", "8MiB"), "valkey", 1.2),
    *_rates("ctxmem-tcp", ("1MiB", "8MiB"), "tcp-2", 0.8),
    *_rates("ctxmem-tcp", ("64KiB",), "valkey", 1),
    *_rates("ctxmem-tls", SIZES, "mooncake-tcp", 1),
    Target("ctxmem-tcp", "one_get_p50_us", "valkey", 1),
    *(
        Target(f"ctxmem-{transport}", f"lookup_{count}_p50_us", f"mooncake-{transport}", 10)
        for transport in ("shm", "tcp")
        for count in LOOKUP_COUNTS
    ),
    *_rates("ctxmem-shm-owned", ("64KiB",), "mooncake-shm", 1.25),
    *(
        target
        for case in ("ctxmem-shm-owned", "ctxmem-shm-owned-parts")
        for target in (
            *_rates(case, ("1MiB", "8MiB"), "ctxmem-shm", 0.9, ["get"]),
            *_rates(case, ("1MiB", "8MiB"), "mooncake-shm", 1.8, ["get"]),
            *_rates(case, ("1MiB", "8MiB"), "mooncake-shm", 1.25, ["put"]),
        )
    ),
    *_rates("ctxmem-shm-parts", ("1MiB",), "ctxmem-shm", 0.8),
    *(Target("payload", f"payload_share_{size}", None, 0.95) for size in FILL_SIZES),
    Target("index", "index_bytes_per_block", None, 128, at_most=True),
)
