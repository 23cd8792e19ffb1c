"""SGLang's own host pools and backend factory, without a server around them."""

import hashlib
from types import SimpleNamespace
from unittest import mock

import msgspec
import torch
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.device_pool_info import MambaStateBufferInfo
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_kv_host_pool
from sglang.srt.mem_cache.pool_host import dsa, mamba, mha
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.runtime_context import get_context

from ctxmem.connectors.plugins import note_sglang_sources
from tests.engines.sglang.server import connect_flags

PAGE = 64
_DEVICE = {
    "size": 4 * PAGE,
    "page_size": PAGE,
    "dtype": torch.bfloat16,
    "layer_num": 3,
    "device": "cpu",
    "enable_memory_saver": False,
}
_LATENT = {"kv_lora_rank": 32, "qk_rope_head_dim": 16}
_RANKS = {
    "tp_rank": 0,
    "tp_size": 2,
    "pp_rank": 0,
    "pp_size": 2,
    "attn_cp_rank": 0,
    "attn_cp_size": 1,
    "is_mla_model": False,
    "enable_storage_metrics": False,
    "is_page_first_layout": True,
    "model_name": "served-name",
}


def _host(device_pool):
    return build_kv_host_pool(kv_pool=device_pool, page_size=device_pool.page_size)


def _mha(**more):
    return _host(memory_pool.MHATokenToKVPool(**_DEVICE | {"head_num": 2, "head_dim": 16} | more))


def _mla():
    return _host(memory_pool.MLATokenToKVPool(**_DEVICE, **_LATENT))


def _mla_shard(rank):
    """One of two ranks under decode context parallelism, whose pages have twice the tokens."""
    pool = memory_pool.MLATokenToKVPool(**_DEVICE, **_LATENT)
    split = SimpleNamespace(dcp_enabled=True, attn_dcp_size=2, attn_dcp_rank=rank)
    with mock.patch.object(hybrid_pool_assembler, "get_parallel", lambda: split):
        return build_kv_host_pool(kv_pool=pool, page_size=2 * PAGE)


def _indexer():
    pool = memory_pool.DSATokenToKVPool(**_DEVICE, **_LATENT, index_head_dim=128, kv_cache_dim=48)
    return dsa.DSAIndexerPoolHost(dsa.make_dsa_indexer_pool_decl(pool), _host(pool))


def _keys_only():
    pool, anchor = memory_pool.MHATokenToKOnlyPool(**_DEVICE, head_num=1, head_dim=32), _mha()
    return mha.MHATokenToKOnlyPoolHost(pool, anchor, anchor.layout)


def _mamba(**more):
    convolutions = [torch.zeros(3, 4, width, 3, dtype=torch.bfloat16) for width in (24, 40)]
    state = MambaStateBufferInfo(temporal=torch.zeros(3, 4, 2, 8, 8), conv=convolutions, **more)
    layout = get_context().config_leaf("hicache_mem_layout")
    return mamba.MambaPoolHost(state, 2, 0, device_capacity=4, layout=layout)


_POOLS = {
    "mha": _mha,
    "asymmetric": lambda: _mha(v_head_dim=8),
    "mla": _mla,
    "mla_shard": _mla_shard,
    "indexer": _indexer,
    "keys_only": _keys_only,
    "mamba": _mamba,
}


def host_pool(kind="mha", layout="page_first", **more):
    """Holds random bytes."""
    with get_context().override_server_args(hicache_mem_layout=layout, hicache_ratio=2.0):
        pool = _POOLS[kind](**more)
    for tensor in buffers(pool):
        tensor.view(torch.uint8).random_(256)
    return pool


def buffers(pool):
    if hasattr(pool, "get_hybrid_pool_buffer"):
        return pool.get_hybrid_pool_buffer()
    return [pool.kv_buffer]


def new_backend(node, pool, *, ranks=None, settings=None, **arguments):
    """`arguments` are the server's."""
    flags = connect_flags(node.address, **settings or {})
    extra, *_ = HybridCacheController.parse_storage_backend_extra_config(flags[-1])
    config = HiCacheStorageConfig(**_RANKS | (ranks or {}), extra_config=extra)
    name = flags[flags.index("--hicache-storage-backend") + 1]
    with get_context().override_server_args(**arguments) as as_typed:
        msgspec.Struct.__setattr__(as_typed, "hicache_storage_backend", name)
        note_sglang_sources()  # as the plug-in does before a server loads its weights
        backend = StorageBackendFactory.create_backend(name, config, pool)
    backend.register_mem_pool_host(pool)
    return backend


def page_hashes(count):
    return [hashlib.sha256(bytes([page])).hexdigest() for page in range(count)]


def slots(pool, pages):
    size = pool.page_size * getattr(pool, "dcp_size", 1)
    return torch.cat([torch.arange(size) + page * size for page in pages])
