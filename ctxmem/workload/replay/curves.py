"""Hit rates at many capacities."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from ctxmem.workload.replay.outcome import Advance, Setup
from ctxmem.workload.replay.simulation import POLICIES, hit_rate, optimal_hit_rate
from ctxmem.workload.traces.sampling import sampled, sampling_step
from ctxmem.workload.traces.trace import Trace

CURVE_POINTS = 7

_MAX_THREADS = 4  # each thread holds a whole store in memory


class Estimator:
    """Simulates nodes without flash or packing on a sample of a trace's blocks. Thread-safe."""

    def __init__(self, trace: Trace, setup: Setup) -> None:
        self.step = sampling_step(trace)
        self.sample = sampled(trace, self.step)
        engines = replace(setup.engines, hbm_blocks=self._scaled(setup.engines.hbm_blocks))
        self.setup = replace(setup, flash_blocks=0, packing=1, engines=engines)

    def hit_rate(self, dram_blocks: int, policy: str | None) -> float:
        sized = replace(self.setup, dram_blocks=self._scaled(dram_blocks), policy=policy)
        return hit_rate(self.sample, sized)

    def _scaled(self, blocks: int) -> int:
        return blocks and max(1, round(blocks / self.step))


@dataclass(frozen=True)
class CurvePoint:
    """Hit rates of a node with that many blocks of DRAM and no flash."""

    capacity_blocks: int
    adaptive: float
    lru: float
    optimum: float


@dataclass(frozen=True)
class Curve:
    points: list[CurvePoint]
    sampling_step: int  # of the two policies; the optimum is exact


def capacity_curve(trace: Trace, setup: Setup, advance: Advance) -> Curve:
    """Simulates doublings and halvings of the setup's capacity, up to one that holds everything."""
    largest = setup.capacity_blocks << CURVE_POINTS // 2
    while largest >= 2 * len(trace.parent) and largest > setup.capacity_blocks:
        largest //= 2
    capacities = sorted({max(largest >> step, 1) for step in range(CURVE_POINTS)})
    plain = replace(setup, flash_blocks=0, packing=1)
    estimator = Estimator(trace, plain)

    def point(capacity: int) -> CurvePoint:
        adaptive, lru = (estimator.hit_rate(capacity, policy) for policy in POLICIES)
        optimum = optimal_hit_rate(trace, replace(plain, dram_blocks=capacity))
        advance(1)
        return CurvePoint(capacity, adaptive, lru, optimum)

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS)) as pool:
        return Curve(list(pool.map(point, capacities)), estimator.step)
