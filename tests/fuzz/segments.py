"""The Python that reads a volume, under libFuzzer by way of atheris: python -m tests.fuzz.segments

A segment with any edits gives each record's own bytes or none. Tombstones, which their checksum
would keep the fuzzer away from, are given to their reader directly. native/fuzz/flash.cc covers the
records under the sanitizers.
"""

import contextlib
import sys
import zlib

import atheris
import numpy as np

with atheris.instrument_imports(include=["ctxmem"]):
    from ctxmem import _native
    from ctxmem._native import Codec
    from ctxmem.errors import Error
    from ctxmem.index.manifest import ROW, Origin
    from ctxmem.index.tombstones import Tombstones
    from ctxmem.tiers.format import HEADER_BYTES, DamagedError, Header, read_footer
    from ctxmem.tiers.keyring import PLAIN
    from ctxmem.tiers.records import RecordReader
    from ctxmem.tiers.salvage import salvage
    from ctxmem.types.identity import Identity

BLOCK = 2048
KEYS = {PLAIN: bytes(32), b"some key": bytes(range(32))}
ORIGINS = [Origin(Identity("fuzz", "bfloat16", 4, BLOCK).encode(), b"", b"", 0)]


def block_of(number):
    return np.resize(np.arange(number, number + 31, dtype=np.uint8), BLOCK) | np.uint8(0x3C)


def key_of(header):
    return _native.SegmentKey(KEYS[header.key_id], header.salt, header.key_id != PLAIN)


def segment(key_id):
    """Three extents, each with a record whose key starts with its number, and a footer."""
    header = Header(1, bytes(32), key_id)
    data = bytearray(header.encode().ljust(HEADER_BYTES, b"\0"))
    writer = _native.Writer(lambda _: Codec.RAW)
    writer.begin(1, key_of(header), 1 << 20, lambda extent, _: data.extend(extent))
    for number in range(3):
        rows = np.zeros(1, ROW)
        rows["key"], rows["size"] = bytes([number] * 16), BLOCK
        rows["length"] = BLOCK + _native.TAG_BYTES
        writer.append(ORIGINS, rows.view(np.uint8), block_of(number), np.zeros(1, np.int64))
    writer.write_footer()
    return bytes(data)


SEGMENTS = [segment(key_id) for key_id in KEYS]


def edited(original, given):
    data = bytearray(original)
    while given.remaining_bytes():
        # Most of a segment is padding, so edits start from a page's edge.
        page, near = (
            given.ConsumeIntInRange(0, len(data) // 4096),
            given.ConsumeIntInRange(-8, 2400),
        )
        at = max(0, 4096 * page + near)
        match given.ConsumeIntInRange(0, 7):
            case 0:
                del data[at:]
            case 1:
                source = 4096 * given.ConsumeIntInRange(0, len(data) // 4096)
                data[4096 * page : 4096 * (page + 1)] = data[source : source + 4096]
            case _:
                new = given.ConsumeBytes(given.ConsumeIntInRange(1, 20))
                data[at : at + len(new)] = new
    return np.frombuffer(data, np.uint8)


def read_segment(given):
    data = edited(given.PickValueInList(SEGMENTS), given)

    def read(offset, length):
        assert offset >= 0 and length <= len(data) + (4 << 20)
        return data[offset : offset + length]

    try:
        key = key_of(Header.decode(data[:HEADER_BYTES].tobytes()))
    except DamagedError:
        return
    files = _native.SegmentFiles()
    files.set(1, 1, key, _native.Source.calling(lambda _, *where: read(*where), 1))
    records = RecordReader(files)
    try:
        manifest = read_footer(key, read, len(data)) if len(data) > HEADER_BYTES else None
    except DamagedError:
        manifest = None
    manifest = manifest or salvage(key, read, len(data), records, 1)
    payloads = records.read(1, manifest)
    for row, start in zip(
        manifest.rows[payloads.intact], payloads.starts[payloads.intact], strict=True
    ):
        assert (payloads.data[start:][:BLOCK] == block_of(row["key"].tobytes()[0])).all()


def read_tombstones(given):
    body = b"CTXMEMTS" + given.ConsumeBytes(given.remaining_bytes())
    with contextlib.suppress(ValueError, Error):
        Tombstones().merge(body + zlib.crc32(body).to_bytes(4, "little"))


def read_anything(data):
    given = atheris.FuzzedDataProvider(data)
    given.PickValueInList([read_segment, read_segment, read_tombstones])(given)


atheris.Setup(sys.argv, read_anything)
atheris.Fuzz()
