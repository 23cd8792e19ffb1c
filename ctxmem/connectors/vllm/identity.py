"""Everything but the request that affects a block's bytes in vLLM. Any difference is a miss."""

import dataclasses
import hashlib
import json
import platform
from dataclasses import dataclass
from typing import Any

import torch
import vllm
from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform

import ctxmem
from ctxmem.connectors.layouts import described
from ctxmem.connectors.loading import loaded_id
from ctxmem.connectors.vllm.sources import draft_of, source_of

# Config fields that say where a model came from, and do not affect its KV.
_PROVENANCE = {"_name_or_path", "_commit_hash", "transformers_version"}
# These releases write unquantized keys and values alike, so they may share such pages.
_RELEASES_ALIKE = ("0.31.0", "0.33.0")
_BACKENDS_ALIKE = {"CPU_ATTN", "FLASH_ATTN"}


@dataclass(frozen=True)
class Engine:
    """The part of the identity that comes from the configuration, and is equal on all ranks."""

    weights: str
    architecture: str
    dtype: str
    quantization: str
    kv_dtype: str
    draft: str
    media: str
    adapters: str
    hardware: str
    release: str

    @classmethod
    def of(cls, config: VllmConfig, weights_id: str | None = None) -> "Engine":
        model, cache = config.model_config, config.cache_config
        return cls(
            weights=weights_id or _weights(model, config.load_config),
            architecture=digest(_architecture(config)),
            dtype=str(model.dtype).removeprefix("torch."),
            quantization=digest([model.quantization, model.quantization_config]),
            kv_dtype=digest(
                [
                    cache.cache_dtype,
                    cache.kv_cache_dtype_skip_layers,
                    cache.mamba_cache_dtype,
                    cache.mamba_ssm_cache_dtype,
                    config.attention_config.indexer_kv_dtype,
                ]
            ),
            draft=digest(_draft(config, weights_id)),
            media=digest(_media(model.multimodal_config)),
            adapters=digest(_adapters(config)),
            hardware=_hardware(),
            release=vllm.__version__,
        )


@dataclass(frozen=True)
class Identity:
    """One cache group on one shard."""

    engine: Engine
    block_tokens: int
    block_bytes: int
    layout: str
    backend: str
    kv_scales: str = ""
    group: str = ""
    tp: str = "0/1"
    pp: str = "0/1"
    dcp: str = "0/1"
    pcp: str = "0/1"

    def namespace(self, client: ctxmem.Client) -> ctxmem.Namespace:
        """The layout's digest covers every field. The rest of the layout is for people to read."""
        shown = {k: v for k, v in vars(self.engine).items() if k not in ("weights", "dtype")}
        shown |= {"backend": self.backend, "kv_scales": self.kv_scales, "pages": self.layout}
        return client.namespace(
            model=self.engine.weights,
            dtype=self.engine.dtype,
            block_tokens=self.block_tokens,
            block_bytes=self.block_bytes,
            layout=described(f"vllm/{digest(self)}", shown),
            shard=f"tp={self.tp},pp={self.pp},dcp={self.dcp},pcp={self.pcp}",
            group=self.group,
        )


def across_releases(engine: Engine, backends: set[str]) -> Engine:
    """Lets compatible releases share blocks. Only for groups of plain, unquantized attention."""
    if engine.release in _RELEASES_ALIKE and backends <= _BACKENDS_ALIKE:
        return dataclasses.replace(engine, release=",".join(_RELEASES_ALIKE))
    return engine


def digest(record: object) -> str:
    """Returns a digest that is the same in every process, whatever its hash seed."""
    return hashlib.sha256(json.dumps(_plain(record)).encode()).hexdigest()[:32]


def _plain(value: Any) -> object:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {str(key): _plain(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((_plain(item) for item in value), key=json.dumps)
    if hasattr(value, "to_dict"):  # a transformers config, which may be a dataclass too
        return _plain(_without_provenance(value.to_dict()))
    if dataclasses.is_dataclass(value):
        return _plain({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    return str(value)


def _without_provenance(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {k: _without_provenance(v) for k, v in settings.items() if k not in _PROVENANCE}


def _weights(model: Any, load: Any) -> str:
    if load.load_format == "dummy":
        return f"dummy@{model.seed}"
    return loaded_id(source_of(model, load))


def _architecture(config: VllmConfig) -> dict[str, object]:
    model = config.model_config
    settings = _plain(model.hf_config)  # with --hf-overrides applied
    return {
        "settings": settings,
        # LongRoPE picks its factors by the longest length that the engine accepts.
        "length": model.max_model_len if "long_factor" in json.dumps(settings) else None,
        "implementation": [model.model_impl, model.code_revision, model.model_class_overrides],
        "no_window": model.disable_sliding_window,
        "non_causal": config.attention_config.use_non_causal,
    }


def _draft(config: VllmConfig, weights_id: str | None) -> object:
    if (draft := draft_of(config)) is None:
        return None
    model, load = draft
    return [
        config.speculative_config.method,
        weights_id or _weights(model, load),
        model.hf_config,
        model.quantization,
        config.num_prefill_lookahead_tokens,
    ]


def _media(settings: Any) -> object:
    """Returns the engine's media settings. A media item's hash covers only its request's."""
    if settings is None:
        return None
    return [
        settings.mm_processor_kwargs,
        settings.media_io_kwargs,
        settings.video_pruning_rate,
        settings.video_pruning_method,
        settings.mm_encoder_attn_dtype,
    ]


def _adapters(config: VllmConfig) -> dict[str, object]:
    """How an adapter is applied. Defaults are left out, so that enabling LoRA changes nothing."""
    lora = config.lora_config
    if lora is None:
        return {}
    settings = {
        "dtype": lora.lora_dtype != config.model_config.dtype and lora.lora_dtype,
        "modules": lora.target_modules,
        "towers": lora.enable_tower_connector_lora,
        "mixed_experts": lora.enable_mixed_moe_lora_format,
        "shared_experts": lora.enable_moe_shared_loras,
    }
    return {name: value for name, value in settings.items() if value}


def _hardware() -> str:
    """Names the hardware, since kernels lay out a page to suit its instruction set."""
    if current_platform.is_cpu():
        amx = "+amx" if torch.cpu._is_amx_tile_supported() else ""
        return f"cpu/{platform.machine()}/{torch.backends.cpu.get_cpu_capability()}{amx}"
    shuffled = "/shuffled" if envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT else ""
    return f"{current_platform.device_name}/{current_platform.get_device_capability()}{shuffled}"
