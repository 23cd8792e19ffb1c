"""The store behind an LMCache that runs inside the engine. LMCache turns errors into misses."""

import asyncio
import builtins
import json
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from hashlib import sha256
from importlib.metadata import version
from itertools import takewhile
from typing import Any

import torch
from lmcache.logging import init_logger
from lmcache.utils import CacheEngineKey
from lmcache.v1.memory_management import MemoryFormat, MemoryObj

import ctxmem
from ctxmem.connectors.engines import interface_of, log_through
from ctxmem.connectors.lmcache.chunks import Chunks, Form, Name
from ctxmem.connectors.loading import loaded_id, noted_source, unshared_id
from ctxmem.connectors.meter import export
from ctxmem.connectors.settings import Settings
from ctxmem.connectors.vllm.sources import serves_adapters

try:
    from lmcache.inprocess.v1.storage_backend.connector.base_connector import RemoteConnector
except ModuleNotFoundError:  # 0.5.6
    from lmcache.v1.storage_backend.connector.base_connector import RemoteConnector

log = logging.getLogger("ctxmem")

_PREFIX = "remote_storage_plugin.ctxmem."
# Settings that affect a chunk's bytes but are not in LMCache's key.
_METADATA = ("kv_dtype", "kv_shape", "use_mla", "chunk_size")
_CONFIG = ("use_layerwise", "enable_blending", "use_gpu_connector_v3", "remote_serde")
_THREADS = 2


class CtxmemRemoteConnector(RemoteConnector):
    @interface_of("lmcache")
    def __init__(self, loop: object, local_cpu_backend: Any, config: Any) -> None:
        log_through(init_logger("lmcache.ctxmem"))
        metadata = local_cpu_backend.metadata
        super().__init__(config, metadata)
        settings = _settings(config.extra_config)
        model = _weights(metadata.model_name, settings.weights_id)
        self._allocator = local_cpu_backend
        self._client = export(settings.connect())
        self._chunks = Chunks(self._client, model, _layout(config, metadata), settings.ttl)
        pool = getattr(local_cpu_backend.get_memory_allocator(), "buffer", None)
        if pool is not None and pool.numel():
            self._client.register(pool)
        self._storing: dict[asyncio.Future[Any], set[Name]] = {}  # used on the event loop only
        # Separate pools, so that lookups and loads never queue behind stores.
        self._lookups, self._loads, self._stores = (
            ThreadPoolExecutor(_THREADS, f"ctxmem-{job}") for job in ("lookup", "load", "store")
        )

    def _supported(self) -> bool:
        return True

    support_batched_contains = support_batched_get = support_batched_put = _supported

    def batched_contains(self, keys: Sequence[CacheEngineKey]) -> int:
        return len(list(takewhile(bool, self._chunks.exist(_names(keys)))))

    def exists_sync(self, key: CacheEngineKey) -> bool:
        return self.batched_contains([key]) == 1

    async def batched_async_contains(
        self, lookup_id: str, keys: Sequence[CacheEngineKey], pin: bool = False
    ) -> int:
        # LMCache looks a batch up without waiting for its store, and expects a hit. So wait for any
        # stores of these chunks first.
        names = set(_names(keys))
        if stores := [store for store, batch in self._storing.items() if batch & names]:
            await asyncio.wait(stores)
        return await asyncio.wrap_future(self._lookups.submit(self.batched_contains, keys))

    async def exists(self, key: CacheEngineKey) -> bool:
        return await self.batched_async_contains("", [key]) == 1

    async def batched_get(self, keys: Sequence[CacheEngineKey]) -> list[MemoryObj | None]:
        load = self._loads.submit(self._load, _names(keys))
        try:
            return await asyncio.wrap_future(load)
        except asyncio.CancelledError:  # LMCache timed out, but the thread still runs
            load.add_done_callback(_release_loaded)
            raise

    async def get(self, key: CacheEngineKey) -> MemoryObj | None:
        return (await self.batched_get([key]))[0]

    async def batched_get_non_blocking(
        self, lookup_id: str, keys: Sequence[CacheEngineKey]
    ) -> list[MemoryObj]:
        chunks = await self.batched_get(keys)
        leading = list(takewhile(lambda chunk: chunk is not None, chunks))
        _release(chunks[len(leading) :])
        return leading

    async def batched_put(
        self, keys: Sequence[CacheEngineKey], memory_objs: Sequence[MemoryObj]
    ) -> None:
        # A batch is consecutive chunks of one prompt.
        names = _names(keys)
        store = self._stores.submit(self._chunks.put, names, memory_objs, chain=True)
        # Hold our own references: a cancelled caller releases the chunks while the thread may still
        # be reading them.
        store.add_done_callback(_hold(memory_objs))
        stored = asyncio.wrap_future(store)
        self._storing[stored] = set(names)
        stored.add_done_callback(self._storing.pop)
        await stored

    async def put(self, key: CacheEngineKey, memory_obj: MemoryObj) -> None:
        await self.batched_put([key], [memory_obj])

    async def close(self) -> None:
        for threads in (self._lookups, self._loads, self._stores):
            await asyncio.to_thread(threads.shutdown)
        self._client.close()

    def _load(self, names: Sequence[Name]) -> list[MemoryObj | None]:
        forms = self._chunks.forms(names)
        chunks = [self._allocate(form) if form else None for form in forms]
        loaded = [False] * len(chunks)
        try:
            loaded = self._chunks.get(names, forms, chunks)
        finally:
            _release([chunk for chunk, ok in zip(chunks, loaded, strict=True) if not ok])
        return [chunk if ok else None for chunk, ok in zip(chunks, loaded, strict=True)]

    def _allocate(self, form: Form) -> MemoryObj | None:
        """Returns None if LMCache's pool is full.

        Waiting could deadlock, since this batch's own chunks may be what fills the pool.
        """
        chunk = self._allocator.allocate(
            [torch.Size(shape) for shape in form.shapes],
            [getattr(torch, dtype, None) for dtype in form.dtypes],  # a byte string has none
            MemoryFormat[form.format],
            busy_loop=False,
        )
        # Some of LMCache's connectors shorten a chunk and leave its shapes as they were.
        if chunk is not None and chunk.get_size() != form.size:
            chunk.ref_count_down()
            return None
        return chunk

    async def list(self) -> builtins.list[str]:
        raise NotImplementedError("the node keeps only hashes of LMCache's keys")


def _settings(extra: dict[str, Any]) -> Settings:
    ours = {k.removeprefix(_PREFIX): v for k, v in extra.items() if k.startswith(_PREFIX)}
    if not (ours.pop("module_path", None) and ours.pop("class_name", None)):
        raise ctxmem.UsageError("name the plugin ctxmem in remote_storage_plugins")
    return Settings.read(ours)


def _weights(model_name: str, weights_id: str | None) -> str:
    if serves_adapters():
        return unshared_id(model_name, "LMCache's keys do not tell LoRA adapters apart")
    try:
        return weights_id or loaded_id(noted_source(model_name))
    except ctxmem.UsageError as error:
        return unshared_id(model_name, str(error))


def _layout(config: Any, metadata: Any) -> str:
    facts = [
        version("lmcache"),
        *(getattr(metadata, name) for name in _METADATA),
        *(getattr(config, name) for name in _CONFIG),
    ]
    return f"lmcache/remote/{sha256(json.dumps(facts, default=str).encode()).hexdigest()[:32]}"


def _names(keys: Sequence[CacheEngineKey]) -> list[Name]:
    return [Name(key.to_string()) for key in keys]


def _hold(chunks: Sequence[MemoryObj]) -> Callable[[object], None]:
    """Takes a reference to each chunk, and returns a callback that releases them."""
    for chunk in chunks:
        chunk.ref_count_up()
    return lambda _: _release(chunks)


def _release(chunks: Sequence[MemoryObj | None]) -> None:
    for chunk in chunks:
        if chunk is not None:
            chunk.ref_count_down()


def _release_loaded(load: Future[list[MemoryObj | None]]) -> None:
    if not load.cancelled() and not load.exception():
        _release(load.result())
