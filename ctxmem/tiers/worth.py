"""How much a block deserves space and writes on a tier that cannot keep everything."""

import numpy as np

from ctxmem._native import Worth
from ctxmem.tiers.buffers import Buffer

__all__ = ["ABOVE_ANY_WORTH", "Worth", "as_worth"]

# As a threshold, this admits no block.
ABOVE_ANY_WORTH = max(Worth) + 1


def as_worth(values: bytearray) -> Buffer:
    return np.frombuffer(values, np.uint8)
