"""Driving the node's own store on a virtual clock."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ctxmem import _native
from ctxmem.workload.replay.outcome import Advance, Engines, Outcome, Setup
from ctxmem.workload.traces.trace import Counts, Trace

POLICIES = ("adaptive", "lru")

_SLICE_REQUESTS = 512  # requests per native call; progress and Ctrl-C are handled in between


@dataclass(frozen=True)
class Bandwidths:
    """Bytes per second, for modelling load times. Queueing is not modelled."""

    link: float
    flash: float

    @property
    def from_flash(self) -> float:
        return min(self.link, self.flash)

    def load_seconds(self, outcome: Outcome, block_bytes: float) -> NDArray[np.float64]:
        dram_hits = outcome.node_hits - outcome.flash_hits
        return block_bytes * (dram_hits / self.link + outcome.flash_hits / self.from_flash)


def hbm_hits(trace: Trace, engines: Engines) -> Counts:
    if not engines.hbm_blocks:
        return np.zeros(len(trace), np.int64)
    hits = _native.lru_hits(trace.parent, trace.leaf, engines.route(trace), engines.hbm_blocks)
    return np.frombuffer(hits, np.int64)


def simulate(trace: Trace, setup: Setup, advance: Advance = lambda requests: None) -> Outcome:
    nothing, hbm = np.zeros(len(trace), np.int64), hbm_hits(trace, setup.engines)
    columns = [
        trace.time_ms,
        trace.leaf,
        trace.session if trace.named_sessions else nothing - 1,
        hbm,
        trace.hint if setup.hints else nothing,
        trace.time_ms + trace.response_ms,
    ]
    requests = np.stack(columns, axis=1)
    simulator = _native.Simulator(
        trace.parent, setup.policy or POLICIES[0], setup.held_in_dram, setup.flash_blocks
    )
    results = np.zeros((len(trace), 3), np.int64)
    for start in range(0, len(trace), _SLICE_REQUESTS):
        blocks = trace.blocks[start : start + _SLICE_REQUESTS]
        asking = start + np.flatnonzero(blocks)  # a prompt may be shorter than a block
        if len(asking):
            played = simulator.run(requests[asking])
            results[asking] = np.frombuffer(played, np.int64).reshape(-1, 3)
        advance(len(blocks))
    dram, flash, written = results.T
    return Outcome(hbm, dram + flash, flash, written)


def hit_rate(trace: Trace, setup: Setup) -> float:
    return trace.share(simulate(trace, setup).hits)


def gain_from_packing(trace: Trace, setup: Setup, outcome: Outcome) -> float | None:
    """The share of all blocks that hit in DRAM only because they are packed."""
    if setup.packing == 1:
        return None
    plain = simulate(trace, replace(setup, packing=1))
    return trace.share(outcome.hits - outcome.flash_hits) - trace.share(
        plain.hits - plain.flash_hits
    )


def optimal_hit_rate(trace: Trace, setup: Setup) -> float:
    """Returns the hit rate of an offline-optimal cache the size of the node plus all HBM."""
    capacity = setup.capacity_blocks + setup.engines.count * setup.engines.hbm_blocks
    leaves = trace.leaf[trace.blocks > 0].astype(np.int32)
    return _native.optimum(trace.parent, leaves, capacity) / int(trace.blocks.sum())
