"""What the machine itself can do between a ring and a working set, with no store in the way.

One Python call is made a block, so the 64 KiB figures understate the true limits.
"""

from __future__ import annotations

import contextlib
import ctypes
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from bench import system
from ctxmem.workload.speed import RING_BYTES, SIZES, SMALLEST, Meter, Stats, percentiles

Stream = tuple[socket.socket, socket.socket]


def memcpy(working_set: int) -> Stats:
    store, ring = system.private_memory(working_set), system.private_memory(RING_BYTES)
    far, near = store.ctypes.data, ring.ctypes.data
    figures: Stats = {}
    for label, size in SIZES.items():
        with Meter() as put:
            for offset in range(0, working_set, size):
                ctypes.memmove(far + offset, near + offset % RING_BYTES, size)
        with Meter() as get:
            for offset in range(0, working_set, size):
                ctypes.memmove(near + offset % RING_BYTES, far + offset, size)
        figures |= put.rates(f"put_{label}", working_set) | get.rates(f"get_{label}", working_set)
    return figures


def tcp(working_set: int, stream_count: int) -> Stats:
    """Plain send and recv between threads, both of which release the GIL."""
    store, ring = system.private_memory(working_set).data, system.private_memory(RING_BYTES).data
    figures: Stats = {}
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(_stream()) for _ in range(stream_count)]
        _transfer(streams, ring, store, working_set, max(SIZES.values()))  # opens the windows
        for label, size in SIZES.items():
            put = _transfer(streams, ring, store, working_set, size)
            get = _transfer(streams, store, ring, working_set, size)
            figures |= put.rates(f"put_{label}", working_set)
            figures |= get.rates(f"get_{label}", working_set)
    if stream_count == 1:
        figures |= percentiles("one_get", iter(_round_trips(store, ring[:SMALLEST], 3000)))
    return figures


@contextlib.contextmanager
def _stream() -> Iterator[Stream]:
    with (
        socket.create_server((system.HOST, 0)) as listener,
        system.connect(listener.getsockname()[1]) as near,
        listener.accept()[0] as far,
    ):
        far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for end in (near, far):  # as ctxmem sets it on loopback, where it is faster
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 256 << 10)
        yield near, far


def _transfer(
    streams: list[Stream], source: memoryview, target: memoryview, total: int, size: int
) -> Meter:
    def blocks(memory: memoryview, stream: int) -> list[memoryview]:
        offsets = (o % len(memory) for o in range(stream * size, total, size * len(streams)))
        return [memory[offset : offset + size] for offset in offsets]

    def send(sock: socket.socket, views: list[memoryview]) -> None:
        for view in views:
            sock.sendall(view)

    def receive(sock: socket.socket, views: list[memoryview]) -> None:
        for view in views:
            system.receive_exactly(sock, view)

    jobs = [(send, near, blocks(source, stream)) for stream, (near, _) in enumerate(streams)]
    jobs += [(receive, far, blocks(target, stream)) for stream, (_, far) in enumerate(streams)]
    with ThreadPoolExecutor(len(jobs)) as pool, Meter() as meter:
        for future in [pool.submit(work, sock, views) for work, sock, views in jobs]:
            future.result()
    return meter


def _round_trips(store: memoryview, target: memoryview, count: int) -> list[float]:
    offsets = range(0, len(store), len(target))[:count]
    durations = []
    with ThreadPoolExecutor(1) as pool, _stream() as (near, far):

        def answer() -> None:
            for offset in offsets:
                far.recv(1)
                far.sendall(store[offset : offset + len(target)])

        answering = pool.submit(answer)
        for _ in offsets:
            start = time.perf_counter()
            near.sendall(b"?")
            system.receive_exactly(near, target)
            durations.append(time.perf_counter() - start)
        answering.result()
    return durations
