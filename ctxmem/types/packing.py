"""How a packed namespace is named, and which format its blocks are encoded in."""

import dataclasses
import re

from ctxmem._native import PACKED_HEADER_BYTES, FloatFormat
from ctxmem.errors import UsageError
from ctxmem.types.identity import MAX_BLOCK_BYTES, Identity

PREFIX = "packed:"


def format_of(dtype: str) -> FloatFormat | None:
    """None for fp8, which the codec cannot shrink. Any format is lossless on any bytes."""
    if re.search("float8|fp8", dtype, re.IGNORECASE):
        return None
    is_fp16 = re.search("(?<!b)float16|fp16|half", dtype, re.IGNORECASE)
    return FloatFormat.FP16 if is_fp16 else FloatFormat.BF16


def packed_identity(identity: Identity) -> Identity:
    """It is another namespace, so a client that does not unpack never gets packed bytes."""
    if identity.block_bytes > (most := MAX_BLOCK_BYTES - PACKED_HEADER_BYTES):
        raise UsageError(f"a packed block has at most {most} bytes")
    return dataclasses.replace(
        identity,
        dtype=PREFIX + identity.dtype,
        block_bytes=identity.block_bytes + PACKED_HEADER_BYTES,
    )


def usual_ratio(dtype: str) -> float:
    """By how much real KV shrinks; docs/performance.md has the measurement."""
    if re.search("32|int", dtype):
        return 1.0
    return {FloatFormat.BF16: 1.40, FloatFormat.FP16: 1.11, None: 1.0}[format_of(dtype)]
