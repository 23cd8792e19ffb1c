"""Empties a node into the others."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ctxmem import _native, audit
from ctxmem._native import MigrationGoal
from ctxmem.errors import UsageError
from ctxmem.types.arguments import Keys
from ctxmem.types.keys import split_keys
from ctxmem.types.status import Status
from ctxmem.v1 import control_pb2 as pb

BATCH_KEYS = 1024
POLL_SECONDS = 0.01
# The copies must be this old before the originals go. A lookup asks the nodes one after another, so
# it would miss a block that moved in between, and a client takes a second to learn of a new node.
OVERLAP_SECONDS = 1.5

State = pb.DrainResponse

log = logging.getLogger(__name__)


class Drain:
    """Thread-safe. The node takes no puts from `start` until `cancel`, or its restart."""

    def __init__(
        self,
        store: _native.Store,
        connect: Callable[[Sequence[str]], _native.Client],
        erase: Callable[[], object],
        persistent: bool,
        moving: threading.Lock,
    ) -> None:
        """`connect` gives a client whose first node is this one. A purge waits for `moving`."""
        self._store, self._connect, self._erase = store, connect, erase
        self._persistent, self._moving = persistent, moving
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._cancelled = threading.Event()
        self._state, self._note = State.SERVING, ""
        self._blocks = self._bytes = self._chains = self._chains_done = 0

    @property
    def closed(self) -> bool:
        """To puts."""
        return self.progress().state != pb.DrainResponse.SERVING

    def progress(self) -> pb.DrainResponse:
        return pb.DrainResponse(
            state=self._state,
            blocks=self._blocks,
            bytes=self._bytes,
            chains=self._chains,
            chains_done=self._chains_done,
            note=self._note,
        )

    def start(self, to: Sequence[str], who: str) -> None:
        with self._lock:
            if self._state == State.DRAINING:
                return
            client = self._connect(to)
            failure = client.first_failure()
            if len(client.nodes()) < 2:
                client.close()
                cause = f" ({failure[0].decode(errors='replace')})" if failure else ""
                raise UsageError(f"no other node answers{cause}; without etcd, name them with --to")
            self._store.set_open(False)
            self._cancelled.clear()
            self._state, self._note, self._chains_done = State.DRAINING, "", 0
            self._thread = threading.Thread(target=self._run, args=[client, who], name="drain")
            self._thread.start()

    def cancel(self) -> None:
        with self._lock:
            self._cancelled.set()
            if self._thread:
                self._thread.join()
            self._store.set_open(True)
            self._state, self._note = State.SERVING, ""

    def _run(self, client: _native.Client, who: str) -> None:
        state, note = State.INCOMPLETE, "it has failed; the node's log says why"
        try:
            with contextlib.closing(client):
                state, note = self._empty_into(client)
        finally:
            outcome = ": ".join(filter(None, (str(State.State.Name(state)).lower(), note)))
            audit.record("drain", who, "this node's blocks", self._blocks, outcome)
            self._note, self._state = note, state
            log.info("the drain has ended: %s", note or "the node is empty")

    def _empty_into(self, client: _native.Client) -> tuple[State.State, str]:
        while self._store.counters()["dram_reserved_bytes"]:  # puts that were under way
            if self._cancelled.wait(POLL_SECONDS):
                break
        counters = self._store.counters()
        self._blocks, self._bytes = counters["blocks"], counters["bytes"]
        self._chains = sum(len(keys) for _, keys in self._batches(MigrationGoal.REPLACE))
        log.info("draining %d blocks", self._blocks)
        self._migrate(client, MigrationGoal.REPLACE)
        # A tail may have expired meanwhile, and a full node may have evicted what it was given.
        self._migrate(client, MigrationGoal.COMPLETE)
        self._cancelled.wait(OVERLAP_SECONDS if self._blocks else 0)
        left = self._migrate(client, MigrationGoal.CHECK)
        if self._cancelled.is_set():
            return State.INCOMPLETE, "it was cancelled"
        if left:
            return State.INCOMPLETE, (
                f"{left:,} blocks are on no other node, for want of room or of an answer; "
                "nothing was erased"
            )
        if not client.flush(None) and self._persistent and self._blocks:
            return State.COPIED, "the copies are not all on flash, so this node keeps its own"
        self._erase()
        return State.EMPTY, ""

    def _migrate(self, client: _native.Client, goal: MigrationGoal) -> int:
        """Returns how many blocks no other node has."""
        left = 0
        for space, keys in self._batches(goal):
            with self._moving:
                statuses = client.migrate(space, keys, goal).statuses()
            if goal == MigrationGoal.REPLACE:
                self._chains_done += len(keys)
            elif statuses.count(Status.OK) < len(keys):
                here = np.frombuffer(self._store.presence(space, keys, _native.Query.PEEK), bool)
                left += int((here & (np.frombuffer(statuses, np.uint8) != Status.OK)).sum())
        return left

    def _batches(self, goal: MigrationGoal) -> Iterator[tuple[bytes, Keys]]:
        """Chains go by their leaves and one at a time, so that each finds a node of its own."""
        by_chain = goal == MigrationGoal.REPLACE
        for space, keys, are_roots in scan(self._store, leaves_only=by_chain):
            step = 1 if by_chain and not are_roots else BATCH_KEYS
            for first in range(0, len(keys), step):
                if self._cancelled.is_set():
                    return
                yield space, keys[first : first + step]


def scan(store: _native.Store, leaves_only: bool) -> Iterator[tuple[bytes, Keys, bool]]:
    """Yields a namespace, some of its stored keys, and whether those have no parent."""
    start = 1
    while start:
        spaces, start = store.scan_page(start, leaves_only)
        for space, roots, others in spaces:
            for joined, are_roots in ((roots, True), (others, False)):
                yield space, split_keys(joined), are_roots
