"""How much a block deserves space and writes on a tier that cannot keep everything."""

import enum

import numpy as np

from ctxmem.tiers.buffers import Buffer


class Worth(enum.IntEnum):
    """The first three values must match the native TierPort's."""

    DEAD = 0
    LIVE = 1
    WANTED = 2
    UNMATCHED = 3  # a threshold that no block reaches


def as_worth(values: bytearray) -> Buffer:
    return np.frombuffer(values, np.uint8)
