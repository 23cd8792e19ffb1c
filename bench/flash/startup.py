"""The time to the ready line, with many small blocks on flash."""

from __future__ import annotations

import json
import time

import numpy as np

import ctxmem
from bench import kv
from bench.flash.memory import Peak
from bench.flash.rig import Rig, chain_keys, connect, flush, namespace, require, verify
from bench.stores.node import start_node
from ctxmem.workload.speed import MIB, Bytes, Stats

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
    with rig.start() as node:
        figures["ready_s"] = time.perf_counter() - start
        with connect(node.address) as client, Peak(node.process.pid) as peak:
            _check(client, count)
        node.stop()
    return figures | {"start_overhead_mib": (peak.bytes - rig.dram) / MIB - figures["index_mib"]}


def _fill(rig: Rig, count: int) -> Stats:
    index = _index_bytes(count)
    with rig.start() as node:
        with connect(node.address) as client, Peak(node.process.pid) as peak:
            start = time.perf_counter()
            _put(client, count)
            flush(client)
            seconds = time.perf_counter() - start
        node.stop()
    overhead = (peak.bytes - rig.dram - index) / MIB
    return {"fill_s": seconds, "index_mib": index / MIB, "fill_overhead_mib": overhead}


def _index_bytes(count: int) -> int:
    """Measures the index's size as the growth of a node without flash. Its arena is prefaulted."""
    with start_node(2 * count * BLOCK_BYTES) as node, connect(node.address) as client:
        with Peak(node.process.pid) as empty:
            pass
        with Peak(node.process.pid) as full:
            _put(client, count)
        require(node.counters()["dram_blocks"] == count, "the node did not keep every block")
    return full.bytes - empty.bytes


def _real() -> Bytes:
    return kv.real_kv().reshape(-1, BLOCK_BYTES)[:CHAIN_BLOCKS]


def _put(client: ctxmem.Client, count: int) -> None:
    cache = namespace(client, BLOCK_BYTES)
    blocks = client.alloc(CHAIN_BLOCKS * BLOCK_BYTES).reshape(-1, BLOCK_BYTES)
    blocks[:] = _real()
    for chain in range(count // CHAIN_BLOCKS):
        blocks[:, :16] = keys = chain_keys(chain, CHAIN_BLOCKS)
        require(cache.put(keys, blocks).ok.all(), "a put was refused")


def _check(client: ctxmem.Client, count: int) -> None:
    """Checks that the node knew every block once ready, and that a sample reads back."""
    cache, every = namespace(client, BLOCK_BYTES), CHAIN_BLOCKS // VERIFIED_PER_CHAIN
    real = _real()[::every]
    for chain in reversed(range(count // CHAIN_BLOCKS)):
        keys, blocks = chain_keys(chain, CHAIN_BLOCKS), np.zeros(real.shape, np.uint8)
        require(cache.exists(keys).all(), "blocks are missing after the restart")
        require(cache.get(keys[::every].copy(), blocks).ok.all(), "a get missed")
        verify(blocks, keys[::every], real)
