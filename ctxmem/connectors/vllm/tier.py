"""A node as a secondary tier of vLLM's tiered offloading, below its pool in host memory."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadingConnectorStats
from vllm.v1.kv_offload.base import (
    LookupResult,
    Medium,
    OffloadingCounterMetadata,
    OffloadPolicy,
    ReqContext,
    RequestOffloadingContext,
    get_offload_group_idx,
)
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager, TransferJob

import ctxmem
from ctxmem.connectors import meter
from ctxmem.connectors.engines import log_start
from ctxmem.connectors.settings import Settings
from ctxmem.connectors.vllm.announcer import Announcer
from ctxmem.connectors.vllm.epoch import Epoch
from ctxmem.connectors.vllm.groups import Group, Kind
from ctxmem.connectors.vllm.hints import Hints
from ctxmem.connectors.vllm.lookups import Lookups
from ctxmem.connectors.vllm.messages import Blocks, Handshake
from ctxmem.connectors.vllm.pool import pool_groups
from ctxmem.connectors.vllm.tracked import Tracked, Tracker
from ctxmem.connectors.vllm.transfers import Transfer
from ctxmem.connectors.vllm.updates import UpdateWatch

# True while CtxmemOffloadingConnector has vLLM build its tiers.
BUILDING = ContextVar("building", default=False)

# Loads of one chunk for one request. The pool may evict the chunk while the request waits, which
# could otherwise repeat for ever.
_MAX_LOADS = 2
# Together with the lookups, below the number of pending calls at which the client blocks.
_MAX_TRANSFERS = 1024


class _Chunk(NamedTuple):
    group: int
    position: int  # in the request, counted in chunks
    row: int  # of the pool
    name: bytes  # vLLM's key


@dataclass
class _Request:
    tracked: Tracked
    has_keys: bool = False
    loads: Counter[bytes] = field(default_factory=Counter)  # by vLLM's key, since it last ran


@dataclass
class _Job:
    job: TransferJob
    request: _Request | None
    transfers: list[tuple[list[_Chunk], Transfer]] = field(default_factory=list)


class CtxmemTier(SecondaryTierManager):
    """Runs in the scheduler, under CtxmemOffloadingConnector. See docs/vllm.md."""

    medium = Medium.STORAGE

    def __init__(
        self,
        offloading_spec: Any,
        primary_kv_view: memoryview,
        tier_type: str,
        backpressure_detector: Any = None,
        **settings: Any,
    ) -> None:
        if not BUILDING.get():
            raise ctxmem.UsageError(
                "CtxmemTier needs the kv_connector CtxmemOffloadingConnector, which identifies the "
                "weights: `ctxmem connect vllm --tier SIZE` prints the flag"
            )
        super().__init__(offloading_spec, primary_kv_view, tier_type, backpressure_detector)
        self._settings = Settings.read(settings)
        self._client = self._settings.connect()
        self._meter = meter.Meter(self._client)
        self._pool = ctxmem.Pages([self._client.register(np.asarray(primary_kv_view))])
        self.updates = UpdateWatch()
        self._groups: list[Group] = []
        self._requests: dict[str, _Request] = {}  # requests that are not here bypass the node
        self._jobs: list[_Job] = []
        self._transfers = 0

    # For the connector

    def start(
        self,
        config: VllmConfig,
        kv_cache_config: Any,
        manager: Any,
        handshakes: Sequence[Handshake],
    ) -> None:
        if self._groups:  # vLLM repeats the handshake after sleep mode
            return
        spec = self._offloading_spec
        self._groups += pool_groups(self._client, spec, kv_cache_config, manager, handshakes)
        log_start(self._client, [group.shards[0] for group in self._groups])
        self._lookups = Lookups(self._groups)
        self._hints = Hints(self._client, config.model_config)
        self.epoch = Epoch(handshakes, self._forget_everything, caches_meanwhile=True)
        # No lookahead: vLLM itself drops the last chunk of a draft model's hit.
        self._tracker = Tracker(config, self._groups, self.epoch, lookahead=0)
        self.announcer = Announcer(
            config, self._groups, spec.tokens_per_hash, spec.blocks_per_chunk
        )

    def track(self, request: Any) -> None:
        if tracked := self._tracker.track(request):
            self._requests[request.request_id] = _Request(tracked)
            if not request.lora_request and self._derive_keys(request.request_id):
                self._lookups.start(tracked)

    def forget(self, request_id: str) -> None:
        self._requests.pop(request_id, None)
        self._lookups.forget(request_id)

    # For vLLM

    @classmethod
    def build_metric_definitions(cls, extra_config: dict[str, Any]) -> dict[str, Any]:
        return {meter.NAME: OffloadingCounterMetadata(meter.DESCRIPTION, meter.LABELS)}

    def get_stats(self) -> OffloadingConnectorStats | None:
        if not (growth := self._meter.take()):
            return None
        stats = OffloadingConnectorStats()
        for labels, blocks in growth.items():
            stats.increase_counter(meter.NAME, blocks, labels)
        return stats

    def on_new_request(self, req_context: ReqContext) -> RequestOffloadingContext:
        # Have vLLM also offer the chunks that its pool already holds. Otherwise a node that lost
        # the head of a chain would never get it back.
        return RequestOffloadingContext(OffloadPolicy.REQUEST_LEVEL)

    def lookup(self, key: bytes, req_context: ReqContext) -> LookupResult:
        request = self._derive_keys(req_context.req_id)
        if request is None:
            hashing_its_adapter = req_context.req_id in self._requests
            return LookupResult.RETRY if hashing_its_adapter else LookupResult.MISS
        tracked, loads = request.tracked, request.loads
        if not self._lookups.answered(tracked):
            return LookupResult.RETRY
        # Loading more chunks than the pool holds would evict the request's first ones.
        fits = key in loads or len(loads) < self._offloading_spec.num_chunks
        chunk = self._chunk(key, 0, req_context, tracked)
        if chunk and _held(tracked, chunk) and fits and loads[key] < _MAX_LOADS:
            if tracked.adapter and self.updates.awaits(tracked.adapter.request):
                return LookupResult.RETRY
            return LookupResult.HIT if self.updates.allows(tracked.adapter) else LookupResult.MISS
        return LookupResult.MISS

    def submit_load(self, job_metadata: TransferJob) -> None:
        job = self._open(job_metadata)
        if request := job.request:
            request.loads.update(job_metadata.keys)
            chunks = self._chunks(job_metadata, request.tracked)
            for number, run in itertools.groupby(chunks, lambda chunk: chunk.group):
                (cache,) = self._groups[number].shards
                self._move(job, request.tracked, list(run), cache.submit_get)

    def submit_store(self, job_metadata: TransferJob) -> None:
        job = self._open(job_metadata)
        if not job.request:
            return
        tracked = job.request.tracked
        tracked.saves_under_way += 1
        if not self.updates.allows(tracked.adapter):
            return
        wanted = [c for c in self._chunks(job_metadata, tracked) if not _held(tracked, c)]
        for run in self._runs(wanted):
            group, first = self._groups[run[0].group], run[0].position
            chained = group.kind is Kind.FULL  # windows and states need no ancestors
            put = partial(
                group.shards[0].submit_put,
                parent=tracked.keys(group, first)[-1] if chained and first else None,
                chain=chained,
                salt=tracked.request.cache_salt,
                session=tracked.session,
                ttl=self._settings.ttl,
            )
            self._move(job, tracked, run, put)

    def get_finished_jobs(self) -> Iterable[JobResult]:
        jobs, self._jobs, results = self._jobs, [], []
        for job in jobs:
            if all(transfer.done() for _, transfer in job.transfers):
                results.append(self._close(job))
            else:
                self._jobs.append(job)
        return results

    def on_schedule_end(self, context: Any) -> None:
        for request_id in context.new_req_ids:
            if request := self._derive_keys(request_id):
                # A request that hit in vLLM's own caches has not collected its answer.
                self._lookups.answered(request.tracked)
                self._lookups.forget(request_id)
                self.announcer.found(request.tracked)
        for request_id in context.preempted_req_ids:
            if request := self._requests.get(request_id):
                request.loads.clear()
        self._lookups.new_step()

    def on_request_finished(self, req_context: ReqContext) -> None:
        if request := self._requests.get(req_context.req_id):
            self._hints.send_if_due(request.tracked)
        self.forget(req_context.req_id)

    def drain_jobs(self) -> None:
        for job in self._jobs:
            for _, transfer in job.transfers:
                transfer.failures()

    def shutdown(self) -> None:
        self.drain_jobs()
        if self._groups:
            self.announcer.close()
            self._tracker.close()
            self._hints.close()
        self._client.close()
        # vLLM cannot unmap the pool while anything views it.
        self._jobs.clear()
        del self._pool

    def _derive_keys(self, request_id: str) -> _Request | None:
        """Returns the request once it has keys, and None while its adapter is being hashed.

        A request whose keys cannot be derived is forgotten.
        """
        request = self._requests.get(request_id)
        if request is None or request.has_keys:
            return request
        if request.tracked.hashing_its_adapter:
            return None
        if not request.tracked.derive_keys():
            self.forget(request_id)
            return None
        request.has_keys = True
        return request

    def _forget_everything(self) -> None:
        for request_id in list(self._requests):
            self.forget(request_id)
        for job in self._jobs:
            job.request = None
        self.announcer.lost(None)
        self.updates.weights_changed = False

    def _chunk(self, key: bytes, row: int, context: ReqContext, tracked: Tracked) -> _Chunk | None:
        """Returns None for a chunk that has no ctxmem key, such as a prompt's partial last one."""
        number, end = get_offload_group_idx(key), context.get_offload_key_position(key)
        chunks, rest = divmod(end or 0, self._groups[number].block_tokens)
        if not chunks or rest or end > tracked.nameable_tokens:
            return None
        return _Chunk(number, chunks - 1, row, key)

    def _chunks(self, job: TransferJob, tracked: Tracked) -> list[_Chunk]:
        pairs = zip(job.keys, job.chunk_ids.tolist(), strict=True)
        chunks = (self._chunk(key, row, job.req_context, tracked) for key, row in pairs)
        return sorted(filter(None, chunks))

    def _runs(self, chunks: list[_Chunk]) -> Iterator[list[_Chunk]]:
        """Splits the chunks into puts: one group each, and without gaps if the group is chained."""

        def run_of(item: tuple[int, _Chunk]) -> tuple[int, int]:
            count, chunk = item
            chained = self._groups[chunk.group].kind is Kind.FULL
            return chunk.group, chunk.position - count if chained else 0

        for _, run in itertools.groupby(enumerate(chunks), run_of):
            yield [chunk for _, chunk in run]

    def _open(self, job: TransferJob) -> _Job:
        self._jobs.append(_Job(job, self._derive_keys(job.req_context.req_id)))
        return self._jobs[-1]

    def _move(self, job: _Job, tracked: Tracked, chunks: list[_Chunk], submit: Any) -> None:
        group, positions = self._groups[chunks[0].group], [chunk.position for chunk in chunks]
        keys = tracked.keys(group, positions[-1] + 1)[positions]
        blocks = Blocks(group.number, keys, [chunk.row for chunk in chunks])
        call = partial(submit, keys, self._pool.select(blocks.pages))
        room = self._transfers < _MAX_TRANSFERS
        if not room:
            self._meter.drop("load" if job.job.is_promotion else "save", len(chunks))
        job.transfers.append((chunks, Transfer(blocks, call if room else None)))
        self._transfers += 1

    def _close(self, job: _Job) -> JobResult:
        moved: list[_Chunk] = []
        failed: dict[bytes, _Chunk] = {}  # by our key
        for chunks, transfer in job.transfers:
            failures = set(transfer.failures().tolist())
            moved += (chunk for index, chunk in enumerate(chunks) if index not in failures)
            failed |= {bytes(transfer.blocks.keys[index]): chunks[index] for index in failures}
        self._transfers -= len(job.transfers)
        number, size = job.job.job_id, len(moved) * self.block_size_bytes
        if not job.job.is_promotion:
            if job.request:
                self._note_stored(job.request.tracked, moved)
            return JobResult(number, not failed, transfer_bytes=size)
        if job.request and failed:
            self._note_lost(job.request, failed)
        loaded = [chunk.name for chunk in moved]
        return JobResult(number, len(loaded) == len(job.job.keys), loaded, transfer_bytes=size)

    def _note_stored(self, tracked: Tracked, chunks: list[_Chunk]) -> None:
        for number, run in itertools.groupby(chunks, lambda chunk: chunk.group):
            positions, flags = [chunk.position for chunk in run], tracked.stored[number]
            flags = np.pad(flags, (0, max(0, positions[-1] + 1 - len(flags))))
            flags[positions] = True
            tracked.stored[number] = flags
        if chunks:
            self.announcer.found(tracked)
        tracked.saves_under_way -= 1
        if tracked.request.request_id not in self._requests:  # so no more stores will follow
            self._hints.send_if_due(tracked)

    def _note_lost(self, request: _Request, chunks: dict[bytes, _Chunk]) -> None:
        """Marks the chunks as not to be retried: the node may still list a block it cannot read."""
        for chunk in chunks.values():
            request.loads[chunk.name] = _MAX_LOADS
        request.tracked.forget_stored()
        self._lookups.forget(request.tracked.request.request_id)
        self.announcer.lost(chunks)


def _held(tracked: Tracked, chunk: _Chunk) -> bool:
    flags = tracked.stored[chunk.group]
    return chunk.position < len(flags) and bool(flags[chunk.position])
