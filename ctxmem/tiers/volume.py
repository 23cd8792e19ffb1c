"""A tier at run time: its space and its health."""

import errno
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from ctxmem import _native
from ctxmem.tiers.base import Tier
from ctxmem.tiers.buffers import Buffer, Scratch
from ctxmem.tiers.counters import Counters
from ctxmem.tiers.endurance import Endurance

Kind = Literal["flash", "object"]
KINDS: dict[Kind, _native.Tier] = {"flash": _native.Tier.FLASH, "object": _native.Tier.OBJECT}

READERS = {"flash": 8, "object": 16}  # the threads that may read from one volume at once
QUIET_SECONDS = 60
REDUCED_CAPACITY_SECONDS = 600
READ_ATTEMPTS = 3  # failed reads of a segment, on a working volume, before it is dropped

log = logging.getLogger(__name__)


class NoRoomError(Exception):
    """The volume has no free space until reclaim makes some."""


class Volume:
    """Thread-safe. Any thread that meets an error calls `report`; the manager then checks the tier.

    `changed` guards the accounting of space and the health, and is notified when they change.
    Segments states the lock order.
    """

    def __init__(
        self,
        number: int,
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
        self.number = number
        self.name = f"{kind} {tier.name}"
        self.largest_block = capacity // 8
        self.endurance = Endurance(capacity, dwpd)
        self.source = _source(tier, READERS[kind])
        self.writable = False
        self.starting = True  # until its first check has ended
        self.overdue = False  # the node has started without an answer from it
        self.shrinking = False  # it holds more than a size that has been lowered allows
        self.needs_check = True
        self.problem = "not opened yet"
        self.changed = threading.Condition()
        # Held while its records are checked against the tombstones and the result is acted on.
        self.adopting = threading.Lock()
        self.new_bytes = 0  # that write-behind has written since the start
        self._counters = counters
        self._used = 0
        self._unit = segment_bytes  # the largest segment
        self._reduced_capacity, self._reduced_until = capacity, 0.0
        self._warned_at: float | None = None
        self._log_recovery = False

    def _free(self) -> int:
        reduced = time.monotonic() < self._reduced_until
        return (self._reduced_capacity if reduced else self.capacity) - self._used

    @property
    def readable(self) -> bool:
        return self.source.readable

    @property
    def awaited(self) -> bool:
        """Whether it is starting, and is not taken to hang."""
        return self.starting and not self.overdue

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

        The last segment's worth is reserved for reclaim, which needs somewhere to copy to. While
        the volume shrinks, reclaim may exceed the size, since it then frees more than it takes.
        """
        with self.changed:
            self._widen_unit(size)
            reserve = 0 if for_reclaim else self._unit
            if self._free() < size + reserve and not (for_reclaim and self.shrinking):
                self.changed.notify_all()
                raise NoRoomError
            self.account(size)

    def account(self, size: int) -> None:
        """A negative size gives space back."""
        with self.changed:
            self._used += size
            self._widen_unit(size)
            self.changed.notify_all()

    def start_shrinking(self) -> None:
        """Its large segments will be rewritten, so they need no reserve of their size."""
        with self.changed:
            self.shrinking, self._unit = True, self.segment_bytes

    def _widen_unit(self, size: int) -> None:
        """Tracks the largest segment, in units of which free space is reserved.

        The cap keeps a segment that was made for a larger volume from reserving all of this one.
        """
        self._unit = max(self._unit, min(size, self.capacity // 7))

    def read(self, name: str, scratch: Scratch, offset: int, length: int) -> Buffer:
        data = self.tier.read(name, offset, length, scratch)
        self._counters.add(f"{self.kind}_read_bytes", len(data))
        return data

    def count_written(self, size: int, is_new: bool = True) -> None:
        with self.changed:
            self.new_bytes += size if is_new else 0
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


def _source(tier: Tier, readers: int) -> _native.Source:
    if tier.path:
        return _native.Source.directory(os.fsencode(tier.path), readers)
    return _native.Source.calling(
        lambda name, offset, length: tier.read(name, offset, length, Scratch()), readers
    )
