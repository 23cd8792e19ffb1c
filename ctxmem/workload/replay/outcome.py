"""The settings and the results of a replay, whether simulated or live."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ctxmem.workload.traces.trace import Counts, Trace

INTERVALS = 60  # how many intervals a timeline has

Advance = Callable[[int], None]  # a progress callback, given the number of steps just done


@dataclass(frozen=True)
class Engines:
    """The engines in front of the node, each with an LRU prefix cache in HBM."""

    count: int = 1
    hbm_blocks: int = 0
    routing: str = "sticky"
    seed: int = 0

    def route(self, trace: Trace) -> Counts:
        if self.routing == "sticky":
            return trace.session % self.count
        return np.random.default_rng(self.seed).integers(self.count, size=len(trace))


@dataclass(frozen=True)
class Setup:
    dram_blocks: int
    flash_blocks: int = 0
    policy: str | None = "adaptive"  # None for a live node, which has its own
    hints: bool = False
    engines: Engines = Engines()
    packing: float = 1.0  # how many packed blocks take the DRAM and the link of one plain block

    @property
    def held_in_dram(self) -> int:
        return int(self.dram_blocks * self.packing)

    @property
    def capacity_blocks(self) -> int:
        """Flash keeps a copy of what DRAM holds, so the two do not add up."""
        return max(self.held_in_dram, self.flash_blocks)


@dataclass(frozen=True, eq=False)
class Outcome:
    """Block counts for each request.

    A live node reports only totals of flash hits and writes, so the growth between two readings is
    assigned to the request just before the later one.
    """

    hbm_hits: Counts
    node_hits: Counts
    flash_hits: Counts  # those of `node_hits` that were not in DRAM
    flash_writes: Counts

    @property
    def hits(self) -> Counts:
        return self.hbm_hits + self.node_hits


def token_rates(trace: Trace, outcome: Outcome) -> tuple[float, float]:
    """Returns the tokens a second that the node serves, and that the engines still compute."""
    computed = trace.recomputed_tokens(outcome.hits)
    served = trace.recomputed_tokens(outcome.hbm_hits) - computed
    return trace.steady_rate(served), trace.steady_rate(computed)


def intervals(trace: Trace) -> NDArray[np.int64]:
    """Which of the timeline's equal intervals each request falls in."""
    return trace.time_ms * INTERVALS // (int(trace.time_ms[-1]) + 1)
