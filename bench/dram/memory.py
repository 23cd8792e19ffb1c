"""How much of a node's memory is payload, and what its index costs."""

from __future__ import annotations

import numpy as np

import ctxmem
from bench.stores.node import start_node
from ctxmem.workload.speed import (
    BATCH_BYTES,
    GIB,
    KIB,
    MIB,
    MeasurementError,
    Stats,
    random_keys,
)

DRAM = GIB
# In this order on one node. The first is 64 tokens of SmolLM2-135M, and no power of two.
FILL_SIZES = {"1440KiB": 1440 * KIB, "64KiB": 64 * KIB, "8MiB": 8 * MIB}
INDEX_BLOCKS, INDEX_BLOCK_BYTES = 10_000_000, 64
CHAIN_BLOCKS = 50_000


def payload_share() -> Stats:
    """Overfills one node with blocks of each size in turn."""
    figures: Stats = {}
    with start_node(DRAM) as node, ctxmem.connect(node.address) as client:
        for label, size in FILL_SIZES.items():
            _fill(client, DRAM * 3 // 2 // size, size)
            figures[f"payload_share_{label}"] = node.tier("dram")["bytes"] / DRAM
    return figures


def index_cost() -> Stats:
    """The arena is resident from the start, so what the node grows by is its index."""
    # Over shared memory, the client's buffers would count as the node's too.
    with start_node(DRAM) as node, ctxmem.connect(node.address, transport="tcp") as client:
        empty = node.process.memory_info().rss
        _fill(client, INDEX_BLOCKS, INDEX_BLOCK_BYTES)
        full = node.process.memory_info().rss
        held = node.tier("dram")["blocks"]
    if held != INDEX_BLOCKS:
        raise MeasurementError(f"the node kept {held:,} of {INDEX_BLOCKS:,} blocks")
    return {
        "index_bytes_per_block": (full - empty) / INDEX_BLOCKS,
        # Growth alone would miss an index that is allocated up front.
        "empty_rss_bytes": empty,
        "full_rss_bytes": full,
    }


def _fill(client: ctxmem.Client, count: int, size: int) -> None:
    cache = client.namespace(model="bench", dtype="uint8", block_tokens=64, block_bytes=size)
    step = min(CHAIN_BLOCKS, BATCH_BYTES // size)
    payload = np.ones(step * size, np.uint8)
    for first in range(0, count, step):
        keys = random_keys(min(step, count - first))
        if not cache.put(keys, payload[: len(keys) * size]).ok.all():
            raise MeasurementError(f"the node refused blocks of {size} bytes")
