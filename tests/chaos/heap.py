"""Runs a Python module, and tells whoever connects to SOCKET how much of its heap is in use.

    python -m tests.chaos.heap SOCKET LEAK PYTHON -m MODULE ARGUMENT...

Unlike the resident size, that does not count what the allocator keeps after it has been freed. With
PYTHONMALLOC=malloc it covers Python's objects too. LEAK is bytes a second to leak on purpose.
"""

import ctypes
import gc
import runpy
import socket
import sys
import threading
import time
from pathlib import Path


class _Mallinfo(ctypes.Structure):
    _fields_ = (
        ("unused", ctypes.c_size_t * 4),
        ("hblkhd", ctypes.c_size_t),  # in blocks that have mappings of their own
        ("unused_too", ctypes.c_size_t * 2),
        ("uordblks", ctypes.c_size_t),  # in the other blocks
        ("free", ctypes.c_size_t * 2),
    )


def probed(path, leak=0):
    """Goes in front of a command that starts with `python -m`."""
    return ["env", "PYTHONMALLOC=malloc", sys.executable, "-m", __name__, str(path), str(leak)]


def live_bytes(path):
    with socket.socket(socket.AF_UNIX) as probe:
        probe.connect(str(path))
        return int(probe.recv(32))


def _answer(listener):
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = _Mallinfo
    while True:
        with listener.accept()[0] as asker:
            gc.collect()
            heap = libc.mallinfo2()
            asker.sendall(str(heap.uordblks + heap.hblkhd).encode())


def _leak(bytes_a_second):
    while bytes_a_second:
        time.sleep(0.1)
        ctypes.CDLL(None).malloc(bytes_a_second // 10)


def _main(path, leak, _python, _flag, *command):
    Path(path).unlink(missing_ok=True)
    listener = socket.create_server(path, family=socket.AF_UNIX)
    threading.Thread(target=_answer, args=[listener], daemon=True).start()
    threading.Thread(target=_leak, args=[int(leak)], daemon=True).start()
    sys.argv = list(command)
    runpy.run_module(command[0], run_name="__main__")


if __name__ == "__main__":
    _main(*sys.argv[1:])
