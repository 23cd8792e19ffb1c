"""Processes, sockets and memory for the benchmarks."""

from __future__ import annotations

import contextlib
import functools
import mmap
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence

import numpy as np
import psutil

from ctxmem.workload.speed import Bytes, Clock, MeasurementError

HOST = "127.0.0.1"
_CPUCLOCK_SCHED = 2


@contextlib.contextmanager
def server(argv: Sequence[str], port: int) -> Iterator[psutil.Process]:
    """Runs `argv` for the `with` block, which is entered once the server listens on `port`."""
    with subprocess.Popen(argv) as process:
        try:
            deadline = time.monotonic() + 30
            while True:
                with contextlib.suppress(OSError), socket.create_connection((HOST, port), 1):
                    break
                if process.poll() is not None or time.monotonic() > deadline:
                    raise MeasurementError(f"{argv[0]} did not start")
                time.sleep(0.02)
            yield psutil.Process(process.pid)
        finally:
            process.kill()


def cpu_clock(process: psutil.Process) -> Clock:
    """Reads the clock that clock_getcpuclockid names, since /proc counts only in ticks of 10 ms."""
    return functools.partial(time.clock_gettime, ~process.pid << 3 | _CPUCLOCK_SCHED)


def connect(port: int) -> socket.socket:
    sock = socket.create_connection((HOST, port))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def receive_exactly(sock: socket.socket, view: memoryview) -> None:
    while view:
        received = sock.recv_into(view, len(view), socket.MSG_WAITALL)
        if not received:
            raise ConnectionError("the peer closed the connection")
        view = view[received:]


def private_memory(size: int) -> Bytes:
    """Resident memory, in transparent huge pages where the kernel allows."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(region, np.uint8)
    memory.fill(1)
    return memory
