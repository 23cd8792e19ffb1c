"""vLLM's offloading connector, extended to tell the ctxmem tier which weights are in use.

vLLM gives a tier only the model's name and its own block hashes. Those cover neither the weights'
revision nor an adapter's files, and they vary with the hash seed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingConnectorMetadata,
    OffloadingWorkerMetadata,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1 import kv_cache_interface as specs

from ctxmem.connectors.engines import interface_of
from ctxmem.connectors.vllm.control import join_engine
from ctxmem.connectors.vllm.epoch import Epoch
from ctxmem.connectors.vllm.identity import Engine
from ctxmem.connectors.vllm.messages import Handshake
from ctxmem.connectors.vllm.multi import CtxmemConnectorMixin
from ctxmem.connectors.vllm.options import Options, check_engine
from ctxmem.connectors.vllm.shard import group_tensors, identify
from ctxmem.connectors.vllm.tier import BUILDING, CtxmemTier
from ctxmem.connectors.vllm.updates import UpdateWatch
from ctxmem.errors import UsageError

LoadedAdapter = tuple[str, int, str | None]  # an adapter's name, number and contents


@dataclass
class _Step(OffloadingConnectorMetadata):
    adapters_to_read: list[Any] = field(default_factory=list)  # of LoRARequest


@dataclass
class _Report(OffloadingWorkerMetadata):
    """Adds changes of weights and adapters to a worker's report.

    The scheduler thus learns of a change no later than of the first block that was computed after
    it.
    """

    updated_after: int = -1  # as in the direct connector's report
    adapters: list[LoadedAdapter] = field(default_factory=list)

    def aggregate(self, other: "_Report") -> "_Report":
        return _Report(
            **vars(super().aggregate(other)),
            updated_after=max(self.updated_after, other.updated_after),
            adapters=self.adapters + other.adapters,
        )


class _AdapterRecorder(UpdateWatch):
    """Collects the adapters that a worker loads, to pass them on to the scheduler."""

    def __init__(self) -> None:
        super().__init__()
        self.loaded_adapters: list[LoadedAdapter] = []

    def saw_adapter(self, name: str, number: int, contents: str | None) -> None:
        super().saw_adapter(name, number, contents)
        self.loaded_adapters.append((name, number, contents))


class CtxmemOffloadingConnector(OffloadingConnector, CtxmemConnectorMixin):
    """Takes the settings of `OffloadingConnector`. See docs/vllm.md."""

    @interface_of("vllm")
    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: Any):
        settings = _tier_settings(vllm_config)
        check_engine(vllm_config, kv_cache_config, Options())
        _check_groups(kv_cache_config)
        join_engine()
        parallel = vllm_config.parallel_config
        if parallel.nnodes_within_dp > 1 or parallel.use_ray:
            raise UsageError(
                "CtxmemTier reads one host's pool, which lacks ranks on other hosts: "
                "with several hosts or Ray, use CtxmemConnector"
            )
        building = BUILDING.set(True)
        try:
            super().__init__(vllm_config, role, kv_cache_config)
        finally:
            BUILDING.reset(building)
        if role is KVConnectorRole.WORKER:
            self._engine = Engine.of(vllm_config, settings.get("weights_id"))
            self._watch = _AdapterRecorder()
        else:
            tiers = self.connector_scheduler.manager.secondary_tiers
            (self._tier,) = (tier for tier in tiers if isinstance(tier, CtxmemTier))
            self._adapters_to_read: list[Any] = []

    # In the scheduler

    @property
    def epoch(self) -> Epoch:
        return self._tier.epoch

    @interface_of("vllm")
    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], Handshake]
    ) -> None:
        self._tier.start(
            self._vllm_config, self._kv_cache_config, self._kv_cache_manager, [*metadata.values()]
        )

    def on_new_request(self, request: Any) -> None:
        self._tier.track(request)
        if request.lora_request and self._tier.updates.awaits(request.lora_request):
            self._adapters_to_read.append(request.lora_request)
        super().on_new_request(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
        if self.is_handed_over(request) and request.lora_request:
            self._tier.forget(request.request_id)  # its files may differ on the prefill engine
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def request_finished(self, request: Any, block_ids: Any) -> Any:
        delays, answer = super().request_finished(request, block_ids)
        return delays, self.stamped(request, answer)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> Any:
        delays, answer = super().request_finished_all_groups(request, block_ids)
        return delays, self.stamped(request, answer)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.epoch.pages_are_empty = False
        super().update_state_after_alloc(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _Step:
        adapters, self._adapters_to_read = self._adapters_to_read, []
        jobs = super().build_connector_meta(scheduler_output)
        return _Step(**vars(jobs), adapters_to_read=adapters)

    def update_connector_output(self, connector_output: Any) -> None:
        if report := connector_output.kv_connector_worker_meta:
            for adapter in report.adapters:
                self._tier.updates.saw_adapter(*adapter)
            self.epoch.note_update(report.updated_after)
        super().update_connector_output(connector_output)

    def take_events(self) -> Iterator[Any]:
        yield from super().take_events()
        yield from self._tier.announcer.take()

    def reset_cache(self) -> bool:
        super().reset_cache()
        self._tier.announcer.lost(None)
        return True

    # In each worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        super().register_kv_caches(kv_caches)
        self._identities = {
            number: identify(self._vllm_config, self._engine, group, tensors)
            for number, group, tensors in group_tensors(self._kv_cache_config, kv_caches)
        }

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        for lora_request in self._connector_metadata.adapters_to_read:
            self._watch.read_ahead(self._vllm_config, lora_request)
        super().start_load_kv(forward_context, **kwargs)

    def get_handshake_metadata(self) -> Handshake:
        return Handshake(self._identities)

    def build_connector_worker_meta(self) -> _Report | None:
        jobs, watch = super().build_connector_worker_meta(), self._watch
        if jobs is None and not watch.weights_changed and not watch.loaded_adapters:
            return None
        report = _Report(
            **vars(jobs or OffloadingWorkerMetadata()),
            updated_after=watch.reviews if watch.weights_changed else -1,
            adapters=watch.loaded_adapters,
        )
        watch.weights_changed, watch.loaded_adapters = False, []
        return report


def _check_groups(kv_cache_config: Any) -> None:
    for group in kv_cache_config.kv_cache_groups:
        for spec in specs.iter_layer_specs(group.kv_cache_spec):
            if isinstance(spec, specs.CircularBufferSpec | specs.SlidingWindowMLASpec):
                raise UsageError(
                    f"CtxmemTier cannot restore a cache of type {type(spec).__name__}: "
                    "use CtxmemConnector"
                )


def _tier_settings(config: VllmConfig) -> dict[str, Any]:
    extra = config.kv_transfer_config.kv_connector_extra_config
    ours = [tier for tier in extra.get("secondary_tiers", ()) if tier.get("type") == "CtxmemTier"]
    if len(ours) != 1 or "spec_name" not in extra:
        raise UsageError(
            "CtxmemOffloadingConnector needs a spec_name, and one CtxmemTier in secondary_tiers: "
            "`ctxmem connect vllm --tier SIZE` prints the flag"
        )
    return dict(ours[0])
