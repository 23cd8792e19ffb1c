"""LMCache's local store in host memory. It runs as this module's main, in LMCache's environment.

That store lives in the engine's own process, so a block crosses no process boundary and cannot be
shared. One plain copy for each block stands in for LMCache's GPU kernels. Its calls take token ids,
so their times include hashing those.
"""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lmcache.inprocess.v1.cache_engine import LMCacheEngineBuilder
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.gpu_connector.mock_gpu_connector import MockGPUConnector
from lmcache.inprocess.v1.metadata import LMCacheMetadata

from bench import isolation, system
from ctxmem.workload import speed
from ctxmem.workload.speed import Bytes, MeasurementError

BLOCK_TOKENS = 16


class _RingCopies(MockGPUConnector):  # type: ignore[misc]
    def batched_from_gpu(self, chunks: Sequence[Any], *_: Any, rows: Bytes, **__: Any) -> None:
        for chunk, row in zip(chunks, rows, strict=False):
            np.copyto(chunk.tensor.view(torch.uint8).numpy().reshape(-1), row)

    def batched_to_gpu(self, chunks: Sequence[Any], *_: Any, rows: Bytes, **__: Any) -> None:
        for chunk, row in zip(chunks, rows, strict=False):
            np.copyto(row, chunk.tensor.view(torch.uint8).numpy().reshape(-1))


class LocalStore(speed.Store[list[int]]):
    """Holds blocks of one size. A batch of keys is one prompt."""

    def __init__(self, size: int, working_set: int) -> None:
        self.ring, self._name = system.private_memory(speed.RING_BYTES), uuid.uuid4().hex
        config = LMCacheEngineConfig.from_defaults(
            chunk_size=BLOCK_TOKENS, max_local_cpu_size=1.1 * working_set / speed.GIB
        )
        shape = (1, 2, BLOCK_TOKENS, 1, size // (2 * BLOCK_TOKENS * 2))
        metadata = LMCacheMetadata(
            model_name="bench",
            world_size=1,
            local_world_size=1,
            worker_id=0,
            local_worker_id=0,
            kv_dtype=torch.bfloat16,
            kv_shape=shape,
        )
        self._engine = LMCacheEngineBuilder.get_or_create(
            self._name, config, metadata, _RingCopies(shape), lambda *_: None, lambda one, _: one
        )
        self._engine.post_init()

    def close(self) -> None:
        LMCacheEngineBuilder.destroy(self._name)

    def encode(self, keys: Bytes) -> list[int]:
        return list(keys.tobytes())  # Each of a key's 16 bytes is one token.

    def put(self, keys: list[int], slot: int, size: int) -> None:
        self._engine.store(keys, rows=self.ring[slot * size :].reshape(-1, size))

    def get(self, keys: list[int], slot: int, size: int) -> None:
        if not self._engine.retrieve(keys, rows=self.ring[slot * size :].reshape(-1, size)).all():
            raise MeasurementError("LMCache missed blocks that it had just stored")

    def lookup(self, keys: list[int], size: int) -> int:
        return int(self._engine.lookup(keys)) // BLOCK_TOKENS

    def make_room(self) -> None:
        self._engine.clear()


def measure(gib: str) -> speed.Stats:
    figures: speed.Stats = {}
    for label, size in speed.SIZES.items():
        store = LocalStore(size, working_set := int(gib) * speed.GIB)
        figures |= speed.measure(store, working_set, [label], latencies=False)
        store.close()
    return figures


if __name__ == "__main__":
    isolation.child_main(measure)
