"""The caches that vLLM allocates for a config.json on a Hopper GPU, found without one.

vLLM reads the config, builds its model on the meta device, and sizes, groups and allocates the
caches. The connector then says which of them it stores, and on which ranks. The stand-ins are for
what needs a GPU: its capability, the choice of attention backend, the kernels and the other ranks.
"""

import contextlib
import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import Platform, current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import WorkerBase
from vllm.v1.worker.workspace import init_workspace_manager

from ctxmem.connectors.vllm import groups, shard

# These are imported for GPU kernels and for pictures, and are not installed.
for _module in (
    "torchvision",
    "torchvision.transforms",
    "torchvision.transforms.v2",
    "vllm.model_executor.kernels.linear.cute_dsl.gemm_rs_ar",
):
    sys.modules[_module] = mock.MagicMock()
importlib.import_module("vllm.models.qwen4_exp.nvidia.model")
_QWEN_ATTENTION = sys.modules["vllm.models.qwen4_exp.nvidia.qsa"]


def of(_driver, folder, kv_dtype, tp):
    """Describes each cache group that is stored, as one of `tp` ranks holds it."""
    with _on_hopper():
        config = EngineArgs(
            model=folder,
            kv_cache_dtype=kv_dtype or "auto",
            skip_tokenizer_init=True,
            language_model_only=True,
            enable_prefix_caching=True,
            enforce_eager=True,
            max_model_len=1024,
            engram_config={"cpu_offload": False} if "qwen4_exp" in folder else None,
        ).create_engine_config()
        config.parallel_config.tensor_parallel_size = tp
        config.kernel_config.enable_jit_warmup = False
        with set_current_vllm_config(config), _as_one_rank_of(tp):
            init_workspace_manager(torch.device("meta"))
            with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
                initialize_model(config)
            Platform.update_block_size_for_backend(config)
            return [_describe(config, *group) for group in _allocate(config)]


def _allocate(config):
    register_all_kvcache_specs(config)
    layers = get_kv_cache_spec(config)
    offered = WorkerBase.get_supported_kv_cache_layouts(SimpleNamespace(vllm_config=config))
    layout = resolve_kv_cache_layout(config, [offered], layers.values())
    grouped = planning.get_global_kv_cache_groups(config, [layers])
    (caches,) = planning.get_kv_cache_configs(config, [layers], [1 << 34], grouped)
    return shard.group_tensors(caches, allocate_kv_cache(caches, torch.device("meta"), layout))


def _describe(config, _number, group, tensors):
    layer = next(iter(specs.iter_layer_specs(group.kv_cache_spec)))
    return {
        "kind": groups.kind_of(group).value,
        "tokens": group.kv_cache_spec.block_size,
        "bytes": sum(tensor[0].nbytes for tensor in tensors.values()),
        "window": getattr(layer, "sliding_window", 0) or getattr(layer, "attention_chunk_size", 0),
        "replicas": shard._replica(config, group)[1],
    }


def _backend(_selected, attn_selector_config, **_):
    wanted = attn_selector_config
    if not wanted.use_sparse:
        backend = Backend.TRITON_MLA if wanted.use_mla else Backend.TRITON_ATTN
    elif wanted.head_size == 512:
        backend = Backend.FLASHINFER_MLA_SPARSE_SM90
    else:
        backend = Backend.FLASHMLA_SPARSE
    backend.get_class().get_impl_cls = lambda *_: _kernels
    return backend.get_path()


def _kernels(*_, **__):
    return mock.MagicMock(dcp_world_size=1)


@contextlib.contextmanager
def _on_hopper():
    hopper = {
        "check_and_update_config": lambda config: None,
        "get_attn_backend_cls": _backend,
        "get_device_capability": lambda *_: DeviceCapability(9, 0),
    }
    with (
        mock.patch.multiple(current_platform, **hopper),
        mock.patch.multiple(torch.cuda, Stream=mock.DEFAULT, Event=mock.DEFAULT),
        mock.patch.object(_QWEN_ATTENTION, "is_flash_attn_varlen_func_available"),
        mock.patch.dict(os.environ, VLLM_USE_V2_MODEL_RUNNER="1"),
    ):
        yield


@contextlib.contextmanager
def _as_one_rank_of(tp):
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.init_distributed_environment(1, 0, f"file://{Path.cwd()}/ranks", 0, "gloo")
        parallel_state.initialize_model_parallel(1, 1)
    ranks = parallel_state.get_tp_group()
    with (
        mock.patch.object(ranks, "world_size", tp),
        mock.patch.object(parallel_state, "_EP", ranks),
    ):
        yield
