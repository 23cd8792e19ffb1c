"""Stops itself in the middle of a get's copy: python -m tests.chaos.reader SETTINGS

Once it is continued, it prints whether the bytes in the arena have changed under the copy. A get
that hides this ends it with a traceback.
"""

import contextlib
import ctypes
import json
import mmap
import signal
import sys

import numpy as np

from ctxmem.client.client import open_client
from ctxmem.credentials import Credentials
from tests.chaos.traffic import blocks_of
from tests.support import POISON, WAIT_SECONDS, new_keys

TENANT, BLOCKS, PROT_NONE = "beta", 4, 0


@contextlib.contextmanager
def stopping_at(page):
    """The first write to that page stops the process, and goes through when it continues."""
    libc = ctypes.CDLL(None)
    place = ctypes.c_void_p(page.ctypes.data), ctypes.c_size_t(mmap.PAGESIZE)

    def disarm():
        libc.mprotect(*place, mmap.PROT_READ | mmap.PROT_WRITE)
        signal_default = ctypes.c_void_p(signal.SIG_DFL.value)
        libc.signal(signal.SIGSEGV, signal_default)

    # A handler of the signal module would run only after the copy, which cannot go on without it.
    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def stop(_):
        disarm()
        signal.raise_signal(signal.SIGSTOP)

    libc.signal(signal.SIGSEGV, stop)
    assert libc.mprotect(*place, PROT_NONE) == 0
    yield
    disarm()


def main(address, token, tls, session, packed, seed):
    rng = np.random.default_rng(seed)
    block_bytes, keys = int(rng.choice([32 << 10, 256 << 10])), new_keys(BLOCKS, rng)
    expected = blocks_of(keys, block_bytes, TENANT)
    buffer = np.frombuffer(mmap.mmap(-1, expected.size), np.uint8)
    buffer[:] = POISON
    page = rng.integers(1, len(buffer) // mmap.PAGESIZE // 2) * mmap.PAGESIZE
    credentials = Credentials.of(token, tls)
    with open_client(address, "shm", credentials, WAIT_SECONDS, follow=False) as client:
        cache = client.namespace("frozen", "bfloat16", 4, block_bytes, packed=packed)
        cache.put(keys, expected, session=session)
        staged = client.counters()["staged_bytes"]
        with stopping_at(buffer[page:]):
            ok = cache.get(keys, buffer).ok
        exact = (buffer.reshape(expected.shape) == expected).all(axis=1)
        assert exact[ok].all(), "promise 1: a copy that was frozen gave wrong bytes"
        print(json.dumps(client.counters()["staged_bytes"] == staged and not exact.all()))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
