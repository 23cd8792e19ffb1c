"""A thousand clients that all want more connections than the node has, and then go idle.

The node allows a quarter of the connections that they want, and must answer every status call
meanwhile. Their timeouts are long, since thousands of threads share the cores.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import ctxmem
from bench.stores.node import Node, start_node
from ctxmem.cluster.remote import Remote
from ctxmem.credentials import Credentials
from ctxmem.node.machine import raise_descriptor_limit
from ctxmem.v1 import control_pb2 as pb
from ctxmem.workload.speed import GIB, KIB, MeasurementError, Stats, random_keys

CLIENTS = 1024
BLOCK_BYTES, BLOCKS, BLOCKS_A_CALL = 256 * KIB, 256, 16
TIMEOUT_SECONDS = 120
IDLE_SECONDS = 8

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def measure() -> Stats:
    """All clients start together. Each gets and checks 64 MiB, and puts a block of its own."""
    raise_descriptor_limit()
    # Clients with 8 cores or more want four times the default limit. With fewer cores they want
    # fewer connections, and the limit shrinks to match.
    limit = max(CLIENTS, CLIENTS * min(16, 2 * len(os.sched_getaffinity(0))) // 4)
    keys, payload = random_keys(BLOCKS), np.frombuffer(os.urandom(BLOCKS * BLOCK_BYTES), np.uint8)
    start = threading.Barrier(CLIENTS)

    def visit(cache: ctxmem.Namespace) -> bool:
        buffer = np.empty(BLOCKS_A_CALL * BLOCK_BYTES, np.uint8)
        start.wait()
        for first in range(0, BLOCKS, BLOCKS_A_CALL):
            if not cache.get(keys[first : first + BLOCKS_A_CALL], buffer).ok.all():
                return False
            if _memcmp(buffer.ctypes.data, payload[first * BLOCK_BYTES :].ctypes.data, len(buffer)):
                raise MeasurementError("a get returned bytes other than those put")
        return bool(cache.put(random_keys(1), buffer).ok.all())

    with contextlib.ExitStack() as stack:
        config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "ctxmem.toml")
        config.write_text(f"max_connections = {limit}\nstall_timeout = {TIMEOUT_SECONDS}")
        node = stack.enter_context(start_node(GIB, "--config", str(config)))
        caches = [
            stack.enter_context(ctxmem.connect(node.address, timeout=TIMEOUT_SECONDS)).namespace(
                "bench", "uint8", 64, BLOCK_BYTES
            )
            for _ in range(CLIENTS)
        ]
        if not caches[0].put(keys, payload).ok.all():
            raise MeasurementError("the node refused the blocks that the clients share")
        began, peak = time.monotonic(), 0
        with ThreadPoolExecutor(CLIENTS) as threads:
            visits = [threads.submit(visit, cache) for cache in caches]
            while not all(one.done() for one in visits):
                peak = max(peak, _status(node)["connections"])
                time.sleep(0.2)
        seconds = time.monotonic() - began
        time.sleep(IDLE_SECONDS)
        idle = _status(node)
    return {
        "clients_served": sum(one.result() for one in visits),
        "seconds": seconds,
        "max_connections": limit,
        "peak_connections": peak,
        "evicted_connections": idle["evicted_connections_total"],
        "idle_connections_per_client": idle["connections"] / CLIENTS,
    }


def _status(node: Node) -> dict[str, int]:
    """Asks as `ctxmem status` does, so the case fails if an operator is turned away."""
    remote = Remote(node.address, Credentials(""), TIMEOUT_SECONDS)
    reply = remote.call("GetStatus", pb.GetStatusRequest(), pb.NodeStatus, TIMEOUT_SECONDS)
    return dict(reply.counters)
