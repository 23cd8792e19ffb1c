"""Valkey at its best: pipelined RESP on a raw socket, straight from and into the ring."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path

import hiredis

from bench import system
from ctxmem.workload.speed import MIB, RING_BYTES, Bytes, MeasurementError, Store
from tests.support import free_port

# Makes Valkey's allocator keep freed pages, reuse them for any size, and use huge pages.
JEMALLOC = (
    "dirty_decay_ms:-1,muzzy_decay_ms:-1,thp:always,"
    "narenas:1,oversize_threshold:0,lg_extent_max_active_fit:32"
)
# FLUSHALL would hand the allocator's pages back to the kernel.
DELETE_ALL = "for _, k in ipairs(redis.call('KEYS', '*')) do redis.call('DEL', k) end return 1"
PIPELINE_BYTES = 4 * MIB  # small enough for the server's reply buffers to stay in cache
IOV_MAX = 1024

_pack: Callable[..., bytes] = hiredis.pack_command  # its own stub admits only 1-tuples


def find_server() -> str | None:
    local = Path(__file__).parents[2] / ".tools/valkey/bin"
    return shutil.which("valkey-server") or shutil.which("valkey-server", path=local)


def _move_all(move: Callable[[list[memoryview]], int], parts: list[memoryview]) -> None:
    first = 0
    while first < len(parts):
        moved = move(parts[first : first + IOV_MAX])
        if not moved:
            raise ConnectionError("Valkey closed the connection")
        while first < len(parts) and moved >= len(parts[first]):
            moved -= len(parts[first])
            first += 1
        if moved:
            parts[first] = parts[first][moved:]


class Valkey(Store[list[bytes]]):
    def __init__(self, stack: contextlib.ExitStack, binary: str) -> None:
        for name in ("MALLOC_CONF", "JE_MALLOC_CONF"):
            os.environ.setdefault(name, JEMALLOC)
        port = free_port()
        settings = {
            "--bind": system.HOST,
            "--port": str(port),
            "--dir": stack.enter_context(tempfile.TemporaryDirectory()),
            "--save": "",
            "--appendonly": "no",
            "--loglevel": "warning",
            "--disable-thp": "no",
            "--lazyfree-lazy-user-del": "no",
        }
        argv = [binary, *(word for setting in settings.items() for word in setting)]
        self.server_clocks = [system.cpu_clock(stack.enter_context(system.server(argv, port)))]
        self.sock = stack.enter_context(system.connect(port))
        self.ring = system.private_memory(RING_BYTES)
        self.view = self.ring.data

    def encode(self, keys: Bytes) -> list[bytes]:
        return [key.tobytes() for key in keys]

    def put(self, keys: list[bytes], slot: int, size: int) -> None:
        parts: list[memoryview] = []
        for i, key in enumerate(keys, slot):
            head = b"*3\r\n$3\r\nSET\r\n$%d\r\n%s\r\n$%d\r\n" % (len(key), key, size)
            parts += [memoryview(head), self.view[i * size : (i + 1) * size], memoryview(b"\r\n")]
        _move_all(self.sock.sendmsg, parts)
        self._expect(b"+OK\r\n" * len(keys))

    def get(self, keys: list[bytes], slot: int, size: int) -> None:
        head = b"$%d\r\n" % size
        step, width = max(1, PIPELINE_BYTES // size), len(head) + 2
        for first in range(0, len(keys), step):
            some = keys[first : first + step]
            self.sock.sendall(b"".join(_pack(("GET", key)) for key in some))
            framing, parts = memoryview(bytearray(width * len(some))), []
            for i in range(len(some)):
                frame, offset = framing[i * width : (i + 1) * width], (slot + first + i) * size
                parts += [frame[:-2], self.view[offset : offset + size], frame[-2:]]
            _move_all(self._receive, parts)
            if framing != (head + b"\r\n") * len(some):
                raise MeasurementError("Valkey's reply to GET is not a block")

    def lookup(self, keys: list[bytes], size: int) -> int:
        """EXISTS answers with a count only, so it does less than the other stores."""
        self.sock.sendall(_pack(("EXISTS", *keys)))
        return int(self.sock.recv(64)[1:])

    def make_room(self) -> None:
        self.sock.sendall(_pack(("EVAL", DELETE_ALL, 0)))
        self._expect(b":1\r\n")

    def _receive(self, parts: list[memoryview]) -> int:
        return self.sock.recvmsg_into(parts, 0, socket.MSG_WAITALL)[0]

    def _expect(self, reply: bytes) -> None:
        received = bytearray(len(reply))
        system.receive_exactly(self.sock, memoryview(received))
        if received != reply:
            raise MeasurementError(f"Valkey replied {bytes(received[:80])!r}")
