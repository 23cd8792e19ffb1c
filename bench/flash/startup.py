"""A start with many small blocks on flash: its time, and the memory that their index takes.

The node had a clean stop, and none of its files is in the page cache. The times include Python's
start. DRAM counts as served once a put and a get have succeeded, and everything once the drive has
loaded. The memory is all that the node has privately beyond an empty node's.
"""

from __future__ import annotations

import json
import time

import numpy as np

import ctxmem
from bench.flash.rig import Rig, chain_keys, connect, flush, namespace, real_blocks, require, verify
from bench.memory import Peak, private_bytes
from ctxmem.types.capacity import INDEX_BYTES_COLD, INDEX_BYTES_DRAM
from ctxmem.workload.speed import MIB, Bytes, Stats, random_keys

BLOCK_BYTES, CHAIN_BLOCKS = 64, 50_000
VERIFIED_PER_CHAIN = 20


def measure(rig: Rig, count: int) -> Stats:
    """Measures a start. The drive is filled on the first call only, since that takes far longer."""
    filled = rig.directory / "filled.json"
    if not filled.exists():
        filled.write_text(json.dumps(_fill(rig, count)))
    figures: Stats = json.loads(filled.read_text())
    rig.drop_page_cache()
    start = time.perf_counter()
    with rig.start(await_drives=False) as node, connect(node.address) as client:
        _use_dram(client)
        figures["dram_served_s"] = time.perf_counter() - start
        loaded = node.await_drives()["flash_blocks"]
        figures["all_served_s"] = time.perf_counter() - start
        require(loaded >= count, f"the drive has loaded with {loaded:,} of {count:,} blocks")
        with Peak(node.process.pid) as peak:
            index_bytes = private_bytes(node.process.pid) - figures["empty_mib"] * MIB
            _check(client, count)
        node.stop()
    return figures | {
        "index_mib": index_bytes / MIB,
        "bytes_per_cold_block": index_bytes / count,
        "start_overhead_mib": (peak.bytes - count * INDEX_BYTES_COLD) / MIB,
    }


def _fill(rig: Rig, count: int) -> Stats:
    with rig.start() as node:
        with connect(node.address) as client, Peak(node.process.pid) as peak:
            _use_dram(client)
            empty, start = private_bytes(node.process.pid), time.perf_counter()
            _put(client, count)
            flush(client)
            seconds = time.perf_counter() - start
        resident = node.counters()["dram_blocks"]
        node.stop()
    index = resident * INDEX_BYTES_DRAM + (count - resident) * INDEX_BYTES_COLD
    overhead = (peak.bytes - index) / MIB
    return {"fill_s": seconds, "empty_mib": empty / MIB, "fill_overhead_mib": overhead}


def _use_dram(client: ctxmem.Client) -> None:
    """Puts a new block and gets it back."""
    cache, key = namespace(client, BLOCK_BYTES), random_keys(1)
    sent, received = np.tile(key, BLOCK_BYTES // 16), np.zeros((1, BLOCK_BYTES), np.uint8)
    require(cache.put(key, sent).ok.all(), "a put was refused")
    require(cache.get(key, received).ok.all(), "a get missed")
    verify(received, key, sent)


def _real() -> Bytes:
    return real_blocks(BLOCK_BYTES)[:CHAIN_BLOCKS]


def _put(client: ctxmem.Client, count: int) -> None:
    cache = namespace(client, BLOCK_BYTES)
    blocks = client.alloc(CHAIN_BLOCKS * BLOCK_BYTES).reshape(-1, BLOCK_BYTES)
    blocks[:] = _real()
    for chain in range(count // CHAIN_BLOCKS):
        blocks[:, :16] = keys = chain_keys(chain, CHAIN_BLOCKS)
        require(cache.put(keys, blocks).ok.all(), "a put was refused")


def _check(client: ctxmem.Client, count: int) -> None:
    """Checks that the node knows every block, and that a sample reads back."""
    cache, every = namespace(client, BLOCK_BYTES), CHAIN_BLOCKS // VERIFIED_PER_CHAIN
    real = _real()[::every]
    for chain in reversed(range(count // CHAIN_BLOCKS)):
        keys, blocks = chain_keys(chain, CHAIN_BLOCKS), np.zeros(real.shape, np.uint8)
        require(cache.exists(keys).all(), "blocks are missing after the restart")
        require(cache.get(keys[::every].copy(), blocks).ok.all(), "a get missed")
        verify(blocks, keys[::every], real)
