"""One cache group's pages on one worker, and the namespace that they belong to."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed import parallel_state
from vllm.v1 import kv_cache_interface as specs

import ctxmem
from ctxmem.connectors.portable.pieces import Pieces, WholePages
from ctxmem.connectors.vllm.groups import kind_of, stored_groups
from ctxmem.connectors.vllm.identity import Engine, Identity, across_releases, digest
from ctxmem.types.identity import Identity as NamespaceIdentity


class Layer(NamedTuple):
    pages: ctxmem.Pages
    span: tuple[int, int]  # its bytes within a block


class Shard:
    """A block is the layers' pages in order, as opaque bytes, since layouts differ by kernel."""

    def __init__(
        self,
        client: ctxmem.Client,
        config: VllmConfig,
        engine: Engine,
        group: Any,
        tensors: Mapping[str, torch.Tensor],
    ) -> None:
        """`tensors` holds the group's layers, with vLLM's blocks as their first axis."""
        self.kind = kind_of(group)
        self.layers: dict[str, Layer] = {}
        every_part: list[torch.Tensor] = []
        block_bytes = 0
        for name, tensor in tensors.items():
            parts = list(contiguous_parts(tensor))
            start, block_bytes = block_bytes, block_bytes + tensor[0].nbytes
            self.layers[name] = Layer(ctxmem.Pages(parts), (start, block_bytes))
            every_part += parts
        self._replica, self._replicas = _replica(config, group)
        self.identity = identify(config, engine, group, tensors)
        self.portable_identities: list[NamespaceIdentity] = []
        self.cache = self.identity.namespace(client)
        self.blocks: WholePages | Pieces = WholePages(self.cache, ctxmem.Pages(every_part))

    def writes(self, save_number: int) -> bool:
        """Returns whether this rank does that save. Ranks that hold the same bytes take turns."""
        return save_number % self._replicas == self._replica


def group_tensors(
    layout: Any, kv_caches: Mapping[str, torch.Tensor]
) -> Iterator[tuple[int, Any, dict[str, torch.Tensor]]]:
    """The number, description and layers of each stored group that has pages on this worker."""
    # Layers that are not in this set share the KV of one that is.
    owners = {name for tensor in layout.kv_cache_tensors for name in tensor.layers}
    for number, group in stored_groups(layout).items():
        if names := [name for name in group.layer_names if name in owners]:
            blocks = layout.num_blocks
            yield number, group, {n: specs.group_kernel_blocks(kv_caches[n], blocks) for n in names}


def contiguous_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields contiguous views that cover each page: one, or one for each head if head-major."""
    tensor = tensor.permute(0, *_memory_order(tensor))
    if tensor[0].is_contiguous():
        yield tensor.view(len(tensor), -1)
    else:
        for piece in tensor.unbind(1):
            yield from contiguous_parts(piece)


def _memory_order(tensor: torch.Tensor) -> list[int]:
    return sorted(range(1, tensor.ndim), key=lambda axis: -tensor.stride()[axis])


def _replica(config: VllmConfig, group: Any) -> tuple[int, int]:
    """Returns this rank's index among the ranks with identical pages, and how many there are.

    Under MLA, all tensor-parallel ranks have identical pages.
    """
    layers = specs.iter_layer_specs(group.kv_cache_spec)
    if _dcp_size(config, group) == 1 and all(
        getattr(layer, "max_tp_shards", None) == 1 for layer in layers
    ):
        tp = parallel_state.get_tp_group()
        return tp.rank_in_group, tp.world_size
    return 0, 1


def _dcp_size(config: VllmConfig, group: Any) -> int:
    sharded = group.kv_cache_spec.dcp_sharded
    return int(config.parallel_config.decode_context_parallel_size) if sharded else 1


def identify(
    config: VllmConfig, engine: Engine, group: Any, tensors: Mapping[str, torch.Tensor]
) -> Identity:
    _, replicas = _replica(config, group)
    modules = [config.compilation_config.static_forward_context[name] for name in tensors]
    backends = {module.get_attn_backend().get_name() for module in modules}
    packings = {getattr(module, "isa", "") for module in modules}
    if all(map(_is_plain_attention, specs.iter_layer_specs(group.kv_cache_spec))):
        engine = across_releases(engine, backends)
    dcp_size, dcp = _dcp_size(config, group), "0/1"
    if dcp_size > 1:
        interleave = config.parallel_config.cp_kv_cache_interleave_size
        dcp = f"{_place(parallel_state.get_dcp_group())}x{interleave}"
    return Identity(
        engine,
        block_tokens=group.kv_cache_spec.block_size * dcp_size,
        block_bytes=sum(tensor[0].nbytes for tensor in tensors.values()),
        layout=digest(
            [
                [(t.dtype, tuple(t.shape[1:]), _memory_order(t)) for t in tensors.values()],
                # A recurrent layer's page is untyped bytes, so add the states that it holds.
                [_states(spec) for spec in specs.iter_layer_specs(group.kv_cache_spec)],
            ]
        ),
        backend=digest([backends, packings]),
        kv_scales=digest([scales_of(module) for module in modules]),
        group=f"{kind_of(group).value}/{digest(list(tensors))}",
        tp="0/1" if replicas > 1 else _place(parallel_state.get_tp_group()),
        pp=_place(parallel_state.get_pp_group()),
        dcp=dcp,
        pcp=_place(parallel_state.get_pcp_group()),
    )


def _place(ranks: Any) -> str:
    return f"{ranks.rank_in_group}/{ranks.world_size}"


def _is_plain_attention(spec: Any) -> bool:
    return type(spec) in (specs.FullAttentionSpec, specs.SlidingWindowSpec) and (
        not spec.kv_quant_mode
    )


def _states(spec: Any) -> object:
    if not isinstance(spec, specs.MambaSpec):
        return None
    from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout

    return [spec.shapes, spec.dtypes, get_conv_state_layout()]


def scales_of(module: Any) -> list[object]:
    scales = (getattr(module, name, None) for name in ("_k_scale", "_v_scale"))
    return [scale.tolist() for scale in scales if isinstance(scale, torch.Tensor)]
