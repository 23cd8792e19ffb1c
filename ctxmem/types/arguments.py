"""Checks on callers' arguments. The native client relies on them."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ctxmem.errors import UsageError

KEY_BYTES = 16
MAX_TEXT_BYTES = 1024

Keys = NDArray[np.uint8]


def as_keys(keys: ArrayLike) -> Keys:
    array = _as_array(keys, "keys")
    if array.shape in ((0,), (0, KEY_BYTES)):
        return np.empty((0, KEY_BYTES), np.uint8)
    if array.dtype != np.uint8 or array.ndim != 2 or array.shape[1] != KEY_BYTES:
        raise UsageError(f"keys must be uint8 of shape (n, 16), not {array.dtype} {array.shape}")
    return np.ascontiguousarray(array)


def as_parent(key: ArrayLike | bytes) -> Keys:
    array = np.frombuffer(key, np.uint8) if isinstance(key, bytes) else _as_array(key, "parent")
    if array.dtype != np.uint8 or array.size != KEY_BYTES:
        raise UsageError("parent must be one key: 16 bytes, or a uint8 array of 16")
    return np.ascontiguousarray(array).reshape(1, KEY_BYTES)


def as_integers(values: ArrayLike, name: str, low: int, high: int) -> NDArray[np.int64]:
    array = _as_array(values, name)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise UsageError(f"{name} must be a flat list of integers, not {array.dtype} {array.shape}")
    if array.size and (array.min() < low or array.max() > high):
        raise UsageError(f"{name} must lie between {low} and {high}")
    return array.astype(np.int64)


def as_count(value: object, name: str, low: int, high: int) -> int:
    if not isinstance(value, Integral) or not low <= int(value) <= high:
        raise UsageError(f"{name} must be an integer between {low} and {high}, not {value!r}")
    return int(value)


def as_span(span: object, block_bytes: int) -> tuple[int, int]:
    """Returns the offset and the length."""
    if not isinstance(span, tuple | list) or len(span) != 2:
        raise UsageError(f"span must be (start, stop), not {span!r}")
    start = as_count(span[0], "a span's start", 0, block_bytes - 1)
    return start, as_count(span[1], "a span's stop", start + 1, block_bytes) - start


def as_text(value: object, name: str, limit: float = MAX_TEXT_BYTES) -> bytes:
    if not isinstance(value, str):
        raise UsageError(f"{name} must be a string, not {type(value).__name__}")
    encoded = value.encode(errors="surrogatepass")
    if len(encoded) > limit:
        raise UsageError(f"{name} is longer than {limit} bytes")
    return encoded


def as_seconds(value: object, name: str) -> float:
    if not isinstance(value, Real) or not float(value) > 0:
        raise UsageError(f"{name} must be a positive number of seconds, not {value!r}")
    return float(value)


def as_deadline(value: object) -> float | None:
    """Treats a negative deadline as zero, since callers compute it from the time they have left."""
    if value is None:
        return None
    if not isinstance(value, Real) or math.isnan(value):
        raise UsageError(f"a deadline must be a number of seconds, not {value!r}")
    return max(0.0, float(value))


def _as_array(value: ArrayLike | bytes, name: str) -> NDArray[Any]:
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} cannot be read as an array: {error}") from None
