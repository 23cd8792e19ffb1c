"""Stops itself in the middle of a get's copy: python -m tests.chaos.reader SETTINGS

It makes one get for each session, and prints how each has ended. Wrong bytes end it with a
traceback.
"""

import contextlib
import ctypes
import hashlib
import json
import mmap
import signal
import sys

import numpy as np

from ctxmem.client.client import open_client
from ctxmem.credentials import Credentials
from tests.chaos.traffic import blocks_of
from tests.support import POISON, WAIT_SECONDS

TENANT, BLOCKS, PROT_NONE = "beta", 4, 0


def keys_of(session):
    digest = hashlib.shake_128(session.encode()).digest(16 * BLOCKS)
    return np.frombuffer(digest, np.uint8).reshape(BLOCKS, 16)


def cache_of(client, block_bytes, packed):
    return client.namespace("frozen", "bfloat16", 4, block_bytes, packed=packed)


@contextlib.contextmanager
def stopping_at(page):
    """The first write to that page stops the process, and goes through when it continues.

    Gives a list that is empty until then. With no such write, the process stops after the block.
    """
    libc, writes = ctypes.CDLL(None), []
    place = ctypes.c_void_p(page.ctypes.data), ctypes.c_size_t(mmap.PAGESIZE)

    def stop():
        libc.mprotect(*place, mmap.PROT_READ | mmap.PROT_WRITE)
        libc.signal(signal.SIGSEGV, ctypes.c_void_p(signal.SIG_DFL.value))
        signal.raise_signal(signal.SIGSTOP)

    # A handler of the signal module would run only after the copy, which cannot go on without it.
    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def on_fault(number):
        writes.append(number)
        stop()

    libc.signal(signal.SIGSEGV, on_fault)
    assert libc.mprotect(*place, PROT_NONE) == 0
    yield writes
    if not writes:
        stop()


def get(client, cache, session, rng):
    """Returns "whole", "torn" if the bytes have changed under the copy, or None for no copy."""
    keys = keys_of(session)
    expected = blocks_of(keys, cache.block_bytes, TENANT)
    cache.put(keys, expected, session=session)
    buffer = np.frombuffer(mmap.mmap(-1, expected.size), np.uint8)
    buffer[:] = POISON
    page = rng.integers(1, len(buffer) // mmap.PAGESIZE // 2) * mmap.PAGESIZE
    staged = client.counters()["staged_bytes"]
    with stopping_at(buffer[page:]) as writes:
        ok = cache.get(keys, buffer).ok
    exact = (buffer.reshape(expected.shape) == expected).all(axis=1)
    assert exact[ok].all(), "promise 1: a copy that was frozen gave wrong bytes"
    if not writes or client.counters()["staged_bytes"] > staged:
        return None
    return "whole" if exact.all() else "torn"


def main(address, token, tls, block_bytes, packed, sessions, seed):
    rng, credentials = np.random.default_rng(seed), Credentials.of(token, tls)
    with open_client(address, "shm", credentials, WAIT_SECONDS, follow=False) as client:
        cache = cache_of(client, block_bytes, packed)
        print(json.dumps([get(client, cache, session, rng) for session in sessions]))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
