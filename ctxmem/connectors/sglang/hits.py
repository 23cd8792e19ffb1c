"""Where a hit can end, for a pool that must be restored beside the KV pages."""

import numpy as np
from numpy.typing import NDArray


def restorable_ends(stored: NDArray[np.bool_], window: int) -> NDArray[np.bool_]:
    """Element i is True if the `window` pages up to and including page i are all stored."""
    pages = np.arange(len(stored))
    last_gap = np.maximum.accumulate(np.where(stored, -1, pages))
    return (last_gap < 0) | (pages - last_gap >= window)


def longest(ends: NDArray[np.bool_]) -> int:
    """Returns the length in pages of the longest restorable prefix."""
    return int(np.flatnonzero(ends)[-1]) + 1 if ends.any() else 0
