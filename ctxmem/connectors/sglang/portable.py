"""SGLang's host pools as portable blocks."""

from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName

import ctxmem
from ctxmem.connectors.portable.model import Model, refuse
from ctxmem.connectors.portable.pieces import Layer, Pieces

# The axes of a buffer of keys, of values or of latents, in each layout: layer, page, token, head
# and element. Where "pt" are adjacent, the pool has one axis for both.
_AXES = {
    "layer_first": "lpthe",
    "page_first": "ptlhe",
    "page_first_direct": "plthe",
    "page_head": "phtle",
}


def pieces_of(
    client: ctxmem.Client, model: Model, config: Any, ranks: Any, name: str, pool: Any
) -> Pieces:
    """`config` is the `ModelConfig`, and `ranks` the `HiCacheStorageConfig`."""
    kind = type(pool).__name__
    if kind == "MHATokenToKVPoolHost":
        buffers, heads = tuple(pool.kv_buffer), pool.head_num
    elif kind == "MLATokenToKVPoolHost" and pool.dtype.itemsize > 1:
        buffers, heads = (pool.kv_buffer,), 1
    else:
        refuse(f"a {kind} of {pool.dtype}")
    if pool.layout not in _AXES or pool.storage_format_tag:
        refuse(f"the layout {pool.layout} {pool.storage_format_tag or ''}".strip())
    if ranks.attn_cp_size * ranks.dcp_size > 1:
        refuse("context parallelism")
    numbers = _layer_numbers(name, pool, config, ranks)
    sizes = {"l": len(numbers), "p": pool.page_num, "t": pool.page_size, "h": heads}
    views = [_by_layer(buffer, _AXES[pool.layout], sizes) for buffer in buffers]
    layers = [Layer(number, tuple(view[i] for view in views)) for i, number in enumerate(numbers)]
    return Pieces(client, model, layers, model.first_head(heads, ranks.tp_rank, ranks.tp_size))


def _layer_numbers(name: str, pool: Any, config: Any, ranks: Any) -> list[int]:
    if name == PoolName.KV and ranks.pp_size > 1 and not config.is_hybrid_swa:
        return list(range(pool.start_layer, pool.start_layer + pool.layer_num))
    if name == PoolName.KV and pool.layer_num == config.num_hidden_layers:
        return list(range(pool.layer_num))
    hybrid = {
        PoolName.KV: config.full_attention_layer_ids,
        PoolName.SWA: config.swa_attention_layer_ids,
    }
    numbers = hybrid.get(name) or ()
    if len(numbers) != pool.layer_num or ranks.pp_size > 1:
        refuse(f"the pool {name}, whose layers it cannot tell")
    return list(numbers)


def _by_layer(buffer: torch.Tensor, axes: str, sizes: dict[str, int]) -> torch.Tensor:
    """Returns a view of (layer, page, head, token, element)."""
    shaped = buffer.view([sizes.get(axis, buffer.shape[-1]) for axis in axes])
    return shaped.permute([axes.index(axis) for axis in "lphte"])
