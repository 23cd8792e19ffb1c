"""The choice of a block's codec."""

from __future__ import annotations

from typing import Literal

from ctxmem._native import Codec

Setting = Literal["auto", "none", "lz4", "zstd"]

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
