"""LMCache's real cache engine over a host tensor. As a script, it stores or retrieves a prompt."""

import contextlib
import os
import random
import sys
import uuid
from unittest import mock

import torch

try:
    from lmcache.inprocess.v1.cache_engine import LMCacheEngineBuilder
    from lmcache.inprocess.v1.config import LMCacheEngineConfig
    from lmcache.inprocess.v1.gpu_connector.mock_gpu_connector import MockGPUConnector
    from lmcache.inprocess.v1.metadata import LMCacheMetadata
except ModuleNotFoundError:  # 0.5.6
    from lmcache.v1.cache_engine import LMCacheEngineBuilder
    from lmcache.v1.config import LMCacheEngineConfig
    from lmcache.v1.gpu_connector.mock_gpu_connector import MockGPUConnector
    from lmcache.v1.metadata import LMCacheMetadata

CHUNK = 256
METADATA = {
    "model_name": "org/model",
    "world_size": 2,
    "local_world_size": 2,
    "worker_id": 0,
    "local_worker_id": 0,
    "kv_dtype": torch.bfloat16,
    "kv_shape": (3, 2, CHUNK, 2, 8),
}


def new_prompt(seed, length=4 * CHUNK):
    return random.Random(seed).choices(range(30_000), k=length)


class HostCopies(MockGPUConnector):
    """Copies what a GPU's kernels would, between chunks and a (K/V, layer, token, width) tensor."""

    def batched_from_gpu(self, memory_objs, starts, ends, kv, **_):
        for chunk, start, end in zip(memory_objs, starts, ends, strict=True):
            chunk.tensor.copy_(kv[:, :, start:end])

    def batched_to_gpu(self, memory_objs, starts, ends, kv, **_):
        for chunk, start, end in zip(memory_objs, starts, ends, strict=True):
            kv[:, :, start:end] = chunk.tensor


class Engine:
    def __init__(self, variables, **metadata):
        with mock.patch.dict(os.environ, variables):
            config = LMCacheEngineConfig.from_env()
        self._id, self._metadata = uuid.uuid4().hex, LMCacheMetadata(**METADATA | metadata)
        copies = HostCopies(self._metadata.kv_shape)
        self.cache = LMCacheEngineBuilder.get_or_create(
            self._id, config, self._metadata, copies, lambda *_: None, lambda value, _: value
        )
        self.cache.post_init()

    def close(self):
        LMCacheEngineBuilder.destroy(self._id)

    def store(self, prompt):
        self.cache.store(prompt, kv=self._kv(prompt))

    def retrieve(self, prompt):
        """How many tokens came back. Checks their bytes, and that no others were written."""
        expected = self._kv(prompt)
        kv = torch.zeros_like(expected)
        loaded = int(self.cache.retrieve(prompt, kv=kv).sum())
        assert torch.equal(kv[:, :, :loaded], expected[:, :, :loaded])
        assert not kv[:, :, loaded:].any()
        return loaded

    def chunks_in_use(self):
        pool = self.cache.storage_manager.local_cpu_backend.get_memory_allocator()
        return pool.pin_allocator.num_active_allocations

    def _kv(self, prompt):
        (shape,), seed = self._metadata.get_shapes(len(prompt)), torch.Generator()
        values = torch.rand(shape, generator=seed.manual_seed(prompt[0])) + 1
        return values.to(self._metadata.kv_dtype)


if __name__ == "__main__":
    with contextlib.closing(Engine({})) as engine:
        prompt = new_prompt(1)
        if sys.argv[1] == "store":
            engine.store(prompt)
            while engine.chunks_in_use():
                os.sched_yield()
        else:
            print("retrieved", engine.retrieve(prompt))
