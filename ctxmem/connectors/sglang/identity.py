"""Everything that affects a page's bytes and is not covered by SGLang's page hash.

The hash covers the tokens, media (as placeholder tokens), the salt, the extra key and a LoRA's id.
"""

import hashlib
import json
import os
from fnmatch import fnmatchcase
from typing import Any

import sglang
import torch
from sglang.kernels.ops.quantization.fp8_kernel import fp8_dtype
from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_context

import ctxmem
from ctxmem.connectors.layouts import described
from ctxmem.connectors.loading import loaded_id
from ctxmem.connectors.plugins import SGLANG_FILES, sglang_sources
from ctxmem.connectors.portable.model import Model, checkpoint_config, refuse
from ctxmem.connectors.sglang.pools import HostPool
from ctxmem.connectors.weights import Source

# Server arguments that go into the namespace, as patterns of GROUP.NAME. Whole groups are listed,
# so that an argument added by a later SGLang causes a miss rather than a wrong hit.
_COUNTED = (
    "model.*",
    "exec.kernel.*",
    "exec.mamba.*",
    "exec.dllm.*",
    "exec.deterministic.*",
    "exec.features.enable_tf32_matmul",
    "exec.features.*_swa_bounded_replay",
    "exec.features.enable_mis",
    "exec.comm.enable_quant_communications",
    "exec.moe.*mxfp4*",
    "exec.moe.*_dtype",
    "exec.moe.kt_method",
    "exec.moe.kt_max_deferred_experts_per_token",
    "device.device",
    "memory.enable_page_major_kv_layout",
    "memory.enable_unified_memory",
    "mm.mm_process_config",
    "mm.mm_attention_backend",
    "mm.*image_processor*",
    "observability.forward_hooks",
    "lora.lora_target_modules",
    "lora.experts_shared_outer_loras",
    "parallel.*cp_strategy",
    "parallel.enable_*cp*",
    "parallel.enable_dsa_cache_layer_split",
    "spec.speculative_algorithm",
    "spec.speculative_draft_*",
    "spec.enable_multi_layer_eagle",
)
# Exceptions to that list: arguments that do not affect the KV, such as where files are fetched
# from.
_IGNORED = (
    "*_path",
    "*_file",
    "*revision",
    "*load_format",
    "model.download_dir",
    "model.*weight_load*",
    "model.weight_cache_*",
    "model.engine_info_bootstrap_port",
    "model.modelexpress_config",
    "model.model_checksum",
    "model.delete_ckpt_after_loading",
    "exec.kernel.sampling_backend",
    "exec.kernel.grammar_backend",
)
# Those that change more than the rounding. They alone separate portable blocks, if they are set.
_CHANGING_VALUES = (
    "model.quantization",
    "model.modelopt_quant",
    "model.torchao_config",
    "exec.dllm.dllm_algorithm",
    "exec.features.*_swa_bounded_replay",
    "exec.features.enable_mis",
    "mm.mm_process_config",
    "observability.forward_hooks",
    "lora.lora_target_modules",
)
# Variables that change which layers a rank has, or the order of the bytes in a page.
_VARIABLES = ("SGLANG_PP_LAYER_PARTITION", "SGLANG_USE_HND_KVCACHE", "SGLANG_AITER_KV_CACHE_LAYOUT")
# With these formats, the weights in memory are the ones at the model's path.
_FROM_FILES = {
    *("auto", "pt", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    *("npcache", "sharded_state", "gguf", "bitsandbytes", "mistral", "layered"),
}


class Identity:
    """Read from the server arguments that SGLang has published in this process."""

    def __init__(self, ranks: Any, weights_id: str | None) -> None:
        """`ranks` is the `HiCacheStorageConfig`."""
        context = get_context()
        groups = namespace_of(type(context.server_args))
        arguments = {name: context.config_leaf(name) for name in groups}
        _check_ranks(ranks, arguments)
        self._ranks, self._arguments, self._groups = ranks, arguments, groups
        weights, others, adapters = sglang_sources(arguments.__getitem__)
        self.model = weights_id or _weights(weights, arguments)
        self._engine = {
            "sglang": sglang.__version__,
            "arguments": {
                name: value for name, value in arguments.items() if _counts(groups[name], name)
            },
            "files": {
                name: _file_digest(arguments[name]) for name in SGLANG_FILES if arguments[name]
            },
            "more_weights": {} if weights_id else {n: loaded_id(s) for n, s in others.items()},
            # The page hash identifies start-up adapters by name and path, which stay the same when
            # their contents change. An adapter that is loaded later gets a random id instead.
            "adapters": sorted((name, loaded_id(source)) for name, source in adapters.items()),
            "variables": [os.environ.get(name) for name in _VARIABLES],
            # The pools store fp8 as plain bytes, and the same --kv-cache-dtype means a different
            # format on AMD.
            "fp8": [fp8_dtype, torch.version.hip is not None],
        }

    def portable_model(self, config: Any) -> Model:
        """`config` is the `ModelConfig`."""
        arguments = self._arguments
        if arguments["speculative_algorithm"]:
            refuse("a draft model")
        if envs.SGLANG_USE_HND_KVCACHE.get() or envs.SGLANG_AITER_KV_CACHE_LAYOUT.get() != "nhd":
            refuse("head-major GPU pages")
        checkpoint = checkpoint_config(sglang_sources(arguments.__getitem__)[0])
        overrides = json.loads(arguments["json_model_override_args"] or "{}")
        # "auto" may follow a quantized checkpoint, and not every backend applies the KV's scales.
        is_quantized = arguments["kv_cache_dtype"] != "auto" or config.quantization
        backends = [
            value for name, value in arguments.items() if name.endswith("attention_backend")
        ]
        settings = {
            "overrides": overrides,
            "kv_dtype": is_quantized
            and [arguments["kv_cache_dtype"], self._engine["fp8"], backends],
            "length": "long_factor" in repr([checkpoint, overrides]) and config.context_len,
            "modelling": arguments["model_impl"] == "transformers",
            **{name: self._engine[name] for name in ("files", "more_weights", "adapters")},
        }
        for name, value in arguments.items():
            if _is_among(self._groups[name], name, _CHANGING_VALUES):
                settings[name] = value
        return Model(
            "sglang",
            self.model,
            str(config.dtype).removeprefix("torch."),
            checkpoint,
            layers=config.num_hidden_layers,
            kv_heads=1 if self._ranks.is_mla_model else config.get_total_num_kv_heads(),
            settings=settings,
        )

    def namespace(self, client: ctxmem.Client, name: str, pool: HostPool) -> ctxmem.Namespace:
        ranks = self._ranks
        if ranks.is_mla_model and ranks.tp_size > 1 and not (pool.replicated or pool.recurrent):
            raise ctxmem.UsageError(
                f"each rank has its own part of the pool {name!r}, but beside MLA"
                " SGLang stores only the first rank's"
            )
        if pool.dcp_size != ranks.dcp_size:
            raise ctxmem.UsageError(f"the pool {name!r} is not split by --dcp-size")
        dcp = f",dcp={ranks.dcp_rank}/{ranks.dcp_size}" if ranks.dcp_size > 1 else ""
        tp = "*" if pool.replicated else f"{ranks.tp_rank}/{ranks.tp_size}"
        record = json.dumps([self._engine, pool.geometry], sort_keys=True, default=_plain)
        whole = f"sglang/{pool.layout}/{hashlib.sha256(record.encode()).hexdigest()[:32]}"
        shown = {
            part: json.dumps(value, sort_keys=True, default=_plain).strip('"')
            for part, value in self._engine.items()
        }
        return client.namespace(
            model=self.model,
            dtype=pool.dtype,
            block_tokens=pool.page_size,
            block_bytes=pool.page_bytes,
            layout=described(whole, shown),
            shard=f"tp={tp},pp={ranks.pp_rank}/{ranks.pp_size}"
            f",cp={ranks.attn_cp_rank}/{ranks.attn_cp_size}{dcp}",
            # The node's eviction policy recognizes the "recurrent" prefix, and favours such groups.
            group=f"recurrent/{name}" if pool.recurrent else name,
        )


def _counts(group: str, name: str) -> bool:
    return _is_among(group, name, _COUNTED) and not _is_among(group, name, _IGNORED)


def _is_among(group: str, name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(f"{group}.{name}", pattern) for pattern in patterns)


def _plain(value: object) -> object:
    """Serializes a value for JSON. Sets are sorted, since their order varies between processes."""
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)


def _check_ranks(ranks: Any, arguments: dict[str, Any]) -> None:
    if ranks.is_mla_model and ranks.attn_cp_size > 1 and arguments["attn_dp_size"] == 1:
        raise ctxmem.UsageError(
            "ctxmem needs the pages of every context-parallel rank, but for MLA without"
            " --attn-dp-size SGLang stores only the first rank's"
        )


def _weights(source: Source, arguments: dict[str, Any]) -> str:
    formats = {arguments["load_format"], arguments["speculative_draft_load_format"] or "auto"}
    if not formats <= _FROM_FILES or arguments["weight_cache_mode"] != "off":
        raise ctxmem.UsageError(
            "these weights are not read from the model's files: name them with the setting"
            " weights_id"
        )
    return loaded_id(source)


def _file_digest(path: str) -> str:
    return loaded_id(Source(path)).rpartition("@")[2]
