"""The scheduler's half of the direct connector: it decides what to load and what to save."""

import dataclasses
import itertools
import time
from collections import Counter
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.request import RequestStatus

import ctxmem
from ctxmem.connectors.meter import Meter
from ctxmem.connectors.vllm.admissions import Admissions
from ctxmem.connectors.vllm.announcer import Announcer
from ctxmem.connectors.vllm.groups import Group, Kind, kind_of, known_prefix, longest_hit
from ctxmem.connectors.vllm.hints import Hints
from ctxmem.connectors.vllm.lookups import Lookups
from ctxmem.connectors.vllm.messages import Blocks, Handshake, Load, Step
from ctxmem.connectors.vllm.options import Options
from ctxmem.connectors.vllm.saves import Saves
from ctxmem.connectors.vllm.tracked import Tracked, Tracker
from ctxmem.logs import limited

log = limited("ctxmem.requests")

# After a failed load, one retry finds the shorter hit. The limit keeps a block that is listed but
# unreadable from causing a loop.
_MAX_LOADS = 2
_SAVED_TOKENS_PARAM = "ctxmem_tokens"


class Scheduler:
    def __init__(
        self,
        config: VllmConfig,
        kv_cache_config: Any,
        options: Options,
        manager: Any,
        handshakes: list[Handshake],
    ) -> None:
        self._config, self._options, self._manager = config, options, manager
        self._client = options.connect()
        self._groups = _groups(self._client, config, kv_cache_config, manager, handshakes)
        self.counts: Counter[str] = Counter()
        self.meter = Meter(self._client)
        self.saves = Saves(config, manager, self._groups, self.counts, self.meter)
        self.announcer = Announcer(config, self._groups, manager.block_pool.hash_block_size)
        self._lookups = Lookups(self._groups)
        self._hints = Hints(self._client)
        self._tracker = Tracker(
            config, self._groups, handshakes, config.num_prefill_lookahead_tokens
        )
        self._requests: dict[str, Tracked | None] = {}  # None: the request bypasses the cache
        self._loads: list[Load] = []
        self._admissions = Admissions(manager, self._groups[0].block_tokens)
        self._steps = itertools.count()
        self._layerwise_load_pending = False
        self._outdated = False

    def on_new_request(self, request: Any) -> None:
        tracked = self._track(request)
        if tracked and tracked.adapter_contents is None and self._ready(tracked):
            self._lookups.start(tracked)

    def match(self, request: Any, local_tokens: int) -> int | None:
        """Returns how many more tokens can be loaded, or None if vLLM should ask again later."""
        tracked = self._track(request)
        if tracked and tracked.hashing_its_adapter:
            return None
        if not tracked or not self._ready(tracked) or tracked.load_attempts >= _MAX_LOADS:
            return 0
        if not self._lookups.answered(tracked):
            return None
        if not self._config.kv_transfer_config.is_kv_consumer:
            return 0
        tracked.local_tokens = local_tokens
        # The last token is always computed, for its logits.
        end = longest_hit(self._groups, tracked.stored, local_tokens, request.num_tokens - 1)
        if self._awaits_prefill(tracked, end):
            self._lookups.forget(request.request_id)
            return None
        self._mark_fork(tracked, end)
        return end - local_tokens

    def on_alloc(self, request: Any, blocks: Any, external_tokens: int) -> None:
        self._lookups.forget(request.request_id)
        if self._options.layerwise:
            self._admissions.add(request, blocks)
        if not (tracked := self._requests.get(request.request_id)):
            return
        tracked.admitted_tokens, tracked.scheduled_tokens = request.num_tokens, 0
        self.announcer.found(tracked)
        if not external_tokens:
            return
        tracked.load_attempts += 1
        load = Load(request.request_id, tracked.adapter, [])
        for group, table in zip(self._groups, blocks.blocks, strict=True):
            span = group.needed(tracked.local_tokens, tracked.local_tokens + external_tokens)
            pages = [block.block_id for block in table[span.start : span.stop]]
            keys = tracked.keys(group, span.stop)[span.start :]
            load.blocks.append(Blocks(group.number, keys, pages))
            self.counts["requested_blocks"] += len(pages)
        self._loads.append(load)

    def build_step(self, output: Any) -> Step:
        loads, self._loads = self._loads, []
        # Save nothing during a layerwise load: if it fails, all KV computed from it is wrong.
        self._layerwise_load_pending = self._options.layerwise and bool(loads)
        saving = self._config.kv_transfer_config.is_kv_producer and not self._layerwise_load_pending
        for request_id, tokens in output.num_scheduled_tokens.items():
            if tracked := self._requests.get(request_id):
                tracked.scheduled_tokens = tracked.request.num_computed_tokens + tokens
                tracked.load_attempts = 0
                if saving:
                    self.saves.advance(tracked)
        for request_id, offers in output.kv_connector_block_state.boundary_state_offloads.items():
            if saving and (tracked := self._requests.get(request_id)):
                self.saves.take_states(tracked, offers)
        self._lookups.new_step()
        return Step(next(self._steps), self._tracker.epoch, loads, self.saves.take_unsent())

    def on_output(self, output: Any) -> None:
        self._admissions.settle(output.invalid_block_ids)
        self._layerwise_load_pending = False
        if not (report := output.kv_connector_worker_meta):
            return
        for tracked in self.saves.settle(report):
            self.announcer.saved(tracked)
            self._hints.send_if_due(tracked)
        for request_id, keys in report.failed_loads.items():
            self.counts["failed_blocks"] += len(keys)
            self.announcer.lost(keys)
            if loading := self._requests.get(request_id):
                loading.forget_stored()
        if self._tracker.epoch in report.outdated_epochs and not self._outdated:
            log.warning("the weights have changed: ctxmem is off until the connector is reset")
            self._forget_everything()
            self._outdated = True

    def on_finish(self, request: Any) -> dict[str, Any] | None:
        """Returns what a decode engine needs to know, if one is to follow."""
        self._lookups.forget(request.request_id)
        tracked = self._requests.pop(request.request_id, None)
        # A request that ended normally has completed its step. An aborted one may have KV from a
        # failed layerwise load.
        if not tracked or (
            self._layerwise_load_pending and request.status is RequestStatus.FINISHED_ABORTED
        ):
            return None
        producing = self._config.kv_transfer_config.is_kv_producer
        if producing:
            tracked.scheduled_tokens = min(tracked.scheduled_tokens, request.num_computed_tokens)
            self.saves.advance(tracked)
            self.announcer.saved(tracked)
        self._hints.send_if_due(tracked)
        if not producing or not tracked.params.get("do_remote_decode"):
            return None
        storing = tracked.all_saved and not self.saves.last_one_failed
        tokens = min(tracked.scheduled_tokens, request.num_prompt_tokens) if storing else 0
        return {
            _SAVED_TOKENS_PARAM: tokens,
            "ctxmem_session": tracked.session,
            "ctxmem_hint": tracked.hint,
        }

    def reset(self) -> None:
        """Stops sharing blocks: a reset often comes with new weights that we cannot identify."""
        self._tracker.stop_sharing("the connector was reset")
        self._forget_everything()
        self._outdated = False

    def close(self) -> None:
        self.announcer.close()
        self._hints.close()
        self._tracker.close()
        self._client.close()

    def _track(self, request: Any) -> Tracked | None:
        if request.request_id not in self._requests:
            tracked = None if self._outdated else self._tracker.track(request)
            self._requests[request.request_id] = tracked
        return self._requests[request.request_id]

    def _ready(self, tracked: Tracked) -> bool:
        if tracked.derive_keys():
            return True
        self.counts["uncached_requests"] += 1
        self._requests[tracked.request.request_id] = None
        return False

    def _awaits_prefill(self, tracked: Tracked, hit: int) -> bool:
        """Returns whether to wait for blocks that a prefill engine is still saving."""
        promised, request = tracked.params.get(_SAVED_TOKENS_PARAM), tracked.request
        if not isinstance(promised, int) or request.num_preemptions or tracked.load_attempts:
            return False
        step = self._manager.coordinator.scheduler_block_size
        expected = (min(promised, request.num_tokens) - 1) // step * step
        if self._config.num_prefill_lookahead_tokens:
            expected -= step  # with a draft model, the last block may have no key or no state
        return hit < expected and time.monotonic() - tracked.arrival < self._options.timeout

    def _mark_fork(self, tracked: Tracked, hit: int) -> None:
        """Has vLLM keep the recurrent state at the point where this prompt leaves a stored prefix.

        Later prompts with the same system prompt can then hit there. vLLM marks such points by
        itself only for its own cache.
        """
        if {Kind.FULL, Kind.STATE} <= {group.kind for group in self._groups}:
            request, step = tracked.request, self._manager.coordinator.scheduler_block_size
            fork = known_prefix(self._groups, tracked.stored, hit, request.num_tokens - 1)
            fork -= fork % step
            if fork > max(hit, request.shared_prefix_boundary):
                request.shared_prefix_boundary = fork

    def _forget_everything(self) -> None:
        for request_id in self._requests:
            self._lookups.forget(request_id)
        self._requests.clear()
        self.saves.withdraw_unsent()
        self.announcer.lost(None)


def _groups(
    client: ctxmem.Client,
    config: VllmConfig,
    kv_cache_config: Any,
    manager: Any,
    handshakes: list[Handshake],
) -> list[Group]:
    parallel, groups = config.parallel_config, []
    for number, own in enumerate(manager.coordinator.single_type_managers):
        identities = {each.identities[number] for each in handshakes if number in each.identities}
        size = parallel.prefill_context_parallel_size
        if size > 1 and parallel.decode_context_parallel_size == 1:
            # vLLM passes on the handshake of only one of these ranks.
            places = [f"{rank}/{size}" for rank in range(size)]
            identities = {dataclasses.replace(i, pcp=place) for i in identities for place in places}
        if {identity.block_tokens for identity in identities} != {own.block_size}:
            raise ctxmem.UsageError(f"the workers and the scheduler disagree on group {number}")
        kind = kind_of(kv_cache_config.kv_cache_groups[number])
        shards = [identity.namespace(client) for identity in identities]
        groups.append(Group(number, kind, own.block_size, shards, own.get_num_skipped_tokens))
    return groups
