"""A manifest lists a segment's records. This docstring specifies that part of stored format 1.

A manifest is a u32 length, that many bytes of JSON, and then a row of 64 bytes for each record.
Integers are little-endian.

The JSON is a list of origins, each `[tenant, space, session, salt, ttl_ms]`. The middle three are
in hex. `space` is the namespace of docs/protocol.md without its length, followed by the tenant's
name unless that is `default`. `session` is the session's name, and `salt` is the salt's digest. An
empty string, or a `ttl_ms` of 0, means none.

    Offset  Bytes  Field of a row
    0       16     Key
    16      16     The parent's key
    32      8      Last use, in milliseconds since 1970
    40      4      The record's offset in the segment
    44      4      The record's length, with its tag
    48      4      The block's size as it was put
    52      4      The position of its origin in the list, from 0
    56      1      Codec; see native/flash/compression.h
    57      1      1 if the block has a parent
    58      6      Zeros
"""

import json
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctxmem import _native
from ctxmem.types.identity import tenant_of

# The layout must match the row that the native TierPort reads and writes.
ROW = np.dtype(
    [
        ("key", "V16"),
        ("parent", "V16"),
        ("used_ms", "<u8"),
        ("offset", "<u4"),
        ("length", "<u4"),
        ("size", "<u4"),
        ("origin", "<u4"),
        ("codec", "u1"),
        ("has_parent", "u1"),
        ("zero", "V6"),
    ]
)
_LENGTH = struct.Struct("<I")


class Origin(NamedTuple):
    space: bytes
    session: bytes
    salt: bytes
    ttl_ms: int

    @property
    def tenant(self) -> str:
        return tenant_of(self.space)


@dataclass(frozen=True)
class Manifest:
    origins: Sequence[Origin]
    rows: NDArray[np.void]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def row_bytes(self) -> NDArray[np.uint8]:
        return self.rows.view(np.uint8)

    def totals(self) -> tuple[int, int]:
        """Returns the sum of `packed_bytes`, and the records' size as the store counts it.

        The store charges each record the whole overhead of its origin, even if others share it.
        This works on runs of one origin, so it needs no array of the records' sizes.
        """
        origins, overheads = self.rows["origin"], self._origin_overheads()
        starts = np.flatnonzero(np.append(len(self) > 0, origins[1:] != origins[:-1]))
        records = int(self.rows["length"].sum(dtype=np.int64)) + len(self) * _native.ROW_OVERHEAD
        runs, lengths = overheads[origins[starts]], np.diff(starts, append=len(self))
        return records + int(runs.sum()), records + int(runs @ lengths)

    def packed_bytes(self) -> NDArray[np.int64]:
        """Returns the bytes that each record takes if they are written in this order.

        Consecutive records with the same origin pay for that origin only once.
        """
        changes = np.diff(self.rows["origin"].astype(np.int64), prepend=-1) != 0
        records = self.rows["length"].astype(np.int64) + _native.ROW_OVERHEAD
        packed: NDArray[np.int64] = self._origin_overheads()[self.rows["origin"]] * changes
        return records + packed

    def _origin_overheads(self) -> NDArray[np.int64]:
        names = (len(o.space) + len(o.session) + len(o.salt) for o in self.origins)
        return np.fromiter(map(_native.origin_overhead, names), np.int64)

    def select(self, which: NDArray[Any] | slice) -> "Manifest":
        """A copy with only those rows, and only the origins that they name."""
        rows = self.rows[which].copy()
        used, rows["origin"] = np.unique(rows["origin"], return_inverse=True)
        return Manifest([self.origins[i] for i in used.tolist()], rows)

    def encode(self) -> bytes:
        return _native.encode_manifest(self.origins, self.row_bytes)

    @classmethod
    def decode(cls, data: bytes | bytearray) -> "Manifest":
        """Does not validate `data`, which must have passed an integrity check already."""
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        unhex = bytes.fromhex
        origins = [
            Origin(unhex(space), unhex(session), unhex(salt), ttl_ms)
            for _tenant, space, session, salt, ttl_ms in json.loads(data[_LENGTH.size : end])
        ]
        return cls(origins, np.frombuffer(bytearray(memoryview(data)[end:]), ROW))

    @classmethod
    def of(cls, source: _native.Batch | _native.Writer) -> "Manifest":
        origins = [Origin(*origin) for origin in source.origins()]
        return cls(origins, np.frombuffer(source.rows(), ROW))

    @classmethod
    def join(cls, manifests: Iterable["Manifest"]) -> "Manifest":
        numbers: dict[Origin, int] = {}
        joined = bytearray()
        for manifest in manifests:
            renumbered = [numbers.setdefault(origin, len(numbers)) for origin in manifest.origins]
            rows = manifest.rows.copy()
            rows["origin"] = np.array(renumbered, np.uint32)[rows["origin"]]
            joined += rows.tobytes()
        return cls(list(numbers), np.frombuffer(joined, ROW))
