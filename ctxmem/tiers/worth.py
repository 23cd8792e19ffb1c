"""What a block is worth to a tier that cannot keep everything."""

import enum

import numpy as np

from ctxmem.tiers.buffers import Buffer


class Worth(enum.IntEnum):
    """The first three as in native/store/tier_port.h."""

    DEAD = 0
    LIVE = 1
    WANTED = 2
    UNMATCHED = 3  # a bar that no block meets


def as_worth(values: bytearray) -> Buffer:
    return np.frombuffer(values, np.uint8)
