"""The bytes of a segment, as docs/storage.md specifies them: a header, extents, and a footer."""

import re
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ctxmem.index.manifest import Manifest
from ctxmem.tiers.base import TierError
from ctxmem.tiers.buffers import ALIGNMENT, Buffer, Scratch, align_up
from ctxmem.tiers.cipher import TAG_BYTES, Cipher, DamagedError, derive
from ctxmem.tiers.keyring import PLAIN, Keyring

VERSION = 1
HEADER_BYTES = ALIGNMENT
EXTENT_MAGIC = b"CTXMEMEX"

_MAGIC = b"CTXMEMSG"
_HEADER = struct.Struct("<8sHQ32s8s")
_U32 = struct.Struct("<I")
_EXTENT = struct.Struct("<8sIII")  # magic, length, and the manifest's offset and length
_IDENTITY = struct.Struct("<16sIB")
_NAME = re.compile(r"([0-9a-f]{16})\.segment")

# Takes an offset and a length. Each call invalidates the buffer that the previous one returned.
Read = Callable[[int, int], Buffer]


def segment_name(serial: int) -> str:
    return f"{serial:016x}.segment"


def segment_serial(name: str) -> int | None:
    match = _NAME.fullmatch(name)
    return int(match[1], 16) if match else None


@dataclass(frozen=True)
class Header:
    serial: int
    salt: bytes
    key_id: bytes

    def encode(self) -> bytes:
        body = _HEADER.pack(_MAGIC, VERSION, self.serial, self.salt, self.key_id)
        return body + _U32.pack(zlib.crc32(body))

    @classmethod
    def decode(cls, data: bytes) -> "Header":
        body, checksum = data[: _HEADER.size], data[_HEADER.size :][: _U32.size]
        if not body.startswith(_MAGIC) or checksum != _U32.pack(zlib.crc32(body)):
            raise DamagedError
        _, version, serial, salt, key_id = _HEADER.unpack(body)
        if version != VERSION:
            raise TierError(f"a segment has format {version}, from a later release of ctxmem")
        return cls(serial, salt, key_id)


class Record(NamedTuple):
    offset: int
    length: int
    size: int
    codec: int
    identity: bytes  # authenticated with the record, so that it cannot pass for another block
    tenant: str  # selects the key that the record is sealed with

    @property
    def payload_bytes(self) -> int:
        return self.length - TAG_BYTES


def records_of(manifest: Manifest) -> list[Record]:
    fields = manifest.rows[["offset", "length", "size", "codec", "key", "origin"]].tolist()
    tenants = [origin.tenant for origin in manifest.origins]
    return [
        Record(
            offset,
            length,
            size,
            codec,
            _identity(manifest, origin, key, size, codec),
            tenants[origin],
        )
        for offset, length, size, codec, key, origin in fields
    ]


def _identity(manifest: Manifest, origin: int, key: bytes, size: int, codec: int) -> bytes:
    return _IDENTITY.pack(key, size, codec) + manifest.origins[origin].space


def extent_bytes(payload_bytes: int, records: int, manifest_bytes: int) -> int:
    """Returns an upper bound on the size of an extent with these contents."""
    return align_up(
        _EXTENT.size + payload_bytes + (records + 1) * TAG_BYTES + manifest_bytes + _U32.size
    )


class Format:
    """Writes and reads one segment's bytes."""

    def __init__(self, header: Header, keyring: Keyring) -> None:
        self._keying, self._secret = (keyring[header.key_id], header.salt), header.key_id != PLAIN
        self._manifests = derive(*self._keying, "ctxmem manifest v1", self._secret)

    def _records(self, tenant: str) -> Cipher:
        return derive(*self._keying, f"ctxmem record v1 {tenant}", self._secret)

    def build_extent(
        self, offset: int, manifest: Manifest, payloads: Iterator[tuple[int, Buffer]], out: Buffer
    ) -> Buffer:
        """Builds an extent in `out`, from a codec and a payload for each row of the manifest.

        It fills in each row's offset, length and codec. With no payloads it builds a footer, whose
        manifest describes the whole segment.
        """
        rows, at, places = manifest.rows, _EXTENT.size, []
        ciphers = [self._records(origin.tenant) for origin in manifest.origins]
        facts = rows[["origin", "key", "size"]].tolist()
        for (codec, payload), (origin, key, size) in zip(payloads, facts, strict=False):
            length = len(payload) + TAG_BYTES
            identity = _identity(manifest, origin, key, size, codec)
            ciphers[origin].seal(offset + at, payload, identity, out[at : at + length])
            places.append((offset + at, length, codec))
            at += length
        if places:
            rows["offset"], rows["length"], rows["codec"] = zip(*places, strict=True)
        text = np.frombuffer(manifest.encode(), np.uint8)
        end = at + len(text) + TAG_BYTES
        extent = out[: align_up(end + _U32.size)]
        head = _EXTENT.pack(EXTENT_MAGIC, len(extent), at, end - at)
        self._manifests.seal(offset + at, text, head, extent[at:end])
        extent[end:] = 0
        extent.data[: _EXTENT.size] = head
        extent.data[-_U32.size :] = _U32.pack(offset)
        return extent

    def open_record(self, record: Record, sealed: Buffer, out: Buffer) -> None:
        self._records(record.tenant).open(record.offset, sealed, record.identity, out)

    def unpack(self, record: Record, sealed: Buffer, scratch: Scratch) -> Buffer:
        """Returns the record's payload, verified and decrypted but still compressed."""
        payload = scratch.take(record.payload_bytes)
        self.open_record(record, sealed, payload)
        return payload

    def read_extent(self, read: Read, offset: int, file_size: int) -> tuple[Manifest, int]:
        """Returns the manifest of the extent at `offset`, and the offset of its end."""
        head = read(offset, _EXTENT.size).tobytes()
        if len(head) < _EXTENT.size or not head.startswith(EXTENT_MAGIC):
            raise DamagedError
        _, length, at, sealed_bytes = _EXTENT.unpack(head)
        if sealed_bytes <= TAG_BYTES or offset + at + sealed_bytes > file_size:
            raise DamagedError
        text = np.empty(sealed_bytes - TAG_BYTES, np.uint8)
        self._manifests.open(offset + at, read(offset + at, sealed_bytes), head, text)
        return Manifest.decode(text.tobytes()), offset + length

    def read_footer(self, read: Read, file_size: int) -> Manifest:
        """Returns the whole segment's manifest.

        Its records need no check, since a footer is written only after they are durable.
        """
        tail = read(file_size - _U32.size, _U32.size).tobytes()
        if len(tail) < _U32.size or not HEADER_BYTES <= _U32.unpack(tail)[0] < file_size:
            raise DamagedError
        (offset,) = _U32.unpack(tail)
        manifest, end = self.read_extent(read, offset, file_size)
        if end != file_size or (manifest.rows["offset"] > offset).any():
            raise DamagedError
        return manifest


def read_records(read: Read, records: list[Record]) -> Iterator[tuple[Record, Buffer]]:
    """Yields each record with its stored bytes. Nearby records are fetched in one read."""
    first = 0
    while first < len(records):
        start, last = records[first].offset, first + 1
        end = start + records[first].length
        while (
            last < len(records)
            and 0 <= records[last].offset - end <= 65536
            and end - start < 4 << 20
        ):
            end = records[last].offset + records[last].length
            last += 1
        data = read(start, end - start)
        for record in records[first:last]:
            yield record, data[record.offset - start :][: record.length]
        first = last
