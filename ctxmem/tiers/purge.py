"""Makes a purge durable, and has the keepers erase what it hid."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ctxmem.index.selectors import Selector
from ctxmem.tiers.attach import TombstoneFile
from ctxmem.tiers.keeper import Keeper
from ctxmem.tiers.log import Log
from ctxmem.tiers.segments import Segments

LOG_WAIT_SECONDS = 20


class Purger:
    def __init__(
        self, segments: Segments, keepers: list[Keeper], logs: list[Log], own_copy: TombstoneFile
    ) -> None:
        self._segments, self._keepers, self._logs, self._own_copy = (
            segments,
            keepers,
            logs,
            own_copy,
        )
        self._one_at_a_time = threading.Lock()

    def purge(self, selector: Selector, hide: Callable[[], None], wait: float) -> list[str]:
        """Returns what is not done after `wait` seconds, by tier. The keepers go on with that."""
        give_up = time.monotonic() + wait
        with self._one_at_a_time:
            self._forget_old_tombstones()
            failures = self._draw_line(selector, hide)
            line = self._segments.tombstones.latest
            doubted = [
                segment for segment in self._segments.holding(selector) if segment.serial < line
            ]
            for segment in doubted:
                segment.doubted = True
            with ThreadPoolExecutor(len(self._keepers)) as pool:
                failures += filter(None, pool.map(self._save_on, self._keepers))
            try:
                self._own_copy.save()
            except OSError as error:
                failures.append(f"the state directory: {error.strerror or error}")

        while True:
            left = [s for s in doubted if (s.doubted or s.stale) and self._segments.by_id(s.id)]
            volume = next((s.volume for s in left if s.volume.writable), None)
            if volume is None or time.monotonic() >= give_up:
                break
            with volume.changed:
                volume.changed.wait(0.05)
        for volume in {segment.volume for segment in left}:
            if not any(failure.startswith(f"{volume.name}: ") for failure in failures):
                failures.append(
                    f"{volume.name}: {'still erasing' if volume.writable else volume.problem}"
                )
        return failures

    def _draw_line(self, selector: Selector, hide: Callable[[], None]) -> list[str]:
        """Ends every open segment, so that one serial divides the purged from what comes later."""
        failures = []
        with contextlib.ExitStack() as held:
            for log in self._logs:
                if not log.lock.acquire(timeout=LOG_WAIT_SECONDS):
                    # It ends its segment itself when it sees the tombstone.
                    failures.append(f"{log.volume.name}: a write hangs")
                    continue
                held.callback(log.lock.release)
                with contextlib.suppress(OSError):  # reported, and the segment has ended anyway
                    log.seal()
            with self._segments.adopting:
                self._segments.tombstones.add(selector, self._segments.next_serial())
                hide()  # again: blocks may have been put and written since the first time
        return failures

    def _save_on(self, keeper: Keeper) -> str | None:
        volume = keeper.volume
        with volume.changed:
            volume.changed.notify_all()
        # A tier that the node has not read may be another's, or hold tombstones that we lack.
        if volume.readable:
            with contextlib.suppress(OSError), volume.writing():
                keeper.attachment.tombstones.save()
                # An error that has not been looked into may have left a file that we do not know.
                if volume.writable:
                    return None
        return f"{volume.name}: {volume.problem}"

    def _forget_old_tombstones(self) -> None:
        erased = not any(segment.doubted or segment.stale for segment in self._segments.all())
        if erased and all(keeper.volume.writable for keeper in self._keepers):
            self._segments.tombstones.forget_oldest()
