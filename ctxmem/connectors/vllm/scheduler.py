"""The scheduler's half of the direct connector: it decides what to load and what to save."""

import dataclasses
import itertools
import math
import time
from collections import Counter
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.request import RequestStatus

import ctxmem
from ctxmem.client import locations
from ctxmem.connectors.engines import log_start
from ctxmem.connectors.meter import Meter
from ctxmem.connectors.vllm.admissions import Admissions
from ctxmem.connectors.vllm.announcer import Announcer
from ctxmem.connectors.vllm.epoch import Epoch
from ctxmem.connectors.vllm.groups import (
    Group,
    Kind,
    kind_of,
    known_prefix,
    longest_hit,
    stored_groups,
)
from ctxmem.connectors.vllm.hints import Hints
from ctxmem.connectors.vllm.identity import Identity
from ctxmem.connectors.vllm.lookups import Lookups
from ctxmem.connectors.vllm.messages import Blocks, Handshake, Load, Step
from ctxmem.connectors.vllm.options import Options
from ctxmem.connectors.vllm.saves import Saves
from ctxmem.connectors.vllm.tracked import Tracked, Tracker

# After a failed load, one retry finds the shorter hit. The limit keeps a block that is listed but
# unreadable from causing a loop.
_MAX_LOADS = 2
# The longest gap between the puts of one prefill that a request waits out.
_PUT_GAP_SECONDS = 0.1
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
        log_start(self._client, [shard for group in self._groups for shard in group.shards])
        self.counts: Counter[str] = Counter()
        self.meter = Meter(self._client)
        self.saves = Saves(config, manager, self._groups, self.counts, self.meter)
        self.announcer = Announcer(config, self._groups, manager.block_pool.hash_block_size)
        self._lookups = Lookups(self._groups)
        self._hints = Hints(self._client, config.model_config)
        self.epoch = Epoch(handshakes, self._forget_everything)
        lookahead = config.num_prefill_lookahead_tokens
        self._tracker = Tracker(config, self._groups, self.epoch, lookahead)
        self._requests: dict[str, Tracked | None] = {}  # None: the request bypasses the cache
        self._loads: list[Load] = []
        self._abandoned: list[str] = []
        self._admissions = Admissions(manager, self._groups[0].block_tokens)
        self._steps = itertools.count()
        self._unsure_steps = 0  # until the outcome of a synchronous load is known
        self.loading: set[str] = set()  # requests whose load the workers have yet to end
        self.restored: set[str] = set()  # requests that we have given pages, and that have not run

    def on_new_request(self, request: Any) -> None:
        tracked = self._track(request)
        if tracked and tracked.adapter_contents is None and self._ready(tracked):
            self._lookups.start(tracked)

    def match(self, request: Any, local_tokens: int, is_handed_over: bool) -> int | None:
        """Returns how many more tokens can be loaded, or None if vLLM should ask again later."""
        if is_handed_over and request.lora_request:  # its files may differ on the prefill engine
            self._requests[request.request_id] = None
        tracked = self._track(request)
        if tracked and tracked.hashing_its_adapter:
            return None
        if not tracked or not self._ready(tracked) or tracked.load_attempts >= _MAX_LOADS:
            return 0
        answered = self._lookups.answered(tracked)
        # A connector such as NIXL delivers the whole prompt, with its last, partial block.
        if is_handed_over:
            return 0
        if not answered:
            return None
        if not self._config.kv_transfer_config.is_kv_consumer:
            return 0
        tracked.local_tokens = local_tokens
        # The last token is always computed, for its logits.
        end = longest_hit(self._groups, tracked.stored, local_tokens, request.num_tokens - 1)
        if self._awaits_puts(tracked, end):
            self._lookups.forget(request.request_id)
            return None
        self._mark_fork(tracked, end)
        return end - local_tokens

    def on_alloc(self, request: Any, blocks: Any, external_tokens: int) -> None:
        self._lookups.forget(request.request_id)
        self.restored.discard(request.request_id)
        self.epoch.pages_are_empty = False
        if self._options.layerwise:
            self._admissions.add(request, blocks)
        elif external_tokens:
            self.loading.add(request.request_id)
            self.restored.add(request.request_id)
        if not (tracked := self._requests.get(request.request_id)):
            if external_tokens:
                # vLLM put off the load that it was promised, and the weights have changed since.
                self._abandoned.append(request.request_id)
            return
        tracked.admitted_tokens, tracked.scheduled_tokens = request.num_tokens, 0
        self.announcer.found(tracked)
        if not external_tokens:
            return
        tracked.load_attempts += 1
        load = Load(request.request_id, tracked.adapter, [])
        for group in self._groups:
            table = blocks.blocks[group.number]
            span = group.needed(tracked.local_tokens, tracked.local_tokens + external_tokens)
            pages = [block.block_id for block in table[span.start : span.stop]]
            keys = tracked.keys(group, span.stop)[span.start :]
            found = locations.for_get(group.shards, keys)
            load.blocks.append(Blocks(group.number, keys, pages, found))
            self.counts["requested_blocks"] += len(pages)
        self._loads.append(load)

    def build_step(self, output: Any) -> Step:
        loads, self._loads = self._loads, []
        # Save nothing that may have been computed from a synchronous load, ours or another
        # connector's, until vLLM knows whether that has failed.
        self._unsure_steps = max(0, self._unsure_steps - 1)
        if output.has_sync_kv_loads:
            self._unsure_steps = self._config.max_concurrent_batches
        saving = self._config.kv_transfer_config.is_kv_producer and not self._unsure_steps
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
        abandoned, self._abandoned = self._abandoned, []
        return Step(next(self._steps), loads, self.saves.take_unsent(), abandoned)

    def on_output(self, output: Any) -> None:
        self._admissions.settle(output.invalid_block_ids)
        self.loading.difference_update(output.finished_recving or ())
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
        self.epoch.note_update(report.updated_after)

    def tokens_by_outcome(self, request: Any, tokens: int) -> Counter[int] | None:
        """Splits a hit by where its blocks lay at the lookup, if it has full-attention blocks."""
        tracked = self._requests.get(request.request_id)
        if not tracked or tracked.outcomes is None:
            return None
        size = next(group.block_tokens for group in self._groups if group.kind is Kind.FULL)
        first = tracked.local_tokens // size
        blocks = Counter(tracked.outcomes[first : first + tokens // size].tolist())
        return Counter({outcome: count * size for outcome, count in blocks.items()})

    def on_finish(self, request: Any) -> dict[str, Any] | None:
        """Returns what a decode engine needs to know, if one is to follow."""
        self._lookups.forget(request.request_id)
        self.restored.discard(request.request_id)
        tracked = self._requests.pop(request.request_id, None)
        # A request that ended normally has completed its step. An aborted one may have KV from a
        # failed layerwise load.
        if not tracked or (self._unsure_steps and request.status is RequestStatus.FINISHED_ABORTED):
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

    def close(self) -> None:
        self.announcer.close()
        self._hints.close()
        self._tracker.close()
        self._client.close()

    def _track(self, request: Any) -> Tracked | None:
        if request.request_id not in self._requests:
            self._requests[request.request_id] = self._tracker.track(request)
        return self._requests[request.request_id]

    def _ready(self, tracked: Tracked) -> bool:
        if tracked.derive_keys():
            return True
        self.counts["uncached_requests"] += 1
        self._requests[tracked.request.request_id] = None
        return False

    def _awaits_puts(self, tracked: Tracked, hit: int) -> bool:
        """Returns whether to wait for blocks that a prefill engine is still saving."""
        request, now, step = tracked.request, time.monotonic(), self._groups[0].hit_tokens
        if request.num_preemptions or tracked.load_attempts:
            return False
        promised = tracked.params.get(_SAVED_TOKENS_PARAM)
        is_promised = isinstance(promised, int)
        tokens = (
            min(promised, request.num_tokens) if isinstance(promised, int) else request.num_tokens
        )
        expected = (tokens - 1) // step * step
        if self._config.num_prefill_lookahead_tokens:
            expected -= step  # with a draft model, the last block may have no key or no state
        if hit >= expected or now - tracked.arrival >= self._options.timeout:
            return False
        if is_promised:
            return True
        # Nobody has said that the blocks will come, so wait only while they are seen to. An engine
        # that only decodes also allows for puts that have not reached the node yet.
        is_waiting = tracked.last_progress is not None
        only_decodes = not self._config.kv_transfer_config.is_kv_producer
        if tracked.is_arriving or (hit > tracked.last_hit if is_waiting else only_decodes):
            tracked.last_hit, tracked.last_progress = hit, now
        return tracked.last_progress is not None and now - tracked.last_progress < _PUT_GAP_SECONDS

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
    stored, groups = stored_groups(kv_cache_config), []
    managers = manager.coordinator.single_type_managers
    sizes = (managers[number].block_size for number in stored)
    hit_tokens = math.lcm(manager.coordinator.scheduler_block_size, *sizes)
    for number, group in stored.items():
        own = managers[number]
        portable = {each for rank in handshakes for each in rank.portable.get(number, ())}
        shards = [client.namespace(**vars(identity)) for identity in portable] or [
            identity.namespace(client) for identity in _identities(config, handshakes, number)
        ]
        if {shard.block_tokens for shard in shards} != {own.block_size}:
            raise ctxmem.UsageError(f"the workers and the scheduler disagree on group {number}")
        skipped = own.get_num_skipped_tokens
        groups.append(
            Group(
                number, kind_of(group), own.block_size, shards, skipped, hit_tokens, bool(portable)
            )
        )
    return groups


def _identities(config: VllmConfig, handshakes: list[Handshake], group: int) -> set[Identity]:
    identities = {each.identities[group] for each in handshakes if group in each.identities}
    size = config.parallel_config.prefill_context_parallel_size
    if size == 1 or config.parallel_config.decode_context_parallel_size > 1:
        return identities
    # vLLM passes on the handshake of only one of these ranks.
    places = [f"{rank}/{size}" for rank in range(size)]
    return {dataclasses.replace(each, pcp=place) for each in identities for place in places}
