"""vLLM's pages as portable blocks. Only layouts that have been read in its source are accepted."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import parallel_state
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform
from vllm.v1 import kv_cache_interface as specs

import ctxmem
from ctxmem.connectors.portable.model import Model, checkpoint_config, refuse
from ctxmem.connectors.portable.pieces import Layer, Pieces
from ctxmem.connectors.vllm.identity import Engine, digest
from ctxmem.connectors.vllm.shard import Shard, scales_of
from ctxmem.connectors.vllm.sources import draft_of
from ctxmem.connectors.weights import Source

# These keep a token's key and value side by side, and those for MLA its latent and its RoPE part.
_SIDE_BY_SIDE = {"FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"}
_LATENT = {"CPU_MLA", "CUTLASS_MLA", "FLASHINFER_MLA", "FLASHMLA", "FLASH_ATTN_MLA", "TRITON_MLA"}
_SPECS = (specs.FullAttentionSpec, specs.SlidingWindowSpec, specs.MLAAttentionSpec)


def check_portable(config: VllmConfig, kv_cache_config: Any) -> None:
    for group in kv_cache_config.kv_cache_groups:
        for spec in specs.iter_layer_specs(group.kv_cache_spec):
            if type(spec) not in _SPECS or spec.tokens_per_state != 1:
                refuse(f"a cache of type {type(spec).__name__}")
            plain_fp8 = type(spec) is not specs.MLAAttentionSpec and (
                spec.kv_quant_mode is specs.KVQuantMode.FP8_PER_TENSOR
            )
            if spec.kv_quant_mode and not plain_fp8:
                refuse(f"a cache that is quantized as {spec.kv_quant_mode.name}")
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        refuse("context parallelism")
    if draft_of(config):
        refuse("a draft model")


class PortableShard(Shard):
    def __init__(
        self,
        client: ctxmem.Client,
        config: VllmConfig,
        engine: Engine,
        group: Any,
        tensors: Mapping[str, torch.Tensor],
    ) -> None:
        super().__init__(client, config, engine, group, tensors)
        modules = config.compilation_config.static_forward_context
        layers = [
            _layer(name, tensor, modules[name], group.kv_cache_spec)
            for name, tensor in tensors.items()
        ]
        model, ranks = _model(config, engine), parallel_state.get_tp_group()
        heads = layers[0].tensors[0].shape[1]
        first_head = model.first_head(heads, ranks.rank_in_group, ranks.world_size)
        self._replicas = heads * ranks.world_size // model.kv_heads
        self._replica = ranks.rank_in_group % self._replicas
        self.blocks = Pieces(client, model, layers, first_head)
        self.portable_identities = [each._identity for each in self.blocks.namespaces]


def _layer(name: str, tensor: torch.Tensor, module: Any, group_spec: Any) -> Layer:
    spec = getattr(group_spec, "kv_cache_specs", {}).get(name, group_spec)
    backend, packing = module.get_attn_backend().get_name(), getattr(module, "isa", "")
    is_latent = type(spec) is specs.MLAAttentionSpec
    widths = [spec.head_size] if is_latent else [spec.head_size, spec.head_size_v]
    if tensor.shape[1:] != (spec.num_kv_heads, spec.block_size, sum(widths)):
        refuse(f"{backend} pages of the shape {tuple(tensor.shape[1:])}")
    if backend in (_LATENT if is_latent else _SIDE_BY_SIDE):
        views = tuple(tensor.split(widths, dim=-1))  # type: ignore[no-untyped-call]
    elif (backend, packing) == ("CPU_ATTN", "vec") and not spec.kv_quant_mode:
        # A head has all of its keys, with the tokens innermost, and then its values.
        keys, values = tensor.view(*tensor.shape[:2], 2, spec.block_size, -1).unbind(2)
        views = keys.view(*tensor.shape[:2], -1, spec.block_size).transpose(2, 3), values
    else:
        refuse(f"the page layout of {backend} {packing}".strip())
    scales = scales_of(module)
    return Layer(
        extract_layer_index(name), views, scales if scales != [1.0] * len(scales) else None
    )


def _model(config: VllmConfig, engine: Engine) -> Model:
    model, cache = config.model_config, config.cache_config
    checkpoint = checkpoint_config(Source(model.hf_config_path or model.model, model.revision))
    overrides = model.hf_overrides
    is_quantized = cache.cache_dtype not in ("auto", engine.dtype)
    fp8 = [cache.cache_dtype, cache.kv_cache_dtype_skip_layers, current_platform.fp8_dtype()]
    long_rope = "long_factor" in repr([checkpoint, overrides])
    settings = {
        "overrides": digest(model.hf_config) if callable(overrides) else overrides,
        "quantization": model.quantization and engine.quantization,
        "kv_dtype": is_quantized and fp8,
        "length": long_rope and model.max_model_len,
        "no_window": model.disable_sliding_window,
        "implementation": [
            each for each in (model.code_revision, model.model_class_overrides) if each
        ],
        "modelling": model.using_transformers_backend(),
        "media": model.multimodal_config and engine.media,
        "adapters": engine.adapters != digest({}) and engine.adapters,
    }
    return Model(
        "vllm",
        engine.weights,
        engine.dtype,
        checkpoint,
        layers=model.get_total_num_hidden_layers(),
        kv_heads=1 if model.use_mla else model.get_total_num_kv_heads(),
        settings=settings,
    )
