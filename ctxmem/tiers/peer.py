"""Another node as a pool node's cold tier. Blocks stay whole there, so any client can find them."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ctxmem import _native
from ctxmem._native import LoadOutcome
from ctxmem.client.memory import Allocation, Placement
from ctxmem.index.manifest import ROW, Manifest, Origin
from ctxmem.index.selectors import identity_of
from ctxmem.tiers.buffers import Arena, Buffer
from ctxmem.tiers.worth import Worth, as_worth
from ctxmem.types.arguments import KEY_BYTES, Keys
from ctxmem.types.keys import split_keys
from ctxmem.types.status import Status

TIER, SEGMENT = _native.Tier.PEER, 1  # to the store, the peer is one segment
PRESENT = 1  # as a row's length: there is no place in it to record
BATCH_BYTES, BATCH_BLOCKS = 8 << 20, 4096
READERS = 4
PAUSE_SECONDS = 0.25
CHECK_SECONDS = 1
JOIN_SECONDS = 5

log = logging.getLogger(__name__)


class PeerTier:
    """Runs inside a `with` block."""

    def __init__(
        self,
        store: _native.Store,
        port: _native.TierPort,
        connect: Callable[[], _native.Client],
        moving: threading.Lock,
        drain_timeout: float,
    ) -> None:
        """A purge waits for `moving`."""
        self._store, self._port, self._arena = store, port, Arena(store)
        self._connect, self._moving, self._drain_timeout = connect, moving, drain_timeout
        self._stopping = threading.Event()
        self.online = False

    def __enter__(self) -> "PeerTier":
        self._client = self._connect()
        if failure := self._client.first_failure():
            log.warning("cannot demote to %s; retrying", failure[0].decode(errors="replace"))
        self._port.add_segment(SEGMENT, 0, TIER)
        self._port.enable()
        self._set_online(not failure)
        jobs = [self._demote, self._sync, self._watch, *[self._promote] * READERS]
        self.threads = [threading.Thread(target=job, name="peer", daemon=True) for job in jobs]
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._store.flush(self._port.last_ticket(), self._drain_timeout):
            log.warning("stopping with %d bytes not demoted", self._port.counters()["dirty_bytes"])
        self._stopping.set()
        self._port.close()
        give_up = time.monotonic() + JOIN_SECONDS
        for thread in self.threads:
            thread.join(max(0.0, give_up - time.monotonic()))

    def reconnect(self) -> None:
        """With new credentials. Only the old client knows what it has yet to flush."""
        fresh = self._connect()
        fresh.first_failure()
        with self._moving:
            self._flush()
            self._client = fresh

    def _demote(self) -> None:
        staging = _StagingBuffer()
        while not self._stopping.is_set():
            batch = self._port.take_dirty(BATCH_BYTES, BATCH_BLOCKS, 60) if self.online else None
            if batch is None or not self._write(batch, staging):
                self._stopping.wait(PAUSE_SECONDS)

    def _write(self, batch: _native.Batch, staging: "_StagingBuffer") -> bool:
        with self._moving, self._arena.borrow(batch) as (blocks, pieces):
            rows = blocks.rows
            rows["length"] = 0
            live = np.flatnonzero(as_worth(self._port.appraise(batch)) != Worth.DEAD).tolist()
            for run in _block_runs(blocks, live):
                first, origin = rows[run[0]], blocks.origins[rows[run[0]]["origin"]]
                sizes = np.ascontiguousarray(rows["size"][run])
                stride = _block_bytes(blocks, run)
                for slot, i in zip(staging.slots(stride, sizes), run, strict=True):
                    np.concatenate(pieces[i], out=slot)
                chain = bool(rows["has_parent"][run[-1]])
                parent = _keys(rows["parent"][run[:1]]) if first["has_parent"] else None
                call = self._client.put(
                    origin.space,
                    _keys(rows["key"][run]),
                    staging.placement(stride),
                    block_bytes=stride,
                    sizes=sizes,
                    chain=chain,
                    parent=parent,
                    session=origin.session,
                    salt=origin.salt,
                    ttl=origin.ttl_ms / 1000,
                )
                statuses = np.frombuffer(call.statuses(), np.uint8)
                if np.isin(statuses, (Status.UNAVAILABLE, Status.BUSY)).any():
                    self._port.put_back(batch)
                    return False
                rows["length"][run] = PRESENT * (statuses == Status.OK)
            self._port.written(batch, SEGMENT, blocks.row_bytes)
        return True

    def _promote(self) -> None:
        staging = _StagingBuffer()
        while batch := self._port.take_loads(TIER, BATCH_BYTES // 2, BATCH_BLOCKS):
            with self._arena.borrow(batch) as (blocks, pieces):
                rows, outcomes = blocks.rows, np.full(len(blocks), LoadOutcome.FAILED, np.uint8)
                for run in _alike(blocks, range(len(blocks))):
                    space, sizes = blocks.origins[rows[run[0]]["origin"]].space, rows["size"][run]
                    stride = _block_bytes(blocks, run)
                    slots = staging.slots(stride, sizes)
                    call = self._client.get(
                        space, _keys(rows["key"][run]), staging.placement(stride), length=stride
                    )
                    got = zip(call.statuses(), np.frombuffer(call.sizes(), np.uint32), strict=True)
                    for i, slot, (status, size) in zip(run, slots, got, strict=True):
                        outcomes[i] = _fill(pieces[i], slot, status, size)
                self._port.loaded(batch, outcomes)

    def _sync(self) -> None:
        while not self._stopping.is_set():
            if ticket := self._port.take_sync(60):
                self._flush()
                self._port.synced(ticket)

    def _flush(self) -> None:
        if not self._client.flush(None):
            self._port.count_loss(1)

    def _watch(self) -> None:
        start, checked = 1, time.monotonic()
        while not self._stopping.wait(PAUSE_SECONDS):
            for level, text in self._client.take_log():
                log.log(level, "%s", text.decode(errors="replace"))
            self._set_online(bool(self._client.nodes()))
            if self.online and time.monotonic() > checked + CHECK_SECONDS:
                start, checked = self._forget_what_has_gone(start) or 1, time.monotonic()

    def _set_online(self, online: bool) -> None:
        self._port.set_online([SEGMENT], online)
        self._port.set_writable(online)
        self.online = online  # last: whoever sees it may flush at once

    def _forget_what_has_gone(self, start: int) -> int:
        """The peer evicts without a word. Checks one stretch of the index, and returns the next."""
        with self._moving:
            spaces, start = self._store.scan_page(start, False)
            for space, roots, others in spaces:
                keys = split_keys(roots + others)
                call = self._client.lookup(space, keys, _native.LookupKind.PEEK)
                gone = keys[np.frombuffer(call.statuses(), np.uint8) == Status.MISSING]
                rows = np.zeros(len(gone), ROW)
                rows["key"], rows["length"] = gone.view("V16")[:, 0], PRESENT
                origins, nowhere = [Origin(space, b"", b"", 0)], np.empty(0, np.uint32)
                self._port.relocate(SEGMENT, origins, rows.view(np.uint8), 0, nowhere)
        return start


class _StagingBuffer:
    """One thread's memory for the peer to reach. No key to the arena may leave the node."""

    def __init__(self) -> None:
        self._bytes: Buffer = np.empty(0, np.uint8)

    def slots(self, stride: int, sizes: NDArray[np.uint32]) -> list[Buffer]:
        if (needed := stride * len(sizes)) > len(self._bytes):
            self._bytes = np.asarray(Allocation(max(needed, BATCH_BYTES)))
        return [self._bytes[i * stride :][:size] for i, size in enumerate(sizes.tolist())]

    def placement(self, stride: int) -> Placement:
        parts = np.array([(self._bytes.ctypes.data, stride, stride)], np.int64)
        return Placement(self._bytes, parts, None)


def _keys(column: NDArray[np.void]) -> Keys:
    return np.ascontiguousarray(column).view(np.uint8).reshape(-1, KEY_BYTES)


def _block_bytes(blocks: Manifest, run: list[int]) -> int:
    return identity_of(blocks.origins[blocks.rows["origin"][run[0]]].space).block_bytes


def _alike(blocks: Manifest, numbers: Iterable[int]) -> Iterator[list[int]]:
    """Runs of one origin that fit the staging buffer, however short their blocks are."""
    for _, group in itertools.groupby(numbers, blocks.rows["origin"].tolist().__getitem__):
        run = list(group)
        step = max(1, BATCH_BYTES // _block_bytes(blocks, run))
        yield from (run[first : first + step] for first in range(0, len(run), step))


def _block_runs(blocks: Manifest, numbers: list[int]) -> Iterator[list[int]]:
    """Runs that one put can carry: each follows the one before, or none has a parent."""
    rows = blocks.rows[["key", "parent", "has_parent"]].tolist()
    for run in _alike(blocks, numbers):
        linked = run[:1]
        for i in run[1:]:
            last_key, _, last_has_parent = rows[linked[-1]]
            _, parent, has_parent = rows[i]
            is_chain = last_has_parent or len(linked) == 1
            if (is_chain and parent == last_key) if has_parent else not last_has_parent:
                linked.append(i)
            else:
                yield linked
                linked = [i]
        yield linked


def _fill(pieces: list[Buffer], slot: Buffer, status: int, size: int) -> int:
    if status not in (Status.OK, Status.MISSING):
        return LoadOutcome.FAILED
    if size != len(slot):  # it has gone there, or is another put's
        return LoadOutcome.DAMAGED
    for piece in pieces:
        piece[:], slot = slot[: len(piece)], slot[len(piece) :]
    return LoadOutcome.FILLED
