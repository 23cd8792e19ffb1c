"""Blocks whose bytes are derived from their keys, so that any reader can check them."""

import numpy as np

POISON = 0xA5


def new_keys(count, rng=None):
    return (rng or np.random.default_rng()).integers(256, size=(count, 16), dtype=np.uint8)


def contents(keys, block_bytes):
    """Returns a block for each key. Its 8-byte words all differ, so a shifted copy is detected."""
    halves = np.ascontiguousarray(keys).view("<u8").reshape(-1, 2)
    words = np.arange((block_bytes + 7) // 8, dtype=np.uint64) + halves[:, :1]
    words *= (halves[:, 1:] | np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return np.ascontiguousarray(words.view(np.uint8)[:, :block_bytes])


def assert_blocks(keys, buffer, block_bytes, where=True):
    """Asserts that block i of the buffer holds the contents of keys[i], where `where` is true."""
    rows = np.frombuffer(buffer, np.uint8)[: len(keys) * block_bytes].reshape(-1, block_bytes)
    wrong = np.flatnonzero((rows != contents(keys, block_bytes)).any(axis=1) & where).tolist()
    assert not wrong, "these blocks hold the wrong bytes"
