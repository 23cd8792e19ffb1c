"""Memory for I/O."""

import contextlib
import ctypes
import itertools
import mmap
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ctxmem import _native
from ctxmem.index.manifest import Manifest

Buffer = NDArray[np.uint8]

ALIGNMENT = 4096  # of direct I/O, and of the stored format; not the page size
_KEPT_BYTES = 10 << 20
_HUGE_FROM = 512 << 10  # a smaller buffer would leave most of a huge page unused


def align_up(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Scratch:
    """One thread's reusable aligned buffer. Each `take` invalidates the previous result."""

    def __init__(self) -> None:
        self._kept: Buffer = np.empty(0, np.uint8)

    def take(self, size: int) -> Buffer:
        if size <= len(self._kept):
            return self._kept[:size]
        region = mmap.mmap(-1, -(-size >> 21) << 21, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if size >= _HUGE_FROM:
            with contextlib.suppress(OSError):  # a kernel without huge pages
                region.madvise(mmap.MADV_HUGEPAGE)
        buffer = np.frombuffer(region, np.uint8)
        if size <= _KEPT_BYTES:
            self._kept = buffer
        return buffer[:size]


class Arena:
    """A view of the store's memory, for reading and filling the blocks of a batch."""

    def __init__(self, store: _native.Store) -> None:
        self._store = store  # owns the memory
        self._address, size = store.memory()
        self._bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self._address))

    @contextlib.contextmanager
    def borrow(self, batch: _native.Batch) -> Iterator[tuple[Manifest, list[list[Buffer]]]]:
        """Yields the batch's manifest and each block's buffers, valid until the `with` ends."""
        try:
            pieces = [self._bytes[at - self._address :][:size] for at, size in batch.pieces()]
            first = batch.first_piece
            yield Manifest.of(batch), [pieces[a:b] for a, b in itertools.pairwise(first)]
        finally:
            batch.abandon()
