"""Block keys: SHA-256 chained over the tokens, as docs/protocol.md specifies."""

import math
import struct
from collections.abc import Mapping
from hashlib import sha256

import numpy as np
from numpy.typing import ArrayLike

from ctxmem.errors import UsageError
from ctxmem.types.arguments import KEY_BYTES, Keys, as_count, as_integers, as_text

Extra = Mapping[int, bytes | str]


def split_keys(joined: bytes | bytearray) -> Keys:
    return np.frombuffer(joined, np.uint8).reshape(-1, KEY_BYTES)


def salt_digest(salt: str) -> bytes:
    """The parent of a chain's first block."""
    return sha256(b"ctxmem salt v1\0" + as_text(salt, "salt", math.inf)).digest()[:KEY_BYTES]


def chain_keys(token_ids: ArrayLike, block_tokens: int, parent: bytes, extra: Extra | None) -> Keys:
    tokens = as_integers(token_ids, "token_ids", 0, 2**32 - 1).astype("<u4").tobytes()
    step, count = 4 * block_tokens, struct.pack("<I", block_tokens)
    suffixes = _suffixes(extra, blocks=math.ceil(len(tokens) / step))
    keys = bytearray()
    for block in range(len(tokens) // step):
        content = tokens[block * step : (block + 1) * step]
        parent = sha256(parent + count + content + suffixes.get(block, b"")).digest()[:KEY_BYTES]
        keys += parent
    return split_keys(keys)


def _suffixes(extra: Extra | None, blocks: int) -> dict[int, bytes]:
    if extra is None:
        return {}
    if not isinstance(extra, Mapping):
        raise UsageError("extra must map block numbers to bytes or strings, as in {3: image_hash}")
    return {
        as_count(block, "a block number in extra", 0, blocks - 1): (
            value if isinstance(value, bytes) else as_text(value, "a value in extra", math.inf)
        )
        for block, value in extra.items()
    }
