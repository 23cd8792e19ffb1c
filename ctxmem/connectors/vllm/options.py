"""The direct connector's settings, and the engines that it refuses."""

from typing import Any

from vllm.config import VllmConfig

from ctxmem.connectors.settings import Settings
from ctxmem.connectors.vllm.groups import Kind, kind_of, stored_groups
from ctxmem.connectors.vllm.portable import check_portable
from ctxmem.errors import UsageError


class Options(Settings):
    layerwise: bool = False
    portable: bool = False


def check_engine(config: VllmConfig, kv_cache_config: Any, options: Options) -> None:
    kinds = [kind_of(group) for group in stored_groups(kv_cache_config).values()]
    model, parallel = config.model_config, config.parallel_config
    if not kinds or model.is_diffusion:
        raise UsageError("ctxmem needs an autoregressive model with a KV cache")
    if model.pooler_config and not model.is_prefix_caching_supported:
        raise UsageError("ctxmem cannot skip a prefix: this model pools over all of its tokens")
    # Cascade attention reads a page's reference count as the number of requests that share it, and
    # our saves hold references too. vLLM 0.33 no longer has the setting.
    if not getattr(model, "disable_cascade_attn", True):
        raise UsageError("ctxmem cannot serve cascade attention: leave it disabled")
    if parallel.enable_fault_tolerance:
        raise UsageError("ctxmem cannot serve --enable-fault-tolerance: a lost step would leak")
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise UsageError(
            "ctxmem cannot serve external_launcher: each rank's scheduler would see other hits"
        )
    if options.portable:
        check_portable(config, kv_cache_config)
    if not options.layerwise:
        return
    if options.portable:
        raise UsageError("ctxmem's portable setting does not cover layerwise loads")
    # A layerwise load can fail during the forward pass, which vLLM must then roll back.
    if kinds != [Kind.FULL] or len(kv_cache_config.kv_cache_groups) > 1:
        raise UsageError("ctxmem's layerwise setting needs a model with full attention only")
    if config.max_concurrent_batches > 1 or config.use_v2_model_runner:
        raise UsageError(
            "ctxmem's layerwise setting needs --no-async-scheduling, VLLM_USE_V2_MODEL_RUNNER=0 "
            "and no pipeline parallelism; otherwise vLLM cannot recover from a failed load"
        )
