"""Finds what is intact in a segment that has no footer: after a crash, or after damage."""

from collections.abc import Iterator

import numpy as np

from ctxmem import _native
from ctxmem.index.manifest import Manifest
from ctxmem.tiers.buffers import ALIGNMENT
from ctxmem.tiers.format import EXTENT_MAGIC, HEADER_BYTES, DamagedError, Read, read_extent
from ctxmem.tiers.records import RecordReader

_SEARCH_BYTES = 4 << 20
_MAGIC = int.from_bytes(EXTENT_MAGIC, "little")


def salvage(
    key: _native.SegmentKey, read: Read, file_size: int, records: RecordReader, segment_id: int
) -> Manifest:
    """Returns the intact records.

    Each is verified, since a torn record would otherwise replace an older, intact copy of its
    block.
    """
    found = []
    for offset in _extent_offsets(read, file_size):
        try:
            manifest, _ = read_extent(key, read, offset, file_size)
        except DamagedError:
            continue
        # A footer lists the records of earlier extents again, so skip those rows.
        manifest = manifest.select(manifest.rows["offset"] > offset)
        payloads = records.read(segment_id, manifest)
        if payloads.error:
            raise payloads.error
        found.append(manifest.select(payloads.intact))
    return Manifest.join(found)


def _extent_offsets(read: Read, file_size: int) -> Iterator[int]:
    for start in range(HEADER_BYTES, file_size, _SEARCH_BYTES):
        data = read(start, min(_SEARCH_BYTES, file_size - start))
        words = data[: len(data) // 8 * 8].view("<u8")[:: ALIGNMENT // 8]
        yield from (start + ALIGNMENT * np.flatnonzero(words == _MAGIC)).tolist()
