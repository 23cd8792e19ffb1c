"""How soon a node with a million blocks in its DRAM file serves again after a kill."""

from __future__ import annotations

import tempfile
import time

import numpy as np
from numpy.typing import NDArray

import ctxmem
from bench.stores.node import start_node
from ctxmem.workload.speed import MeasurementError, Stats

BLOCK_BYTES, BLOCKS_A_CHAIN = 1024, 100
DRAM = 1 << 30
# More is put than fits, so that eviction has mixed the order of the records.
CHAINS = 15_000


def measure() -> Stats:
    """The time runs from the kill to the end of the first get, and includes Python's start."""
    random = np.random.default_rng(1)
    chains = random.integers(256, size=(CHAINS, BLOCKS_A_CHAIN, 16), dtype=np.uint8)
    with tempfile.TemporaryDirectory(prefix="ctxmem-bench-", dir="/dev/shm") as directory:
        flags = "--dram-file", f"{directory}/dram"
        with start_node(DRAM, *flags) as node, ctxmem.connect(node.address) as client:
            cache = client.namespace("restart", "uint8", 16, BLOCK_BYTES)
            for number, chain in enumerate(chains):
                cache.put(chain, _payload(chain), session=f"session {number}")
                cache.lookup(chains[random.integers(number + 1)])
            held = [chain[cache.exists(chain, peek=True)] for chain in chains]
            held = [keys for keys in held if len(keys)]
            killed = time.perf_counter()
            node.process.kill()
        with start_node(DRAM, *flags) as node, ctxmem.connect(node.address) as client:
            cache = client.namespace("restart", "uint8", 16, BLOCK_BYTES)
            _require(cache, held[0])
            seconds = time.perf_counter() - killed
            for keys in held:
                _require(cache, keys)
    return {"restart_s": seconds, "restart_blocks": sum(map(len, held))}


def _payload(keys: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.tile(keys, BLOCK_BYTES // 16)


def _require(cache: ctxmem.Namespace, keys: NDArray[np.uint8]) -> None:
    buffer = np.empty((len(keys), BLOCK_BYTES), np.uint8)
    if not (cache.get(keys, buffer).ok.all() and np.array_equal(buffer, _payload(keys))):
        raise MeasurementError("a block was lost or changed")
