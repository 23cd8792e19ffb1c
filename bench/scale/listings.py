"""What `status`, `top` and `ls` cost a node with a thousand sessions, and with a million."""

from __future__ import annotations

import subprocess
import time
from collections.abc import Callable

import numpy as np
import psutil

import ctxmem
from bench.stores.node import CTXMEM, Node, start_node
from ctxmem.cli.remote import call, node_status
from ctxmem.v1 import control_pb2 as pb
from ctxmem.workload.speed import MIB, MeasurementError, Stats, random_keys

FEW, MANY = 1_000, 1_000_000
REPEATS = 25
BLOCK_BYTES = 64


def measure() -> Stats:
    figures: Stats = {}
    with start_node(256 * MIB) as node, ctxmem.connect(node.address) as client:
        cache = client.namespace("bench", "uint8", 1, BLOCK_BYTES)
        keys, payload = random_keys(MANY), np.zeros(BLOCK_BYTES, np.uint8)
        requests: dict[str, Callable[[], object]] = {
            "status": lambda: node_status(node.address),
            "top": lambda: call(
                node.address, "ListBlocks", pb.ListBlocksRequest(), pb.ListBlocksResponse
            ),
        }
        for size, sessions in (("few", range(FEW)), ("many", range(FEW, MANY))):
            for number in sessions:
                cache.put(keys[number : number + 1], payload, session=f"session-{number}")
            for name, request in requests.items():
                figures[f"{name}_{size}_ms"] = _median_ms(request)
        for name in requests:
            figures[f"{name}_growth"] = figures[f"{name}_many_ms"] / figures[f"{name}_few_ms"]
        return figures | _list_all(node)


def _median_ms(request: Callable[[], object]) -> float:
    seconds = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        request()
        seconds.append(time.perf_counter() - began)
    return float(np.median(seconds)) * 1e3


def _list_all(node: Node) -> Stats:
    """Runs `ctxmem ls --all`, and watches its memory and the node's after each page."""
    before, began = node.process.memory_info().rss, time.perf_counter()
    listed = node_peak = own_peak = 0
    argv = [*CTXMEM, "ls", "--all", "--json", "--node", node.address]
    with psutil.Popen(argv, stdout=subprocess.PIPE) as ls:
        for page in ls.stdout:
            listed += page.count(b'"session-')
            node_peak = max(node_peak, node.process.memory_info().rss)
            own_peak = max(own_peak, ls.memory_info().rss)
    if listed != MANY:
        raise MeasurementError(f"ls listed {listed:,} of {MANY:,} sessions")
    return {
        "ls_all_s": time.perf_counter() - began,
        "ls_all_node_growth_mib": (node_peak - before) / MIB,
        "ls_all_command_mib": own_peak / MIB,
    }
