"""One volume's upkeep: recovery from errors, reclaim, erasure and key rotation."""

import contextlib
import threading
import time
from collections.abc import Callable

from ctxmem.errors import Error
from ctxmem.tiers.attach import Attachment
from ctxmem.tiers.reclaim import Reclaimer
from ctxmem.tiers.segments import Segments
from ctxmem.tiers.volume import Segment, Volume

PAUSE_SECONDS = 1.0


class VolumeManager:
    def __init__(
        self,
        volume: Volume,
        segments: Segments,
        volumes: list[Volume],
        health_changed: Callable[[], None],
    ) -> None:
        self.volume = volume
        self.attachment = Attachment(volume, segments)
        self.reclaimer = Reclaimer(volume, segments, volumes)
        self._segments, self._health_changed = segments, health_changed
        self._next_check = 0.0
        self._note = f"endurance {volume.name}"
        if state := segments.index.note(self._note):
            volume.endurance.restore(state)
        self._saved_state = volume.endurance.state()

    def run(self, stopping: threading.Event) -> None:
        volume = self.volume
        while not stopping.is_set():
            self._health_changed()
            if volume.needs_check and time.monotonic() >= self._next_check:
                try:
                    self.check()
                except Error as error:
                    volume.report(error, writing=True)
            used = volume.used
            with contextlib.suppress(OSError):  # it has been reported
                if (
                    volume.readable
                    and not (volume.needs_check and volume.writable)
                    and self._work(stopping)
                ):
                    continue
            self.save_endurance()
            with volume.changed:
                if volume.used == used and not stopping.is_set():
                    volume.changed.wait(PAUSE_SECONDS)

    def check(self) -> None:
        """Tests whether the tier can be read and written. Raises Error if it is not ours to use."""
        volume, readable, writable = self.volume, False, False
        volume.needs_check = False
        try:
            self.attachment.reconcile()
            readable = True
            self.attachment.tombstones.save()
            writable = True
        except OSError as error:
            volume.report(error, writing=True)
        finally:
            volume.readable = readable
            own = [segment.id for segment in self._segments.all() if segment.volume is volume]
            self._segments.port.set_online(own, readable)
            self._next_check = time.monotonic() + PAUSE_SECONDS
            # Update the volume and the store under one lock: a caller that sees the volume healthy
            # may flush at once, and the store must accept that.
            with volume.changed:
                if writable:
                    volume.mark_healthy()
                self._health_changed()

    def save_endurance(self) -> None:
        state = self.volume.endurance.state()
        if state[2] > self._saved_state[2]:  # something has been written
            self._segments.index.set_note(self._note, state)
        self._saved_state = state

    def _work(self, stopping: threading.Event) -> bool:
        """Takes one step of reclaim and one of other upkeep, so that neither starves the other."""
        made_room = self.volume.low_on_space and self.reclaimer.make_room(stopping)
        return (self.volume.writable and self._maintain(stopping)) or made_room

    def _rewrite(self, segment: Segment, stopping: threading.Event) -> bool:
        """Rewrites the segment. Its blocks are dropped only if no room can be made for copies."""
        reclaimer = self.reclaimer
        if reclaimer.rewrite(segment, may_evict=False):
            return True
        if not self.volume.writable:
            return False
        return reclaimer.make_room(stopping) or reclaimer.rewrite(segment)

    def _maintain(self, stopping: threading.Event) -> bool:
        segments = self._segments
        # Catch up on tombstones, since a purge writes them to the volumes only until its timeout.
        with self.volume.writing():
            self.attachment.tombstones.update()
        sealed = segments.sealed_on(self.volume)
        if pending := next((s for s in sealed if s.purge_pending), None):
            self._check_segment(pending)
        elif stale := next((s for s in sealed if s.stale), None):
            return self._rewrite(stale, stopping)
        elif unindexed := next((s for s in sealed if not segments.index.segment(s.serial)), None):
            self._check_segment(unindexed)
            return unindexed.stale or segments.index.segment(unindexed.serial) is not None
        elif outdated := next(
            (s for s in sealed if s.header.key_id != segments.keyring.current), None
        ):
            return self._rewrite(outdated, stopping)
        else:
            with self.reclaimer.log.lock:
                self.reclaimer.log.on_idle()
            return False
        return True

    def _check_segment(self, segment: Segment) -> None:
        """Marks the segment stale if it has purged records, or no readable ones.

        Reading its manifest also restores it to an index that is being rebuilt.
        """
        segments, manifest = self._segments, self.reclaimer.manifest(segment)
        with segments.adopting:  # so that no tombstone arrives before the flags are updated
            survives = segments.tombstones.surviving(segment.serial, manifest) is manifest
            segment.stale = segment.stale or not (survives and len(manifest))
            segment.purge_pending = False
