"""Finds what is intact in a segment that has no footer: after a crash, or after damage."""

from collections.abc import Iterator

import numpy as np

from ctxmem.index.manifest import Manifest
from ctxmem.tiers.buffers import ALIGNMENT, Scratch
from ctxmem.tiers.cipher import DamagedError
from ctxmem.tiers.format import EXTENT_MAGIC, HEADER_BYTES, Format, Read, read_records, records_of

_SEARCH_BYTES = 4 << 20
_MAGIC = int.from_bytes(EXTENT_MAGIC, "little")


def salvage(form: Format, read: Read, file_size: int) -> Manifest:
    """Returns the intact records.

    Each is verified, since a torn record would otherwise replace an older, intact copy of its
    block.
    """
    found, scratch = [], Scratch()
    for offset in _extent_offsets(read, file_size):
        try:
            manifest, _ = form.read_extent(read, offset, file_size)
        except DamagedError:
            continue
        # A footer lists the records of earlier extents again, so skip those rows.
        manifest = manifest.select(manifest.rows["offset"] > offset)
        intact = []
        for record, sealed in read_records(read, records_of(manifest)):
            try:
                form.unpack(record, sealed, scratch)
                intact.append(True)
            except DamagedError:
                intact.append(False)
        found.append(manifest.select(np.array(intact, bool)))
    return Manifest.join(found)


def _extent_offsets(read: Read, file_size: int) -> Iterator[int]:
    for start in range(HEADER_BYTES, file_size, _SEARCH_BYTES):
        data = read(start, min(_SEARCH_BYTES, file_size - start))
        words = data[: len(data) // 8 * 8].view("<u8")[:: ALIGNMENT // 8]
        yield from (start + ALIGNMENT * np.flatnonzero(words == _MAGIC)).tolist()
