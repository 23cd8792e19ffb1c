"""The storage backend. The client turns outages into misses, and SGLang does so with exceptions."""

import logging
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)
from sglang.srt.runtime_context import process_model_config

import ctxmem
from ctxmem.connectors.engines import interface_of, log_start
from ctxmem.connectors.meter import export
from ctxmem.connectors.portable.pieces import Pieces, WholePages
from ctxmem.connectors.settings import Settings
from ctxmem.connectors.sglang.hits import longest, restorable_ends
from ctxmem.connectors.sglang.identity import Identity
from ctxmem.connectors.sglang.pools import HostPool
from ctxmem.connectors.sglang.portable import pieces_of
from ctxmem.connectors.sglang.updates import weight_watch
from ctxmem.types.arguments import KEY_BYTES, Keys

log = logging.getLogger("ctxmem")

# SGLang's own keys, which share the extra config with ours.
_ENGINE_KEYS = (
    *("backend_name", "module_path", "class_name", "interface_v1", "allocator"),
    *("prefetch_", "hicache_"),
)


class _Options(Settings):
    portable: bool = False


class _Stored(NamedTuple):
    pool: HostPool
    blocks: WholePages | Pieces


class CtxmemStorage(HiCacheStorage):
    """Stores the pages of each host pool. See docs/sglang.md."""

    @interface_of("sglang")
    def __init__(self, config: HiCacheStorageConfig, _: object = None) -> None:
        extra = config.extra_config
        if not extra.get("interface_v1"):
            raise ctxmem.UsageError('ctxmem needs "interface_v1": 1 in the extra config')
        settings = _Options.read({k: v for k, v in extra.items() if not k.startswith(_ENGINE_KEYS)})
        self._ttl, self._ranks = settings.ttl, config
        self._identity = Identity(config, settings.weights_id)
        weight_watch().admit(self._identity.model, named=settings.weights_id is not None)
        self._portable = None
        if settings.portable:
            model_config = process_model_config()
            self._portable = self._identity.portable_model(model_config), model_config
        self._pools: dict[str, _Stored] = {}
        self._client = export(settings.connect())

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, PoolName.KV)

    @interface_of("sglang")
    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: PoolName) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        pool = HostPool(host_pool)
        cache = self._identity.namespace(self._client, str(host_pool_name), pool)
        blocks: WholePages | Pieces = WholePages(cache, pool.pages)
        if self._portable:
            blocks = pieces_of(
                self._client, *self._portable, self._ranks, host_pool_name, host_pool
            )
        if not self._pools:
            log_start(self._client, blocks.namespaces)
        for buffer in pool.buffers:
            self._client.register(buffer)
        self._pools[host_pool_name] = _Stored(pool, blocks)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(
        self, keys: list[str], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> int:
        return self._pools[PoolName.KV].blocks.lookup(_keys(keys)) if self._on else 0

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> PoolTransferResult:
        found = self.batch_exists(keys)
        prefix = _keys(keys[:found])
        hits = {PoolName.KV: found}
        ends = np.ones(found, np.bool_)
        for transfer in pool_transfers or ():
            pool_ends = self._ends(transfer, prefix)
            hits[transfer.name] = longest(pool_ends)
            ends &= pool_ends
        # Return every possible end, so that SGLang can pick the last one that all ranks have.
        return PoolTransferResult(longest(ends), hits, (np.flatnonzero(ends) + 1).tolist())

    def batch_get_v1(
        self,
        keys: list[str],
        host_indices: torch.Tensor,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        return self._get(PoolTransfer(PoolName.KV, host_indices, keys=keys))

    def batch_set_v1(
        self,
        keys: list[str],
        host_indices: torch.Tensor,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        return self._put(PoolTransfer(PoolName.KV, host_indices, keys=keys), extra_info)

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        return {transfer.name: self._get(transfer) for transfer in transfers}

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        return {transfer.name: self._put(transfer, extra_info) for transfer in transfers}

    def clear(self) -> None:
        log.warning(
            "other engines share the node, so nothing was cleared: use `ctxmem purge --model %s`",
            self._identity.model,
        )

    def close(self) -> None:
        self._client.close()

    def _copying_call(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("ctxmem serves only the zero-copy calls")

    get = set = batch_get = batch_set = _copying_call

    @property
    def _on(self) -> bool:
        return weight_watch().holds(self._identity.model)

    def _ends(self, transfer: PoolTransfer, prefix: Keys) -> NDArray[np.bool_]:
        blocks = self._pools[transfer.name].blocks
        if not len(prefix):
            return np.zeros(0, np.bool_)
        if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
            return np.arange(len(prefix)) < blocks.lookup(prefix)
        if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
            # Peek, so that states and windows that the conversation has moved past are not renewed.
            stored = blocks.exists(prefix, peek=True)
            return restorable_ends(stored, window=len(transfer.keys or ()) or 1)
        raise ctxmem.UsageError(f"ctxmem does not know the hit policy {transfer.hit_policy}")

    def _get(self, transfer: PoolTransfer) -> list[bool]:
        pool, blocks = self._pools[transfer.name]
        keys = _keys(transfer.keys)
        if not self._on or not len(keys):
            return [False] * len(keys)
        result = blocks.submit_get(
            keys, pool.page_numbers(transfer.host_indices, len(keys))
        ).result()
        return [bool(ok) for ok in result.sizes == pool.page_bytes]

    def _put(self, transfer: PoolTransfer, info: HiCacheStorageExtraInfo | None) -> list[bool]:
        pool, blocks = self._pools[transfer.name]
        keys = _keys(transfer.keys)
        if not self._on or not len(keys):
            return [False] * len(keys)
        # A state or a window is useful without earlier ones, so it is not chained to them: a chain
        # would keep them all stored.
        chain = transfer.hit_policy == PoolHitPolicy.ALL_PAGES
        before = info.prefix_keys if chain and info else None
        result = blocks.submit_put(
            keys,
            pool.page_numbers(transfer.host_indices, len(keys)),
            chain=chain,
            parent=_keys(before[-1:])[0] if before else None,
            ttl=self._ttl,
        ).result()
        return [bool(ok) for ok in result.ok]


def _keys(page_hashes: list[str]) -> Keys:
    """Truncates SGLang's page hashes, which are chained SHA-256 digests in hex, to keys."""
    raw = bytes.fromhex("".join(page[: 2 * KEY_BYTES] for page in page_hashes))
    return np.frombuffer(raw, np.uint8).reshape(len(page_hashes), KEY_BYTES)
