"""One volume's upkeep: loading, recovery from errors, reclaim, erasure and key rotation."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from ctxmem.errors import Error
from ctxmem.tiers.attach import Attachment
from ctxmem.tiers.base import TierError
from ctxmem.tiers.reclaim import Reclaimer
from ctxmem.tiers.rewrite import Rewriter
from ctxmem.tiers.segment import Segment, State
from ctxmem.tiers.segments import Segments
from ctxmem.tiers.volume import Volume

PAUSE_SECONDS = 1.0
IDLE_FILE_SECONDS = 2.0


class VolumeManager:
    """`open`, `load` and `run` follow each other on one thread."""

    def __init__(
        self,
        volume: Volume,
        segments: Segments,
        volumes: Sequence[Volume],
        health_changed: Callable[[], None],
    ) -> None:
        siblings = [other for other in volumes if other.kind == volume.kind and other is not volume]
        self.volume = volume
        self.attachment = Attachment(volume, segments)
        self.rewriter = Rewriter(volume, segments, siblings)
        self._reclaimer = Reclaimer(volume, segments, volumes, self.rewriter)
        self._segments, self._health_changed = segments, health_changed
        self._next_check = 0.0
        self._online = True  # as the store knows it
        self._is_new_size = True  # until the volume is known to fit its size
        self._outdated: list[Segment] = []  # to be put back into the index, or under the new key
        self._outdated_at = 0  # Database.resets when that list was made
        if state := segments.index.note(f"endurance {volume.name}"):
            volume.endurance.restore(state)
        self._saved_state = volume.endurance.state()

    @property
    def loading(self) -> bool:
        volume = self.volume
        queued = self._segments.first(volume, State.LOADING) is not None
        return volume.awaited or (queued and volume.readable)

    def open(self) -> None:
        """Locks the tier and learns its tombstones. Raises Error if it is not ours to use."""
        try:
            self.attachment.reach()
            self.attachment.check_indexed_keys()
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise TierError(f"cannot use {self.volume.name}: {error.strerror}") from error
        except OSError as error:
            self.refuse(error)

    def refuse(self, error: Exception) -> None:
        """Keeps the volume out of use until a check passes."""
        self.volume.report(error, writing=True)
        self._end_check(readable=False, writable=False)

    def load(self, stop: Callable[[], bool]) -> None:
        """Loads segments until one fails or `stop` says so. It writes no segment."""
        if self.volume.starting and not stop():
            self.check()
        with contextlib.suppress(OSError):  # it has been reported
            while not stop() and self.volume.readable and self._load_one():
                pass

    def run(self, stopping: threading.Event) -> None:
        volume = self.volume
        while not stopping.is_set():
            self._health_changed()
            in_doubt = volume.needs_check or not volume.readable
            if in_doubt and time.monotonic() >= self._next_check:
                try:
                    self.check()
                except Error as error:
                    volume.report(error, writing=True)
            self._segments.files.close_idle(volume.source, IDLE_FILE_SECONDS)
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
        self._segments.files.close_idle(volume.source, 0)  # the drive may have been replaced
        try:
            self.attachment.reconcile()
            readable = True
            self.attachment.tombstones.save()
            writable = True
        except OSError as error:
            volume.report(error, writing=True)
        finally:
            self._end_check(readable, writable)

    def _end_check(self, readable: bool, writable: bool) -> None:
        volume = self.volume
        volume.source.readable = readable
        if readable != self._online:
            self._segments.port.set_online([s.id for s in self._segments.on(volume)], readable)
            self._online = readable
        self._next_check = time.monotonic() + PAUSE_SECONDS
        # Update the volume and the store under one lock: a caller that sees the volume healthy
        # may flush at once, and the store must accept that.
        with volume.changed:
            if writable:
                volume.mark_healthy()
            volume.starting = False
            volume.changed.notify_all()
            self._health_changed()

    def save_endurance(self) -> None:
        state = self.volume.endurance.state()
        if state[2] > self._saved_state[2]:  # something has been written
            self._segments.index.set_note(f"endurance {self.volume.name}", state)
        self._saved_state = state

    def _load_one(self) -> bool:
        if (segment := self._segments.first(self.volume, State.LOADING)) is None:
            return False
        try:
            self.attachment.load(segment)
        except OSError as error:
            self._segments.postpone(segment)
            self.volume.report(error, writing=True)
            raise
        return True

    def _work(self, stopping: threading.Event) -> bool:
        """Takes one step of reclaim and one of other upkeep, so that neither starves the other.

        Both wait for the loading, since until then the store takes unknown blocks for dead ones.
        """
        volume = self.volume
        if self._load_one():
            return True
        if self._is_new_size and volume.writable:
            made_room = self._fit_size()
        else:
            made_room = volume.low_on_space and self._reclaimer.make_room(stopping)
        return (volume.writable and self._maintain(stopping)) or made_room

    def _fit_size(self) -> bool:
        volume, index, note = self.volume, self._segments.index, f"size {self.volume.name}"
        if not volume.shrinking and self._was_larger(index.note(note)):
            self._reclaimer.start_shrinking()
        worked = not volume.shrinking or self._reclaimer.shrink()
        if not volume.shrinking:
            self._is_new_size = False
            index.set_note(note, volume.capacity)
        return worked

    def _was_larger(self, noted_size: int | None) -> bool:
        """Without a note, as after an upgrade or a rebuild, only its segments can show that."""
        volume = self.volume
        if max(volume.used, noted_size or 0) > volume.capacity:
            return True
        sizes = (segment.size for segment in self._segments.on(volume))
        return noted_size is None and max(sizes, default=0) > volume.segment_bytes

    def _rewrite(self, segment: Segment, stopping: threading.Event) -> bool:
        """Rewrites the segment. Its blocks are dropped only if no room can be made for copies."""
        if self.rewriter.rewrite(segment, may_evict=False):
            return True
        if not self.volume.writable:
            return False
        return self._reclaimer.make_room(stopping) or self.rewriter.rewrite(segment)

    def _maintain(self, stopping: threading.Event) -> bool:
        volume, segments = self.volume, self._segments
        # Catch up on tombstones, since a purge writes them to the volumes only until its timeout.
        with volume.writing():
            self.attachment.tombstones.update()
        if unchecked := segments.first(volume, State.UNCHECKED):
            self._check_segment(unchecked)
            return True
        if stale := segments.first(volume, State.STALE):
            return self._rewrite(stale, stopping)
        if self._update_one(stopping):
            return True
        for log in self.rewriter.logs.values():
            with log.lock:
                log.on_idle()
        return False

    def _update_one(self, stopping: threading.Event) -> bool:
        """Restores a segment to the index after a reset, or rewrites one after a key rotation.

        Only those two events, which concern every segment, make it look at them all.
        """
        volume, segments, index = self.volume, self._segments, self._segments.index
        if not self._outdated:
            if segments.is_indexed(volume) and not segments.with_old_key(volume):
                return False
            self._outdated_at = index.resets
            self._outdated = [s for s in segments.on(volume) if self._is_outdated(s)]
            self._outdated.sort(key=lambda segment: -segment.serial)
        while self._outdated and not self._is_outdated(self._outdated[-1]):
            self._outdated.pop()
        if not self._outdated:
            segments.note_indexed(volume, self._outdated_at)
            return False
        segment = self._outdated[-1]
        if segment.header.key_id != segments.keyring.current:
            return self._rewrite(segment, stopping)
        self._check_segment(segment)
        return not self._is_outdated(segment)

    def _is_outdated(self, segment: Segment) -> bool:
        segments = self._segments
        if segment.volume is not self.volume or segment.state not in (
            State.SEALED,
            State.UNCHECKED,
        ):
            return False
        has_old_key = segment.header.key_id != segments.keyring.current
        return has_old_key or segments.index.segment(segment.serial) is None

    def _check_segment(self, segment: Segment) -> None:
        """Makes the segment stale if it has purged records, or no readable ones.

        Reading its manifest also restores it to an index that is being rebuilt.
        """
        segments, manifest = self._segments, self.rewriter.manifest(segment)
        with self.volume.adopting:  # so that no tombstone arrives before the state has changed
            if (
                len(manifest)
                and segments.tombstones.surviving(segment.serial, manifest) is manifest
            ):
                segments.change(segment, {State.UNCHECKED: State.SEALED})
            else:
                segments.condemn(segment)
