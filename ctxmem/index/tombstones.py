"""What has been purged. Every tier keeps a copy, so that it outlives the index.

This docstring specifies the file `tombstones` of stored format 1. The file is `CTXMEMTS`, a u16
version, the sorted entries, and zlib's CRC-32 of all that. An entry is a 16-byte digest and a u64
serial. Integers are little-endian.

The digest is the start of the SHA-256 of a field, a zero byte and a value. The field is `session`,
`salt`, `model` or `tenant`, and a salt's value is its digest. For a purge within one tenant, the
field is followed by ` of ` and the tenant's name.

An entry voids the matching records in every segment with a lower serial. Copies of the file are
merged by taking the higher serial for each digest.
"""

import struct
import threading
import zlib

import numpy as np

from ctxmem.errors import Error
from ctxmem.index.manifest import Manifest, Origin
from ctxmem.index.selectors import Selector, selectors_of

FILE_NAME = "tombstones"
# They are kept after their blocks are erased, for drives that return after a long absence.
KEPT = 10_000

_MAGIC, _VERSION = b"CTXMEMTS", 1
_HEAD = struct.Struct("<8sH")
_ENTRY = struct.Struct("<16sQ")
_CRC = struct.Struct("<I")


class Tombstones:
    """A tombstone voids a selector's records in all segments with a lower serial. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._serials: dict[bytes, int] = {}
        self.latest = 0
        self.changes = 0

    def add(self, selector: Selector, serial: int) -> None:
        self._add(selector.digest, serial)

    def _add(self, digest: bytes, serial: int) -> bool:
        with self._lock:
            is_news = serial > self._serials.get(digest, 0)
            if is_news:
                self._serials[digest] = serial
                self.latest = max(self.latest, serial)
                self.changes += 1
            return is_news

    def voids(self, origin: Origin, serial: int) -> bool:
        """Whether a tombstone with a higher serial matches blocks of that origin."""
        return any(serial < self._serials.get(one.digest, 0) for one in selectors_of(origin))

    def surviving(self, serial: int, manifest: Manifest) -> Manifest:
        """The same object if the segment has nothing void."""
        if serial >= self.latest:
            return manifest
        void = [self.voids(origin, serial) for origin in manifest.origins]
        return manifest.select(~np.array(void)[manifest.rows["origin"]]) if any(void) else manifest

    def forget_oldest(self) -> None:
        """Only when every tier is in reach, and has erased all that it should."""
        with self._lock:
            if len(self._serials) > KEPT:
                self._serials = dict(sorted(self._serials.items(), key=lambda t: t[1])[-KEPT:])

    def encode(self) -> bytes:
        with self._lock:
            entries = b"".join(_ENTRY.pack(*entry) for entry in sorted(self._serials.items()))
        body = _HEAD.pack(_MAGIC, _VERSION) + entries
        return body + _CRC.pack(zlib.crc32(body))

    def merge(self, data: bytes) -> bool:
        """True if that copy had something new. ValueError if it is damaged."""
        body = data[: -_CRC.size]
        if not body.startswith(_MAGIC) or data[-_CRC.size :] != _CRC.pack(zlib.crc32(body)):
            raise ValueError("its checksum is wrong")
        if len(body) >= _HEAD.size and (version := _HEAD.unpack_from(body)[1]) != _VERSION:
            raise Error(f"its tombstones have format {version}, from a later release of ctxmem")
        if len(body) % _ENTRY.size != _HEAD.size:
            raise ValueError("it ends inside an entry")
        return sum(self._add(*entry) for entry in _ENTRY.iter_unpack(body[_HEAD.size :])) > 0
