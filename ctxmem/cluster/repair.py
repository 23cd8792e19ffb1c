"""Replaces the replicas that a lost node held."""

import contextlib
import logging
import threading
from collections.abc import Callable, Collection, Iterator

import numpy as np

from ctxmem import _native
from ctxmem._native import MigrationGoal
from ctxmem.cluster.drain import BATCH_KEYS, scan
from ctxmem.errors import Error
from ctxmem.threads import background
from ctxmem.types.arguments import Keys
from ctxmem.types.status import Status

POLL_SECONDS = 0.5

log = logging.getLogger(__name__)


class Repair:
    """Copies to another node each chain of a replicated namespace that only this node has.

    It starts once a member has been gone for `grace` seconds.
    """

    def __init__(
        self,
        store: _native.Store,
        replicated: Callable[[], list[bytes]],
        members: Callable[[], Collection[str]],
        connect: Callable[[], _native.Client],
        moving: threading.Lock,
        bytes_per_s: int,
        grace: float,
    ) -> None:
        """`connect` gives a client whose first node is this one. A purge waits for `moving`."""
        self._store, self._replicated, self._members = store, replicated, members
        self._connect, self._moving = connect, moving
        self._bytes_per_s, self._grace = bytes_per_s, grace
        self._stopping = threading.Event()
        self.copying, self.copied_bytes = False, 0

    def running(self) -> contextlib.AbstractContextManager[threading.Thread]:
        return background("repair", self._watch, self._stopping)

    def _watch(self) -> None:
        known, complete = set(self._members()), True
        while not self._stopping.wait(POLL_SECONDS):
            before, known = known, set(self._members())
            lost = before - known
            if lost and self._stopping.wait(self._grace):
                return
            # A node that joins may be able to take what no other could.
            if lost - set(self._members()) or (known - before and not complete):
                complete = self._repair_all()

    def _repair_all(self) -> bool:
        """Returns whether every chain is on two nodes now."""
        if not (spaces := set(self._replicated())):
            return True
        self.copying, began, left = True, self.copied_bytes, 0
        try:
            with contextlib.closing(self._connect()) as client:
                for space, keys in self._lone_leaves(client, spaces):
                    left += not self._copy(client, space, keys)
        except Error as error:
            log.warning("cannot repair replicas: %s", error)
            return False
        finally:
            self.copying = False
        copied = self.copied_bytes - began
        log.info("repaired replicas with %d bytes; %d chains found no second node", copied, left)
        return not left

    def _lone_leaves(
        self, client: _native.Client, spaces: set[bytes]
    ) -> Iterator[tuple[bytes, Keys]]:
        """Each leaf stands for its chain. Blocks without a parent go in batches."""
        for space, keys, are_roots in scan(self._store, leaves_only=True):
            if space not in spaces:
                continue
            for first in range(0, len(keys), BATCH_KEYS):
                batch = keys[first : first + BATCH_KEYS]
                statuses = client.migrate(space, batch, MigrationGoal.CHECK).statuses()
                lone = batch[np.frombuffer(statuses, np.uint8) != Status.OK]
                step = BATCH_KEYS if are_roots else 1
                for at in range(0, len(lone), step):
                    if self._stopping.is_set():
                        return
                    yield space, lone[at : at + step]

    def _copy(self, client: _native.Client, space: bytes, keys: Keys) -> bool:
        """Copies a few MiB at a time, so that a purge never waits long."""
        # A node that evicts each part to make room for the next would otherwise never be done.
        limit = client.copied_bytes() + self._store.counters()["bytes"]
        while client.copied_bytes() <= limit:
            before = client.copied_bytes()
            with self._moving:
                statuses = client.migrate(space, keys, MigrationGoal.REPAIR).statuses()
            copied = client.copied_bytes() - before
            self.copied_bytes += copied
            stopped = self._stopping.wait(copied / self._bytes_per_s)
            if statuses.count(Status.OK) == len(keys):
                return True
            if stopped or not copied:
                break
        return False
