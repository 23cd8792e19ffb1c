"""A tier as the node runs it: its segments, its space and its health."""

import errno
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from ctxmem.index.manifest import Manifest
from ctxmem.tiers.base import Tier
from ctxmem.tiers.buffers import Buffer, Scratch
from ctxmem.tiers.counters import Counters
from ctxmem.tiers.endurance import Endurance
from ctxmem.tiers.format import Header, segment_name

Kind = Literal["flash", "object"]
KINDS: tuple[Kind, ...] = ("flash", "object")  # in the order of the native enum

READS_IN_FLIGHT = {"flash": 8, "object": 16}
QUIET_SECONDS = 60
SQUEEZED_SECONDS = 600
READ_ATTEMPTS = 3  # before a part of a volume that otherwise answers is given up

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Segment:
    id: int  # in the native store
    header: Header
    volume: "Volume"
    size: int
    # Of all its records, live or not: as the store weighs them, and as a rewrite would pack them.
    weight: int = 0
    packed_bytes: int = 0
    sealed: bool = False
    stale: bool = False  # to be rewritten and deleted, whatever the space
    doubted: bool = False  # to be checked against the tombstones
    removed: bool = False
    failed_reclaims: int = 0
    # Its manifests, while it has no footer to read them from.
    loose: list[Manifest] | None = field(default_factory=list)

    @property
    def serial(self) -> int:
        return self.header.serial

    @property
    def name(self) -> str:
        return segment_name(self.serial)

    def count(self, records: Manifest) -> None:
        self.weight += records.weight
        self.packed_bytes += int(records.packed_bytes().sum())

    def read(self, scratch: Scratch, offset: int, length: int) -> Buffer:
        volume = self.volume
        try:
            return volume.read(self.name, scratch, offset, length)
        except FileNotFoundError:
            if self.volume is volume:
                raise
        return self.volume.read(self.name, scratch, offset, length)  # it has been handed down


class NoRoomError(Exception):
    """Reclaim has yet to make room."""


class Volume:
    """Thread-safe. Whoever meets an error reports it; the volume's manager then looks into it."""

    def __init__(
        self,
        kind: Kind,
        tier: Tier,
        capacity: int,
        segment_bytes: int,
        dwpd: float | None,
        counters: Counters,
    ) -> None:
        self.kind, self.tier, self.capacity, self.segment_bytes = (
            kind,
            tier,
            capacity,
            segment_bytes,
        )
        self.name = f"{kind} {tier.name}"
        self.largest_block = capacity // 8
        self.endurance = Endurance(capacity, dwpd)
        self.readable = self.writable = False
        self.needs_check = True
        self.problem = "not opened yet"
        self.changed = threading.Condition()
        self._counters = counters
        self._reads = threading.BoundedSemaphore(READS_IN_FLIGHT[kind])
        self._used = 0
        self._unit = segment_bytes  # the largest segment
        self._squeezed_to, self._squeezed_until = capacity, 0.0
        self._warned_at: float | None = None
        self._owes_good_news = False

    def _free(self) -> int:
        squeezed = time.monotonic() < self._squeezed_until
        return (self._squeezed_to if squeezed else self.capacity) - self._used

    @property
    def used(self) -> int:
        return self._used

    @property
    def failing(self) -> bool:
        with self.changed:
            return not self.writable

    @property
    def pressed(self) -> bool:
        """Reclaim starts a little before writers would have to wait."""
        return self._free() < 4 * self._unit

    @property
    def has_room(self) -> bool:
        return self._free() >= 2 * self._unit

    def claim(self, size: int, for_reclaim: bool = False) -> None:
        """One segment's worth is held back, for reclaim to rewrite into."""
        with self.changed:
            self._widen_unit(size)
            if self._free() < size + (0 if for_reclaim else self._unit):
                self.changed.notify_all()
                raise NoRoomError
            self.account(size)

    def account(self, size: int) -> None:
        """A negative size gives space back."""
        with self.changed:
            self._used += size
            self._widen_unit(size)
            self.changed.notify_all()

    def _widen_unit(self, size: int) -> None:
        """Capped, or a segment made for a larger volume would leave this one no room for good."""
        self._unit = max(self._unit, min(size, self.capacity // 7))

    def read(self, name: str, scratch: Scratch, offset: int, length: int) -> Buffer:
        # A hung drive would otherwise take every reader with it.
        if not self._reads.acquire(timeout=5):
            self.readable = False
            self.report(TimeoutError(errno.ETIMEDOUT, "reads hang"), writing=False)
            raise TimeoutError(errno.ETIMEDOUT, "reads hang")
        try:
            data = self.tier.read(name, offset, length, scratch)
        finally:
            self._reads.release()
        self._counters.add(f"{self.kind}_read_bytes", len(data))
        return data

    def count_written(self, size: int) -> None:
        self.endurance.charge(size)
        self._counters.add(f"{self.kind}_written_bytes", size)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.report(error, writing=True)
            raise

    def report(self, error: Exception, writing: bool) -> None:
        self._counters.add(f"{self.kind}_errors")
        now = time.monotonic()
        with self.changed:
            self.problem = getattr(error, "strerror", None) or str(error)
            self.needs_check = True
            self.writable = self.writable and not writing
            # The disk has less room than it was said to have: make do with what we hold.
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            if full and self._used >= 8 * self._unit and not self.pressed:
                self._squeezed_to, self._squeezed_until = self._used, now + SQUEEZED_SECONDS
            if self._warned_at is None or now - self._warned_at > QUIET_SECONDS:
                self._warned_at, self._owes_good_news = now, True
                log.warning("%s: %s", self.name, self.problem)
            self.changed.notify_all()

    def mark_healthy(self) -> None:
        with self.changed:
            self.writable = True
            if self._owes_good_news:
                self._owes_good_news = False
                log.info("%s answers again", self.name)
            self.changed.notify_all()
