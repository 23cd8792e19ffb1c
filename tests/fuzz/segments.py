"""The Python that reads a volume, under libFuzzer by way of atheris: python -m tests.fuzz.segments

A segment with any edits gives each record's own bytes or DamagedError. Tombstones and compressed
records, which checksums would keep the fuzzer away from, are given to their readers directly.
"""

import contextlib
import sys
import zlib

import atheris
import numpy as np

with atheris.instrument_imports(include=["ctxmem"]):
    from ctxmem.errors import Error
    from ctxmem.index.manifest import ROW, Manifest, Origin
    from ctxmem.index.tombstones import Tombstones
    from ctxmem.tiers.buffers import Scratch
    from ctxmem.tiers.cipher import DamagedError
    from ctxmem.tiers.compression import Codec, compress, decompress
    from ctxmem.tiers.format import HEADER_BYTES, Format, Header, read_records, records_of
    from ctxmem.tiers.keyring import PLAIN
    from ctxmem.tiers.salvage import salvage
    from ctxmem.types.identity import Identity

BLOCK = 2048
KEYS = {PLAIN: bytes(32), b"some key": bytes(range(32))}
ORIGINS = [Origin(Identity("fuzz", "bfloat16", 4, BLOCK).encode(), b"", b"", 0)]
SCRATCH = Scratch()


def block_of(number):
    return np.resize(np.arange(number, number + 31, dtype=np.uint8), BLOCK) | np.uint8(0x3C)


def packed(codec):
    out = np.empty(BLOCK, np.uint8)
    size = compress(codec, block_of(codec), out)
    return (codec, out[:size]) if size else (Codec.RAW, block_of(codec))


def segment(key_id):
    """An extent for each codec, whose record's key starts with the codec's number."""
    header = Header(1, bytes(32), key_id)
    form, data, manifests = Format(header, KEYS), header.encode().ljust(HEADER_BYTES, b"\0"), []
    for codec in Codec:
        rows = np.zeros(1, ROW)
        rows["key"], rows["size"] = bytes([codec] * 16), BLOCK
        manifests.append(Manifest(ORIGINS, rows))
        payloads = iter([packed(codec)])
        data += form.build_extent(len(data), manifests[-1], payloads, SCRATCH.take(8192)).tobytes()
    footer = form.build_extent(len(data), Manifest.join(manifests), iter([]), SCRATCH.take(8192))
    return data + footer.tobytes()


SEGMENTS = [segment(key_id) for key_id in KEYS]
PACKED = [packed(codec) for codec in Codec]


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
        form = Format(Header.decode(data[:HEADER_BYTES].tobytes()), KEYS)
    except DamagedError:
        return
    try:
        manifest = form.read_footer(read, len(data)) if len(data) > HEADER_BYTES else None
    except DamagedError:
        manifest = None
    for record, sealed in read_records(
        read, records_of(manifest or salvage(form, read, len(data)))
    ):
        with contextlib.suppress(DamagedError):
            block = np.empty(record.size, np.uint8)
            decompress(record.codec, form.unpack(record, sealed, SCRATCH), block)
            assert (block == block_of(record.identity[0])).all()


def read_tombstones(given):
    body = b"CTXMEMTS" + given.ConsumeBytes(given.remaining_bytes())
    with contextlib.suppress(ValueError, Error):
        Tombstones().merge(body + zlib.crc32(body).to_bytes(4, "little"))


def expand_record(given):
    codec, payload = given.PickValueInList(PACKED)
    with contextlib.suppress(ValueError):
        decompress(codec, edited(payload, given), np.empty(BLOCK, np.uint8))


def read_anything(data):
    given = atheris.FuzzedDataProvider(data)
    given.PickValueInList([read_segment, read_segment, read_tombstones, expand_record])(given)


atheris.Setup(sys.argv, read_anything)
atheris.Fuzz()
