"""The choice of a block's codec, and single blocks' compression, which works without the GIL."""

from __future__ import annotations

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ctxmem import _native
from ctxmem._native import Codec

__all__ = ["Bytes", "Codec", "Setting", "choose", "compress", "decompress"]

Setting = Literal["auto", "none", "lz4", "zstd"]
Bytes = NDArray[np.uint8]

_FIXED = {"none": Codec.RAW, "lz4": Codec.LZ4, "zstd": Codec.ZSTD}
_BY_DTYPE = {
    "bfloat16": Codec.BF16,
    "bf16": Codec.BF16,
    "float16": Codec.FP16,
    "fp16": Codec.FP16,
    "half": Codec.FP16,
}
_FP8_PREFIXES = ("float8", "fp8")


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
    return _native.compress(codec, source, out)


def decompress(codec: Codec, source: Bytes, out: Bytes) -> None:
    """Fills `out` exactly, or raises ValueError.

    Damage that leaves the encoding well formed is not detected here.
    """
    if not _native.decompress(codec, source, out):
        raise ValueError(f"not the {Codec(codec).name} form of {len(out)} bytes")
