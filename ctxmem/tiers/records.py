"""Reads a segment's records without decompressing them, for a salvage or a rewrite."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctxmem import _native
from ctxmem._native import LoadOutcome
from ctxmem.index.manifest import Manifest
from ctxmem.tiers.buffers import Buffer, Scratch


class Payloads(NamedTuple):
    data: Buffer  # valid until the reader's next call
    starts: NDArray[np.int64]  # of each row's payload in `data`
    intact: NDArray[np.bool_]
    damaged: int
    error: OSError | None  # why the rows that are neither could not be read


class RecordReader:
    """Used by one thread."""

    def __init__(self, files: _native.SegmentFiles) -> None:
        self._reader, self._scratch = _native.Reader(files), Scratch()

    def read(self, segment_id: int, manifest: Manifest) -> Payloads:
        sizes = np.maximum(manifest.rows["length"].astype(np.int64) - _native.TAG_BYTES, 0)
        data = self._scratch.take(int(sizes.sum()))
        codes, error = self._reader.unseal(segment_id, manifest.origins, manifest.row_bytes, data)
        outcomes = np.frombuffer(codes, np.uint8)
        damaged = int((outcomes == LoadOutcome.DAMAGED).sum())
        intact = outcomes == LoadOutcome.FILLED
        return Payloads(data, sizes.cumsum() - sizes, intact, damaged, as_os_error(error))


def as_os_error(error: BaseException | None) -> OSError | None:
    """A tier fails only with OSError. Any other exception is a bug, so it is raised."""
    if error is None or isinstance(error, OSError):
        return error
    raise error
