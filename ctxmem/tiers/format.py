"""The framing of a segment. This docstring specifies that part of stored format 1.

A segment's name is its serial in 16 lower-case hex digits, followed by `.segment`. A serial is the
time in nanoseconds since 1970, raised if necessary so that serials keep increasing.

The file is a header, extents and a footer. Each is padded with zeros to a multiple of 4,096 bytes.
Integers are little-endian. The header:

    Offset  Bytes  Field
    0       8      CTXMEMSG
    8       2      Version: 1
    10      8      Serial
    18      32     Random salt
    50      8      Key id, or zeros without encryption
    58      4      zlib's CRC-32 of the 58 bytes before

The key id is the start of the SHA-256 of `ctxmem key id`, a zero byte and the master key.

An extent:

    Offset      Bytes  Field
    0           8      CTXMEMEX
    8           4      The extent's length
    12          4      The manifest's offset in the extent
    16          4      The manifest's length, with its tag
    20                 The records end to end, then the sealed manifest, then the padding
    length - 4  4      The extent's offset in the segment

A record is a block that has been compressed and then sealed; see native/flash/format.h. The
manifest is specified in ctxmem/index/manifest.py. The footer is an extent without records, whose
manifest describes the whole segment. The file's last 4 bytes therefore point to the footer.

native/flash writes the extents, and opens their records.
"""

import re
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

from ctxmem import _native
from ctxmem.index.manifest import Manifest
from ctxmem.tiers.base import TierError
from ctxmem.tiers.buffers import ALIGNMENT, Buffer

VERSION = 1
HEADER_BYTES = ALIGNMENT
EXTENT_MAGIC = b"CTXMEMEX"

_MAGIC = b"CTXMEMSG"
_HEADER = struct.Struct("<8sHQ32s8s")
_U32 = struct.Struct("<I")
_EXTENT = struct.Struct("<8sIII")  # magic, length, and the manifest's offset and length
_NAME = re.compile(r"([0-9a-f]{16})\.segment")

# Takes an offset and a length. Each call invalidates the buffer that the previous one returned.
Read = Callable[[int, int], Buffer]


class DamagedError(Exception):
    """Stored bytes are not what was written."""


def segment_name(serial: int) -> str:
    return f"{serial:016x}.segment"


def segment_serial(name: str) -> int | None:
    match = _NAME.fullmatch(name)
    return int(match[1], 16) if match else None


class Header(NamedTuple):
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


def read_extent(
    key: _native.SegmentKey, read: Read, offset: int, file_size: int
) -> tuple[Manifest, int]:
    """Returns the manifest of the extent at `offset`, and the offset of its end."""
    head = read(offset, _EXTENT.size).tobytes()
    if len(head) < _EXTENT.size or not head.startswith(EXTENT_MAGIC):
        raise DamagedError
    _, length, at, sealed_bytes = _EXTENT.unpack(head)
    if sealed_bytes <= _native.TAG_BYTES or offset + at + sealed_bytes > file_size:
        raise DamagedError
    text = bytearray(sealed_bytes - _native.TAG_BYTES)
    if not key.open_manifest(offset + at, read(offset + at, sealed_bytes), head, text):
        raise DamagedError
    return Manifest.decode(text), offset + length


def read_footer(key: _native.SegmentKey, read: Read, file_size: int) -> Manifest:
    """Returns the whole segment's manifest.

    Its records need no check, since a footer is written only after they are durable.
    """
    tail = read(file_size - _U32.size, _U32.size).tobytes()
    if len(tail) < _U32.size or not HEADER_BYTES <= _U32.unpack(tail)[0] < file_size:
        raise DamagedError
    (offset,) = _U32.unpack(tail)
    manifest, end = read_extent(key, read, offset, file_size)
    if end != file_size or (manifest.rows["offset"] > offset).any():
        raise DamagedError
    return manifest
