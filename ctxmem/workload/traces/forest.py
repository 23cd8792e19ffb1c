"""Numbering a trace's unique blocks.

An agent's request repeats thousands of ids and adds a few. So a list of ids stays text, which the
native builder reads, and Python never makes a number of an id.
"""

import re

import numpy as np
from numpy.typing import NDArray

from ctxmem import _native

NO_BLOCK = -1

_ID_LIST = re.compile(r'("hash_ids"\s*:\s*)(\[[^\]]*\]?)')
_ID = re.compile(r"\s*-?[0-9]+\s*", re.ASCII)


def quote_id_lists(text: str) -> str:
    """Turns the brackets of each `hash_ids` list into quotes, so that JSON leaves it as text."""
    pieces = _ID_LIST.split(text)
    # Other lists stay as they are, so that the parser or the format's reader reports the error.
    pieces[2::3] = [
        ids if '"' in ids or "\\" in ids or ids[-1] != "]" else f'"{ids[1:-1]}"'
        for ids in pieces[2::3]
    ]
    return "".join(pieces)


class Forest(_native.ForestBuilder):
    """The trace's prefix trees."""

    def add_ids(self, ids: str) -> int:
        """Adds a chain of comma-separated ids and returns its last block. Raises ValueError."""
        try:
            return self.add(ids.encode(errors="replace"))
        except ValueError:
            wrong = next(one for one in ids.split(",") if not _ID.fullmatch(one))
            raise ValueError(f"{wrong.strip()!r:.40} is not a whole number") from None

    def arrays(self, first: int = 0) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The parent and the depth of each block, from number `first` on."""
        parent, depth = self.parents_from(first), self.depths_from(first)
        return np.frombuffer(parent, np.int32), np.frombuffer(depth, np.int32)


def run_starts(parent: NDArray[np.int32]) -> NDArray[np.int32]:
    """For each block, its furthest ancestor from which the chain's numbers are consecutive."""
    numbers = np.arange(len(parent), dtype=np.int32)
    return np.maximum.accumulate(np.where(parent == numbers - 1, 0, numbers))
