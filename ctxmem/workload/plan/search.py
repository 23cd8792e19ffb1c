"""The search for the DRAM and the flash that a trace needs."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace

from ctxmem.workload.replay.curves import Estimator
from ctxmem.workload.replay.outcome import Advance, Setup
from ctxmem.workload.replay.simulation import hbm_hits
from ctxmem.workload.traces.trace import Trace

# A suggested size must give this share of the hits that an unbounded node would add to HBM's.
DRAM_GOAL, FLASH_GOAL = 0.8, 0.99

_SIZES_PER_DOUBLING, _DOUBLINGS = 4, 12
MOST_SIMULATIONS = 2 * (_SIZES_PER_DOUBLING * _DOUBLINGS).bit_length()


@dataclass(frozen=True)
class SizeTried:
    capacity_bytes: float
    hit_rate: float


class SizeSearch:
    """Sizes are counts of blocks held. Packing shrinks the DRAM that those take, not the flash."""

    def __init__(self, trace: Trace, setup: Setup, advance: Advance) -> None:
        self._setup, self._advance = setup, advance
        self.estimator = Estimator(trace, setup)
        steps = range(_SIZES_PER_DOUBLING * _DOUBLINGS + 1)
        unique = len(trace.parent)
        self._sizes = sorted({math.ceil(unique / 2 ** (n / _SIZES_PER_DOUBLING)) for n in steps})
        self._hit_rates: dict[int, float] = {}

    def run(self) -> Setup:
        """Returns the setup with a size for DRAM, and for flash unless that is given or useless."""
        given = self._setup
        dram = math.ceil((held := self._smallest(DRAM_GOAL)) / given.packing)
        flash = given.flash_blocks or self._smallest(FLASH_GOAL)
        flash = flash if flash > held else given.flash_blocks
        return replace(given, dram_blocks=dram, flash_blocks=flash)

    def sizes_tried(self, block_bytes: float) -> list[SizeTried]:
        return [SizeTried(n * block_bytes, rate) for n, rate in sorted(self._hit_rates.items())]

    def _smallest(self, goal: float) -> int:
        """Bisects for the smallest size that meets `goal`, assuming that hits grow with size."""
        sample = self.estimator.sample
        alone = sample.share(hbm_hits(sample, self.estimator.setup.engines))

        def reaches(size: int) -> bool:
            if size not in self._hit_rates:
                self._hit_rates[size] = self.estimator.hit_rate(size, self._setup.policy)
            self._advance(1)
            return self._hit_rates[size] - alone >= goal * (sample.ideal_hit_rate - alone)

        return self._sizes[bisect_left(self._sizes[:-1], True, key=reaches)]
