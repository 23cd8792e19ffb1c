"""Numbering a trace's unique blocks.

An agent's request repeats thousands of ids and adds a few. So ids stay text: the repeated part
is compared with memcmp, and only the new part is checked and kept.
"""

import re
from array import array
from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

NO_BLOCK = -1

_ID_LIST = re.compile(r'"hash_ids"\s*:\s*\[')
_IDS = re.compile(r"(?:-?[0-9]+,)*")


def quote_id_lists(text: str) -> str:
    """Turns the brackets of each `hash_ids` list into quotes, so that JSON leaves it as text."""
    pieces, done, end = [], 0, 0
    while (match := _ID_LIST.search(text, end)) and (end := text.find("]", match.end())) >= 0:
        ids = text[match.end() : end]
        # Leave other lists as they are, so that the parser or the format's model reports the error.
        if '"' not in ids and "\\" not in ids:
            pieces += [text[done : match.end() - 1], ids]
            done = end + 1
    return '"'.join([*pieces, text[done:]])


class _Run(NamedTuple):
    """The blocks that one request added. They have consecutive numbers."""

    ids: str  # each ends in a comma
    first: int


class Forest:
    """The trace's prefix trees.

    A block is a (parent, id) pair, so ids need not be chained hashes.
    """

    def __init__(self) -> None:
        self._parent, self._depth = array("i"), array("i")
        self.new_scope()

    def __len__(self) -> int:
        return len(self._parent)

    def new_scope(self) -> None:
        """Starts a new scope of ids. Later ids never match earlier ones."""
        self._runs: dict[tuple[int, str], _Run] = {}  # by parent and first id
        self._last_ids = ""
        # For each run that the last chain passed through: the offset in its ids and the block at
        # which it left the run.
        self._last_path = [(0, NO_BLOCK)]

    def add(self, ids: str) -> int:
        """Adds a chain of comma-separated ids and returns its last block. Raises ValueError."""
        ids, path = _normalised(ids), self._last_path
        # Resume from the last run that this chain shares with the previous one.
        shared = _common_length(self._last_ids, ids, 0)
        del path[bisect_left(path, shared, lo=1, key=lambda step: step[0]) :]
        self._last_ids = ids
        offset, block = path[-1]
        while offset < len(ids):
            key = block, ids[offset : ids.index(",", offset)]
            if key not in self._runs:
                rest = _checked(ids[offset:])
                self._runs[key] = _Run(rest, len(self))
                self.grow(block, rest.count(","))
            run = self._runs[key]
            length = _common_length(run.ids, ids, offset)
            offset, block = offset + length, run.first + run.ids.count(",", 0, length) - 1
            path.append((offset, block))
        return block

    def grow(self, parent: int, count: int) -> int:
        """Adds a chain of `count` blocks after `parent`, and returns its last."""
        if not count:
            return parent
        first, depth = len(self), self.depth(parent)
        self._parent.append(parent)
        self._parent.extend(range(first, first + count - 1))
        self._depth.extend(range(depth + 1, depth + 1 + count))
        return first + count - 1

    def parent(self, block: int) -> int:
        return self._parent[block]

    def depth(self, block: int) -> int:
        """The length of the chain that ends with this block."""
        return 0 if block == NO_BLOCK else self._depth[block]

    def arrays(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Each block's parent and depth."""
        return np.array(self._parent, np.int32), np.array(self._depth, np.int32)


def run_starts(parent: NDArray[np.int32]) -> NDArray[np.int32]:
    """For each block, its furthest ancestor from which the chain's numbers are consecutive."""
    numbers = np.arange(len(parent), dtype=np.int32)
    return np.maximum.accumulate(np.where(parent == numbers - 1, 0, numbers))


def _normalised(ids: str) -> str:
    if " " in ids:
        ids = ids.replace(", ", ",")
    if any(space in ids for space in " \t\r\n"):
        ids = ",".join(map(str.strip, ids.split(",")))
    return ids + "," if ids else ""


def _checked(ids: str) -> str:
    if not _IDS.fullmatch(ids):
        wrong = next(one for one in ids.split(",") if not _IDS.fullmatch(one + ","))
        raise ValueError(f"{wrong!r:.40} is not a whole number")
    return ids


def _common_length(known: str, ids: str, offset: int) -> int:
    """Returns the length in characters of the whole ids that start `known` and `ids[offset:]`."""
    if ids.startswith(known, offset):
        return len(known)
    low, high = 0, len(known)  # the first `low` characters agree, and the first `high` do not
    while high - low > 1:
        middle = (low + high) // 2
        if ids.startswith(known[low:middle], offset + low):
            low = middle
        else:
            high = middle
    return known.rfind(",", 0, low) + 1
