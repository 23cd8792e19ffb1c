"""Makes a purge durable, and has the managers erase what it hid."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ctxmem.index.selectors import Selector
from ctxmem.tiers.attach import TombstoneFile
from ctxmem.tiers.log import Log
from ctxmem.tiers.segment import UNSETTLED, Segment, State
from ctxmem.tiers.segments import Segments
from ctxmem.tiers.volume import Volume
from ctxmem.tiers.volume_manager import VolumeManager

POLL_SECONDS = 0.01


class Outcome(NamedTuple):
    durable: bool  # a copy of the tombstone is synced, so no restart brings the blocks back
    failures: list[str]  # the tiers that have not erased theirs


class Purger:
    def __init__(
        self,
        segments: Segments,
        managers: list[VolumeManager],
        logs: list[Log],
        own_copy: TombstoneFile,
    ) -> None:
        self._segments, self._managers, self._logs = segments, managers, logs
        self._own_copy = own_copy
        self._one_at_a_time = threading.Lock()
        self._telling = {manager.volume: threading.Lock() for manager in managers}
        self._stopping = threading.Event()

    def purge(self, selector: Selector, hide: Callable[[], None], wait: float) -> Outcome:
        """Waits up to `wait` seconds for the erasure. The managers go on with what is left."""
        give_up, failures = time.monotonic() + wait, {}
        with self._one_at_a_time:
            self._forget_old_tombstones()
            with self._segments.adding_tombstones():
                line = self._segments.next_purge_serial()
                self._segments.tombstones.add(selector, line)
                hide()  # again: blocks may have been put and written since the first time
            # A volume that is starting has yet to list its segments.
            is_listed = not any(volume.starting for volume in self._telling)
            affected = self._mark(selector, line)
            try:
                self._own_copy.update()
            except OSError as error:
                failures["the state directory"] = str(error.strerror or error)
            durable = not failures

        answers: dict[Volume, str | None] = {}
        for manager in self._managers:
            # Each volume is told on a daemon thread of its own, since a tier may hang.
            arguments = manager, answers, give_up
            threading.Thread(target=self._tell, args=arguments, name="purge", daemon=True).start()
        while time.monotonic() < give_up and not self._stopping.wait(POLL_SECONDS):
            if len(answers) < len(self._managers):
                continue
            if not is_listed:
                affected, is_listed = self._mark(selector, line), True
            while affected and affected[0].state not in UNSETTLED:
                affected.popleft()
            if not any(s.state in UNSETTLED and s.volume.writable for s in affected):
                break

        if not is_listed:
            affected = self._mark(selector, line)
        behind = {segment.volume for segment in affected if segment.state in UNSETTLED}
        for volume in self._telling:
            problem = answers.get(volume, "it has not answered")
            if problem is None and volume in behind:
                problem = "still erasing" if volume.writable else volume.problem
            if problem is not None:
                failures.setdefault(volume.name, problem)
        durable = durable or None in answers.values()
        return Outcome(durable, [f"{name}: {problem}" for name, problem in failures.items()])

    def _mark(self, selector: Selector, line: int) -> deque[Segment]:
        """Returns the segments that may hold purged records, and has the sealed ones checked.

        Those that are open or loading are checked when they are sealed.
        """
        affected = deque(s for s in self._segments.holding(selector) if s.serial < line)
        for segment in affected:
            self._segments.change(segment, {State.SEALED: State.UNCHECKED})
        return affected

    def stop_waiting(self) -> None:
        """Keeps purges from delaying the node's stop. The next start goes on erasing."""
        self._stopping.set()

    def _tell(
        self, manager: VolumeManager, answers: dict[Volume, str | None], give_up: float
    ) -> None:
        """Answers with the volume's problem, or None once it has the tombstone."""
        volume = manager.volume
        if not self._telling[volume].acquire(timeout=max(0.0, give_up - time.monotonic())):
            return  # or each purge would leave another thread on a tier that hangs
        try:
            answers[volume] = self._save_on(manager, give_up)
            for log in self._logs:
                if log.volume is volume:
                    with log.lock, contextlib.suppress(OSError):  # the log has reported it
                        log.on_idle()  # ends a segment from before the tombstone
        finally:
            self._telling[volume].release()

    def _save_on(self, manager: VolumeManager, give_up: float) -> str | None:
        volume = manager.volume
        with volume.changed:
            volume.changed.notify_all()
            volume.changed.wait_for(lambda: not volume.starting, give_up - time.monotonic())
        # A tier that the node has not read may be another's, or hold tombstones that we lack.
        if volume.readable:
            with contextlib.suppress(OSError), volume.writing():
                manager.attachment.tombstones.update()
                # After an error that is not yet resolved, the volume may hold an unknown file.
                if volume.writable:
                    return None
        return volume.problem

    def _forget_old_tombstones(self) -> None:
        erased = not (self._segments.unerased() or self._segments.count(State.LOADING))
        if erased and all(manager.volume.writable for manager in self._managers):
            self._segments.tombstones.forget_oldest()
