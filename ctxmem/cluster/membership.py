"""A node's lease in etcd, and its view of the others."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ctxmem.addresses import parse_address
from ctxmem.cluster.etcd import Etcd, EtcdError, Position
from ctxmem.cluster.purge_log import PurgeLog
from ctxmem.errors import UsageError
from ctxmem.types.capacity import MAX_NODES

RENEW_SECONDS = 1.0
# A restored store may have come back to the very revision that a node saw last.
REFRESH_SECONDS = 5.0

log = logging.getLogger(__name__)


class View(NamedTuple):
    members: tuple[str, ...]  # this node among them
    absent: tuple[str, ...] = ()  # without a lease, and may hold blocks


class Membership:
    """While etcd is out of reach, the last view stands.

    Under the cluster's prefix, `members/ADDRESS` lives as long as a node's lease, and
    `roster/ADDRESS` for as long as that node may hold blocks.
    """

    def __init__(
        self,
        etcd: Etcd,
        prefix: str,
        address: str,
        lease_seconds: int,
        purges: PurgeLog,
        changed: Callable[[View], None],
    ) -> None:
        self._etcd, self._prefix, self._address = etcd, prefix, address
        self._lease_seconds, self.purges, self._changed = lease_seconds, purges, changed
        self._lock = threading.Lock()
        self._lease: str | None = None
        self._position: Position | None = None
        self._refreshed_at = 0.0
        self._wake, self._stopping = threading.Event(), threading.Event()
        self.view = View((address,))
        self.problem: str | None = None

    def look(self) -> None:
        """Before the node serves: learns the members, and the purges that it has missed."""
        with self._lock, self._guard():
            self._adopt(*self._read())

    def join(self) -> None:
        if self.problem is None:  # or the start would wait for etcd a second time
            self.step()
        for work in (self._keep, self._watch):
            threading.Thread(target=work, name="membership", daemon=True).start()

    def leave(self, empty: bool) -> None:
        self._stopping.set()
        self._wake.set()
        with self._lock, contextlib.suppress(EtcdError):  # the lease then runs out
            if self._lease and self.problem is None:
                self._etcd.revoke(self._lease)
                if empty:
                    self._etcd.delete(f"{self._prefix}roster/{self._address}")
        self._etcd.close()

    def forget(self, address: str) -> None:
        self.step()
        if self.problem:
            raise UsageError(f"etcd is out of reach: {self.problem}")
        if address not in self.view.absent:
            absent = ", ".join(self.view.absent) or "none"
            raise UsageError(f"{address} is not an absent node; those are: {absent}")
        try:
            self._etcd.delete(f"{self._prefix}roster/{address}")
        except EtcdError as error:
            raise UsageError(f"etcd is out of reach: {error}") from error
        self.step()

    def step(self) -> None:
        """Renews the lease or takes a new one, and reads what has changed."""
        with self._lock:
            if self._stopping.is_set():
                return
            with self._guard():
                alive, now = self._etcd.renew(self._lease) if self._lease else (False, None)
                last, due = self._position, self._refreshed_at + REFRESH_SECONDS
                restored = bool(now and last and (now.cluster != last.cluster or now < last))
                unsure = self.problem or self.purges.behind or time.monotonic() > due
                if not alive or now != last or unsure:
                    self._refresh(lease_alive=alive, restored=restored)
                    self._position, self._refreshed_at = now, time.monotonic()
                self.purges.publish()

    def _register(self, lease_alive: bool, lost_keys: bool) -> None:
        if lost_keys:
            # The others' keys are lost too. If a node that is away dropped off the roster, a purge
            # would neither reach it nor be kept for it.
            log.warning("etcd has lost keys of this cluster; writing them again")
            for address in (*self.view.members, *self.view.absent):
                self._etcd.put(f"{self._prefix}roster/{address}")
        if not (lease_alive and self._lease):
            self._lease = self._etcd.grant(self._lease_seconds)
        self._etcd.put(f"{self._prefix}roster/{self._address}")
        self._etcd.put(f"{self._prefix}members/{self._address}", lease=self._lease)

    def _refresh(self, lease_alive: bool, restored: bool) -> None:
        members, roster = self._read()
        if restored or not lease_alive or self._address not in members & roster:
            self._register(
                lease_alive, restored or bool(self._lease and self._address not in roster)
            )
            members, roster = self._read()
        self._adopt(members, roster)

    def _read(self) -> tuple[set[str], set[str]]:
        return set(self._addresses("members/")), set(self._addresses("roster/"))

    def _adopt(self, members: set[str], roster: set[str]) -> None:
        self.purges.catch_up(all_present=roster <= members)
        others = sorted(members - {self._address})
        if len(others) >= MAX_NODES:
            log.warning("etcd lists more than %d nodes; the rest are left out", MAX_NODES)
        view = View(
            tuple(sorted([self._address, *others[: MAX_NODES - 1]])),
            tuple(sorted(roster - members - {self._address})),
        )
        if view.members != self.view.members:
            log.info("the cluster is %s", ", ".join(view.members))
        self.view = view
        self._changed(view)

    def _addresses(self, folder: str) -> Iterator[str]:
        for entry in self._etcd.list(self._prefix + folder):
            with contextlib.suppress(UsageError):  # not a key of ours
                parse_address(entry.name)
                yield entry.name

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except EtcdError as error:
            if self.problem is None:
                log.warning("etcd is out of reach (%s); going on with the known members", error)
            self.problem = str(error)
        else:
            if self.problem is not None:
                log.info("etcd is back")
            self.problem = None

    def _keep(self) -> None:
        while not self._stopping.is_set():
            self._wake.wait(min(RENEW_SECONDS, self._lease_seconds / 4))
            self._wake.clear()
            self.step()

    def _watch(self) -> None:
        """The watch only makes changes known sooner, since each renewal shows them too."""
        while not self._stopping.is_set():
            for _ in self._etcd.changes(self._prefix):
                if self._stopping.is_set():
                    return
                self._wake.set()
            self._stopping.wait(RENEW_SECONDS)
