"""The result of a call for one block. The values travel on the wire."""

import enum


class Status(enum.IntEnum):
    """What became of one block."""

    OK = 0
    MISSING = 1  # never stored, evicted, expired or purged
    FULL = 2  # storing it would evict its own prefix, or blocks that are worth more
    TOO_LARGE = 3  # larger than the node's DRAM
    BUSY = 4  # the node could not get to it in time
    UNREADABLE = 5  # a cold tier failed, or its copy was damaged
    UNAVAILABLE = 6  # no node answered
    DEADLINE = 7
    CANCELLED = 8
