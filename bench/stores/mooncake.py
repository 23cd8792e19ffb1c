"""Mooncake Store: a master, a process that holds the segment, and a client that holds none."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench import system
from bench.system import HOST
from ctxmem.workload.speed import MIB, RING_BYTES, Bytes, MeasurementError, Store
from tests.support import free_port

SETTINGS = {
    "MC_TCP_BIND_ADDRESS": HOST,
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_SLICE_SIZE": str(MIB),
    "MC_STORE_MEMCPY": "1",
    "MC_STORE_CLIENT_METRIC": "0",
    "MC_LOG_LEVEL": "WARNING",
    "GLOG_minloglevel": "1",
}


def find_package() -> Path | None:
    spec = importlib.util.find_spec("mooncake")
    return Path(spec.origin).parent if spec and spec.origin else None


def master_argv(port: int) -> list[str]:
    return [
        f"{find_package()}/mooncake_master",
        f"--rpc_address={HOST}",
        f"--rpc_port={port}",
        f"--metrics_host={HOST}",
        f"--metrics_port={free_port()}",
    ]


def holder_argv(port: int, master: str, capacity: int) -> list[str]:
    """The process that holds the blocks."""
    return [
        f"{find_package()}/mooncake_client",
        f"--host={HOST}",
        f"--port={port}",
        f"--master_server_address={master}",
        "--metadata_server=P2PHANDSHAKE",
        "--protocol=tcp",
        f"--global_segment_size={capacity}",
    ]


class Mooncake(Store[list[str]]):
    """`shm` selects Mooncake's "dummy client", whose ring the segment's holder maps and copies."""

    def __init__(
        self, stack: contextlib.ExitStack, working_set: int, shm: bool, flags: Sequence[str] = ()
    ) -> None:
        self._flags = flags  # for both servers
        for name, value in SETTINGS.items():
            os.environ.setdefault(name, value)
        # Mooncake reads its settings on import, so import it only now.
        library = importlib.import_module("mooncake.store")
        master, holder = self._start(stack, working_set * 5 // 4)  # it evicts from 90% full
        self.client = library.MooncakeDistributedStore()
        if shm:
            status = self.client.setup_dummy(0, 16 * MIB, holder)
            self.allocator = library.MooncakeHostMemAllocator()
            shared = (ctypes.c_char * RING_BYTES).from_address(self.allocator.alloc(RING_BYTES))
            self.ring = np.frombuffer(memoryview(shared), np.uint8)
        else:
            status = self.client.setup(HOST, "P2PHANDSHAKE", 0, 16 * MIB, "tcp", "", master)
            self.ring = system.private_memory(RING_BYTES)
        self.base = self.ring.ctypes.data
        if status or self.client.register_buffer(self.base, RING_BYTES):
            raise MeasurementError("Mooncake's client did not start")
        stack.callback(self.client.close)

    def _start(self, stack: contextlib.ExitStack, capacity: int) -> tuple[str, str]:
        master, threads = free_port(), len(os.sched_getaffinity(0))
        argv = [*master_argv(master), f"--rpc_thread_num={threads}", *self._flags]
        servers = [stack.enter_context(system.server(argv, master))]
        holder = free_port()
        argv = [*holder_argv(holder, f"{HOST}:{master}", capacity), f"--threads={threads}"]
        servers.append(stack.enter_context(system.server([*argv, *self._flags], holder)))
        self.server_clocks = [system.cpu_clock(process) for process in servers]
        return f"{HOST}:{master}", f"{HOST}:{holder}"

    def encode(self, keys: Bytes) -> list[str]:
        return [key.tobytes().hex() for key in keys]

    def _pointers(self, slot: int, count: int, size: int) -> list[int]:
        return list(range(self.base + slot * size, self.base + (slot + count) * size, size))

    def put(self, keys: list[str], slot: int, size: int) -> None:
        pointers = self._pointers(slot, len(keys), size)
        codes = self.client.batch_put_from(keys, pointers, [size] * len(keys))
        if any(codes):
            raise MeasurementError(f"Mooncake's put returned {set(codes)}")

    def get(self, keys: list[str], slot: int, size: int) -> None:
        if len(keys) == 1:
            codes = [self.client.get_into(keys[0], self.base + slot * size, size)]
        else:
            pointers = self._pointers(slot, len(keys), size)
            codes = self.client.batch_get_into(keys, pointers, [size] * len(keys))
        if codes.count(size) != len(keys):
            raise MeasurementError(f"Mooncake's get returned {set(codes)}")

    def lookup(self, keys: list[str], size: int) -> int:
        return int(self.client.batch_is_exist(keys).count(1))

    def make_room(self) -> None:
        self.client.remove_all(True)
