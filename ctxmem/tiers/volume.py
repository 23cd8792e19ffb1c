"""A tier at run time: its segments, its space and its health."""

import errno
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from ctxmem import _native
from ctxmem.index.manifest import Manifest
from ctxmem.tiers.base import Tier
from ctxmem.tiers.buffers import Buffer, Scratch
from ctxmem.tiers.counters import Counters
from ctxmem.tiers.endurance import Endurance
from ctxmem.tiers.format import Header, segment_name

Kind = Literal["flash", "object"]
KINDS: dict[Kind, _native.Tier] = {"flash": _native.Tier.FLASH, "object": _native.Tier.OBJECT}

READS_IN_FLIGHT = {"flash": 8, "object": 16}
QUIET_SECONDS = 60
REDUCED_CAPACITY_SECONDS = 600
READ_ATTEMPTS = 3  # failed reads of a segment, on a working volume, before it is dropped

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Segment:
    id: int  # in the native store
    header: Header
    volume: "Volume"
    size: int
    # Totals over all its records, live or dead: as TierPort.live_bytes counts them, and as a
    # rewrite would pack them.
    weight: int = 0
    packed_bytes: int = 0
    sealed: bool = False
    # It is damaged or holds purged records, so the manager rewrites and deletes it even if space is
    # plentiful. Never cleared.
    stale: bool = False
    # A tombstone may cover some of its records. The manager checks, sets `stale` if so, and clears
    # this flag, all under Segments.adopting.
    purge_pending: bool = False
    removed: bool = False
    failed_reclaims: int = 0
    # Its manifests, kept in memory while the file has no valid footer. None once they can be read
    # from the index or the footer.
    pending_manifests: list[Manifest] | None = field(default_factory=list)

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
        # It has moved to the object tier.
        return self.volume.read(self.name, scratch, offset, length)


class NoRoomError(Exception):
    """The volume has no free space until reclaim makes some."""


class Volume:
    """Thread-safe. Any thread that meets an error calls `report`; the manager then checks the tier.

    `changed` guards the accounting of space and the health, and is notified when they change.
    Segments states the lock order.
    """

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
        self._reduced_capacity, self._reduced_until = capacity, 0.0
        self._warned_at: float | None = None
        self._log_recovery = False

    def _free(self) -> int:
        reduced = time.monotonic() < self._reduced_until
        return (self._reduced_capacity if reduced else self.capacity) - self._used

    @property
    def used(self) -> int:
        return self._used

    @property
    def failing(self) -> bool:
        with self.changed:
            return not self.writable

    @property
    def low_on_space(self) -> bool:
        """Whether reclaim should run. It starts a little before writers would have to wait."""
        return self._free() < 4 * self._unit

    @property
    def has_room(self) -> bool:
        return self._free() >= 2 * self._unit

    def claim(self, size: int, for_reclaim: bool = False) -> None:
        """Takes space, or raises NoRoomError.

        The last segment's worth is reserved for reclaim, which needs somewhere to copy to.
        """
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
        """Tracks the largest segment, in units of which free space is reserved.

        The cap keeps a segment that was made for a larger volume from reserving all of this one.
        """
        self._unit = max(self._unit, min(size, self.capacity // 7))

    def read(self, name: str, scratch: Scratch, offset: int, length: int) -> Buffer:
        # Limit the reads in flight, or a hung drive would tie up every reader thread.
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
            # The disk is full below its configured capacity, so for a while treat the space in use
            # as the capacity.
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            if full and self._used >= 8 * self._unit and not self.low_on_space:
                self._reduced_capacity, self._reduced_until = (
                    self._used,
                    now + REDUCED_CAPACITY_SECONDS,
                )
            if self._warned_at is None or now - self._warned_at > QUIET_SECONDS:
                self._warned_at, self._log_recovery = now, True
                log.warning("%s: %s", self.name, self.problem)
            self.changed.notify_all()

    def mark_healthy(self) -> None:
        with self.changed:
            self.writable = True
            if self._log_recovery:
                self._log_recovery = False
                log.info("%s answers again", self.name)
            self.changed.notify_all()
