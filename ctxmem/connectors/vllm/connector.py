"""The direct connector: vLLM's hooks, each handed to the scheduler's half or the worker's."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

from ctxmem.connectors.engines import interface_of
from ctxmem.connectors.vllm.control import join_engine
from ctxmem.connectors.vllm.epoch import Epoch
from ctxmem.connectors.vllm.messages import Handshake, Report, Step
from ctxmem.connectors.vllm.multi import CtxmemConnectorMixin
from ctxmem.connectors.vllm.options import Options, check_engine
from ctxmem.connectors.vllm.scheduler import Scheduler
from ctxmem.connectors.vllm.stats import Exporter, Stats
from ctxmem.connectors.vllm.worker import Worker

# vLLM's names for the outcomes in native/types/lookup_outcome.h: DRAM, another node, and flash.
_HIT_SOURCES = {0: "host", 1: "p2p", 2: "disk"}


class CtxmemConnector(KVConnectorBase_V1, SupportsHMA, CtxmemConnectorMixin):
    """Moves blocks straight between vLLM's KV pages and a node. See docs/vllm.md."""

    holds_pages = True
    _scheduler: Scheduler
    _worker: Worker

    @interface_of("vllm")
    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: Any):
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        self._options = Options.read(transfer.kv_connector_extra_config)
        check_engine(vllm_config, kv_cache_config, self._options)
        join_engine()
        if role is KVConnectorRole.WORKER:
            self._worker = Worker(vllm_config, kv_cache_config, self._options)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return Options.read(extra_config).layerwise

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """With whole heads in a page, a portable block needs no conversion. NIXL asks the same."""
        portable = Options.read(vllm_config.kv_transfer_config.kv_connector_extra_config).portable
        return "LBHNC" if portable and not vllm_config.model_config.use_mla else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, int] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any, **named: Any) -> Exporter:
        return Exporter(*arguments, **named)

    def get_kv_connector_stats(self) -> Stats | None:
        if self.role is KVConnectorRole.WORKER:
            return Stats.take(self._worker.meter, Counter())
        return Stats.take(self._scheduler.meter, self._scheduler.counts)

    def shutdown(self) -> None:
        if half := getattr(self, "_worker", None) or getattr(self, "_scheduler", None):
            half.close()

    # In the scheduler

    @property
    def epoch(self) -> Epoch:
        return self._scheduler.epoch

    def take_restored_requests(self) -> set[str]:
        restored, self._scheduler.restored = self._scheduler.restored, set()
        return restored

    @interface_of("vllm")
    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], Handshake]
    ) -> None:
        if not hasattr(self, "_scheduler"):  # vLLM repeats the handshake after sleep mode
            self._scheduler = Scheduler(
                self._vllm_config,
                self._kv_cache_config,
                self._options,
                self._kv_cache_manager,
                list(metadata.values()),
            )

    def on_new_request(self, request: Any) -> None:
        self._scheduler.on_new_request(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens, self.is_handed_over(request))
        return tokens, bool(tokens) and not self._options.layerwise

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.on_alloc(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> Any:
        from vllm.v1.metrics.cache_hit_source import CacheHitSource  # 0.31 lacks it

        if (tokens := self._scheduler.tokens_by_outcome(request, num_external_tokens)) is None:
            return super().get_external_cache_hit_sources(request, num_external_tokens)
        other = CacheHitSource.EXTERNAL_UNSPECIFIED
        return {CacheHitSource(_HIT_SOURCES.get(each, other)): n for each, n in tokens.items()}

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.build_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.on_output(connector_output)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        # Each save holds references to its own pages, so vLLM may free the request's.
        return False, self.stamped(request, self._scheduler.on_finish(request))

    request_finished_all_groups = request_finished

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.saves.hold_free_pages()

    def has_pending_push_work(self) -> bool:
        return bool(self._scheduler.saves or self._scheduler.loading)

    def take_events(self) -> Iterable[Any]:
        return self._scheduler.announcer.take()

    def reset_cache(self) -> bool:
        """Clears nothing, since other engines share the node. vLLM has told routers otherwise."""
        self._scheduler.announcer.lost(None)
        return True

    # In each worker

    @interface_of("vllm")
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker.register(kv_caches)

    def unregister_kv_caches(self) -> None:
        self._worker.sleep()

    def restore_kv_caches(self) -> None:
        self._worker.wake()

    def get_handshake_metadata(self) -> Handshake:
        return self._worker.handshake()

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata().loads)

    def wait_for_layer_load(self, layer_name: str) -> None:
        self._worker.wait_for_layer(layer_name)

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing: a block is saved whole, after the last layer."""

    def wait_for_save(self) -> None:
        self._worker.start_saves()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.finished_loads(finished_req_ids)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_invalid_pages()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.take_report()
