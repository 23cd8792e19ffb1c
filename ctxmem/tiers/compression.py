"""Lossless compression of blocks. Every call is thread-safe, and works without the GIL."""

from __future__ import annotations

from enum import IntEnum
from typing import Literal

import cramjam
import numpy as np
from numpy.typing import NDArray

from ctxmem import _native

Setting = Literal["auto", "none", "lz4", "zstd"]
Bytes = NDArray[np.uint8]


class Codec(IntEnum):
    """These values are stored on disk, so a new format needs a new value."""

    RAW = 0
    BF16 = 1
    FP16 = 2
    LZ4 = 3
    ZSTD = 4


_FIXED = {"none": Codec.RAW, "lz4": Codec.LZ4, "zstd": Codec.ZSTD}
_BY_DTYPE = {
    "bfloat16": Codec.BF16,
    "bf16": Codec.BF16,
    "float16": Codec.FP16,
    "fp16": Codec.FP16,
    "half": Codec.FP16,
}
_FP8_PREFIXES = ("float8", "fp8")
_FORMATS = {Codec.BF16: _native.FloatFormat.BF16, Codec.FP16: _native.FloatFormat.FP16}

_ZSTD_LEVEL = 1  # the gain on KV comes from the entropy coder, which all levels share
_LEAST_SAVING = 0.03
_SAMPLE_BYTES = 8192
_MOST_SAMPLES = 4


def choose(setting: Setting, dtype: str) -> Codec:
    if setting != "auto":
        return _FIXED[setting]
    name = dtype.lower().removeprefix("torch.")
    return Codec.ZSTD if name.startswith(_FP8_PREFIXES) else _BY_DTYPE.get(name, Codec.RAW)


def compress(codec: Codec, source: Bytes, out: Bytes) -> int | None:
    """Compresses into `out`, which is as long as `source`, and returns the compressed size.

    None means that the block should be stored raw, and leaves `out` undefined.
    """
    if len(out) != len(source):
        raise ValueError(f"out has {len(out)} bytes, and the source {len(source)}")
    if codec == Codec.RAW or not len(source) or not _looks_compressible(codec, source, out):
        return None
    return _shrink(codec, source, out)


def decompress(codec: Codec, source: Bytes, out: Bytes) -> None:
    """Fills `out` exactly, or raises ValueError.

    Damage that leaves the encoding well formed is not detected here.
    """
    try:
        filled = _expand(Codec(codec), source, out)
    except cramjam.DecompressionError as error:
        raise ValueError(f"malformed {Codec(codec).name} data: {error}") from error
    if not filled:
        raise ValueError(f"not the {Codec(codec).name} form of {len(out)} bytes")


def _looks_compressible(codec: Codec, source: Bytes, scratch: Bytes) -> bool:
    """Returns whether any of a few samples shrinks.

    Small blocks pass untested. The samples cover at most an eighth of the block.
    """
    count = min(_MOST_SAMPLES, len(source) // (8 * _SAMPLE_BYTES))
    pieces = len(source) // _SAMPLE_BYTES
    for sample in range(count):
        start = pieces * (2 * sample + 1) // (2 * count) * _SAMPLE_BYTES
        if _shrink(codec, source[start : start + _SAMPLE_BYTES], scratch) is not None:
            return True
    return count == 0


def _shrink(codec: Codec, source: Bytes, out: Bytes) -> int | None:
    room = out[: int(len(source) * (1 - _LEAST_SAVING))]
    if codec in _FORMATS:
        return _native.encode(_FORMATS[codec], source, room)
    try:
        if Codec(codec) == Codec.LZ4:
            return cramjam.lz4.compress_block_into(source.data, room.data, store_size=False)
        return cramjam.zstd.compress_into(source.data, room.data, level=_ZSTD_LEVEL)
    except cramjam.CompressionError:  # the output did not fit into `room`
        return None


def _expand(codec: Codec, source: Bytes, out: Bytes) -> bool:
    if codec in _FORMATS:
        return _native.decode(_FORMATS[codec], source, out)
    if codec == Codec.LZ4:
        return cramjam.lz4.decompress_block_into(source.data, out.data, len(out)) == len(out)
    if codec == Codec.ZSTD:
        return cramjam.zstd.decompress_into(source.data, out.data) == len(out)
    if len(source) != len(out):
        return False
    np.copyto(out, source)
    return True
