"""One drive's write budget."""

import math
import threading
import time
from collections.abc import Callable

from ctxmem.tiers.worth import ABOVE_ANY_WORTH, Worth

DAY = 86400.0
OVERDRAFT = 0.1  # the share of a day's budget that WANTED blocks may spend beyond it


class Endurance:
    """Thread-safe. The budget refills steadily, and up to one day's worth can be saved."""

    def __init__(
        self, capacity: int, dwpd: float | None, clock: Callable[[], float] = time.time
    ) -> None:
        self._capacity, self._clock = capacity, clock
        self._daily = math.inf if dwpd is None else dwpd * capacity
        self._lock = threading.Lock()
        self._at, self._spent, self._recent = clock(), 0.0, 0.0

    def state(self) -> list[float]:
        """Returns the state as of the last write, so an idle drive has nothing new to save."""
        with self._lock:
            return [self._at, self._spent, self._recent]

    def restore(self, state: list[float]) -> None:
        with self._lock:
            self._at, self._spent, self._recent = state

    def charge(self, written: int) -> None:
        with self._lock:
            now, spent, recent = self._now()
            self._at, self._spent, self._recent = now, spent + written, recent + written

    def admits_from(self) -> int:
        """Returns the lowest Worth that a block needs in order to be written now."""
        with self._lock:
            _, spent, _ = self._now()
        if spent < self._daily:
            return Worth.LIVE
        return Worth.WANTED if spent < self._daily * (1 + OVERDRAFT) else ABOVE_ANY_WORTH

    def dwpd(self) -> float:
        """Drive writes per day, as a moving average over about one day."""
        with self._lock:
            _, _, recent = self._now()
        return recent / self._capacity

    def _now(self) -> tuple[float, float, float]:
        now = self._clock()
        if (days := (now - self._at) / DAY) <= 0:
            # If the clock was set back, refill from now on instead of waiting for it to catch up.
            self._at = now
            return now, self._spent, self._recent
        return now, max(0.0, self._spent - days * self._daily), self._recent * math.exp(-days)
