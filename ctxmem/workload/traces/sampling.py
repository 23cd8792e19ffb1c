"""A smaller trace that hits nearly as often, for the many simulations of a curve or a search."""

from dataclasses import replace

import numpy as np

from ctxmem.workload.traces.forest import NO_BLOCK
from ctxmem.workload.traces.trace import Trace

_ENOUGH_BLOCKS = 6_000_000  # requested in all; they take about a second to simulate
_LEAST_BLOCKS_A_REQUEST = 128  # with fewer, rounding a prompt's length would show in the hits


def sampling_step(trace: Trace) -> int:
    """Returns how many blocks one may stand for, which is 1 for a small trace or short prompts."""
    blocks = int(trace.blocks.sum())
    return max(1, min(blocks // _ENOUGH_BLOCKS, blocks // len(trace) // _LEAST_BLOCKS_A_REQUEST))


def sampled(trace: Trace, step: int) -> Trace:
    """Keeps one block in `step` along each chain: the middle one, so that lengths round evenly."""
    if step == 1:
        return trace
    depth, past_middle = np.divmod(trace.depth + step // 2, step)
    kept = past_middle == 0
    # Each block's nearest ancestor that is kept, or itself. The added last entry is NO_BLOCK's.
    nearest = np.append(np.where(kept, np.arange(len(kept)), trace.parent), NO_BLOCK)
    for _ in range(step.bit_length()):
        nearest = nearest[nearest]
    renumbered = np.append(np.cumsum(kept) - 1, NO_BLOCK)[nearest]
    return replace(
        trace,
        block_tokens=trace.block_tokens * step,
        parent=renumbered[trace.parent[kept]].astype(np.int32),
        depth=depth[kept],
        leaf=renumbered[trace.leaf],
    )
