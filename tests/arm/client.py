"""client.py ADDRESS TRANSPORT NAME: says which conversations are whole, then stores one."""

import os
import platform
import sys

import numpy as np

import ctxmem

NAMES = ("x86_64", "aarch64")
BLOCKS, BLOCK_BYTES = 6, 70_000  # no multiple of either page size


def conversation(client, name, dtype):
    """Its keys come from tokens, and its numbers are like KV, so that each codec has work."""
    cache = client.namespace(model=name, dtype=dtype, block_tokens=4, block_bytes=BLOCK_BYTES)
    whole = np.random.default_rng(NAMES.index(name)).integers(-900, 900, BLOCKS * BLOCK_BYTES // 2)
    bfloat16 = ((whole / 256).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return cache, cache.keys(list(range(4 * BLOCKS)), salt="salt"), bfloat16.view(np.uint8)


def is_whole(client, name, dtype):
    cache, keys, blocks = conversation(client, name, dtype)
    received = client.alloc(len(blocks))
    return cache.get(keys, received).ok.all() and np.array_equal(received, blocks)


def visit(address, transport, name):
    dtypes = ("bfloat16", "uint8")
    with ctxmem.connect(address, transport, timeout=90) as client:
        found = [one for one in NAMES if all(is_whole(client, one, dtype) for dtype in dtypes)]
        for dtype in dtypes:
            cache, keys, blocks = conversation(client, name, dtype)
            assert cache.put(keys, blocks).ok.all()
        assert client.flush()
    return found


if __name__ == "__main__":
    print(platform.machine(), os.sysconf("SC_PAGE_SIZE"), *visit(*sys.argv[1:]))
