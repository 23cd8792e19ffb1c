import uuid

import numpy as np

from ctxmem import Status
from tests.support import POISON, assert_blocks, contents, new_keys

KIB, MIB = 1 << 10, 1 << 20
BLOCK = 64 * KIB
TINY_BYTES = 8 * MIB


def new_cache(client, block_bytes=BLOCK, model=None):
    """A namespace that no other test has, unless `model` names one."""
    return client.namespace(model or uuid.uuid4().hex, "bfloat16", 4, block_bytes)


def store(cache, count, **options):
    """Puts new blocks, and returns their keys."""
    keys = new_keys(count)
    assert cache.put(keys, contents(keys, cache.block_bytes), **options).ok.all()
    return keys


def assert_hits(cache, keys, buffer=None):
    if buffer is None:
        buffer = np.empty(len(keys) * cache.block_bytes, np.uint8)
    buffer[:] = POISON
    assert cache.get(keys, buffer).ok.all()
    assert_blocks(keys, buffer, cache.block_bytes)


def assert_exact_or_missing(cache, keys, buffer=None):
    """Returns which blocks hit."""
    if buffer is None:
        buffer = np.empty(len(keys) * cache.block_bytes, np.uint8)
    result = cache.get(keys, buffer)
    assert statuses(result) <= {"OK", "MISSING"}
    assert_blocks(keys, buffer, cache.block_bytes, where=result.ok)
    return result.ok


def statuses(result):
    return {Status(status).name for status in np.unique(result.status)}


def memory(client, kind, size):
    """Poisoned bytes: from `alloc`, or the caller's own, `registered` or `plain`."""
    buffer = client.alloc(size) if kind == "alloc" else np.empty(size, np.uint8)
    buffer[:] = POISON
    return client.register(buffer) if kind == "registered" else buffer


KINDS = ("alloc", "registered", "plain")
