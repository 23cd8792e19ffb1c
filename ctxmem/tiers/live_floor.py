"""How far reclaim may empty a volume in order to spare the drive."""

from collections.abc import Callable

LOWEST, HIGHEST = 0.5, 0.65
RISE, FALL = 0.05, 0.005
# The floor is reviewed each time that this share of the volume has been written.
PERIOD = 1 / 32
# It rises if more than this share of the new blocks had been stored before, and evicted.
TOLERATED = 0.01


class LiveFloor:
    """The least live share of a volume. Emptier segments are cheaper to free.

    But a block that is evicted and asked for again costs a recompute as well as a write, which is
    more than a rewrite. So the floor rises quickly when that happens, and falls slowly.
    """

    def __init__(self, capacity: int, evicted_and_stored: Callable[[], tuple[int, int]]) -> None:
        self._period, self._count = PERIOD * capacity, evicted_and_stored
        self._floor, self._reviewed_at, self._counts = LOWEST, 0, evicted_and_stored()

    def at(self, written_bytes: int) -> float:
        if written_bytes - self._reviewed_at >= self._period:
            before, self._counts = self._counts, self._count()
            missed, stored = (now - then for now, then in zip(self._counts, before, strict=True))
            change = RISE if missed > TOLERATED * stored else -FALL
            self._floor = min(HIGHEST, max(LOWEST, self._floor + change))
            self._reviewed_at = written_bytes
        return self._floor
