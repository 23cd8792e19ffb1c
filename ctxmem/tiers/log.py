"""Appends extents to one open segment after another."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from ctxmem import _native
from ctxmem._native import Codec
from ctxmem.index.manifest import Manifest
from ctxmem.index.selectors import identity_of
from ctxmem.tiers import compression
from ctxmem.tiers.base import Appender
from ctxmem.tiers.buffers import ALIGNMENT, Buffer, Scratch
from ctxmem.tiers.segment import Segment, State
from ctxmem.tiers.segments import Segments
from ctxmem.tiers.volume import NoRoomError, Volume

MAX_EXTENT_BYTES = 4 << 20
MAX_UPLOAD_BYTES = 32 << 20
UPLOAD_AFTER_SECONDS = 10


class Purpose(Enum):
    WRITE_BEHIND = auto()
    RECLAIM = auto()  # copies from the same volume, which may take its reserve
    MIGRATION = auto()  # copies from a volume that is shrinking


@dataclass
class _Open:
    segment: Segment
    file: Appender
    opened_at: float
    counted: int = 0  # bytes that the volume has been told of
    synced: int = 0  # records that are durable


class Log:
    """An append-only series of segments on one volume. Callers hold `lock` for every call.

    An OSError abandons the open segment: its synced records stay, and the rest are dropped.
    """

    def __init__(
        self,
        volume: Volume,
        segments: Segments,
        purpose: Purpose,
        setting: compression.Setting = "none",
    ) -> None:
        self.volume, self.lock = volume, threading.Lock()
        self._segments, self._purpose = segments, purpose
        self._segment_bytes = volume.segment_bytes
        if volume.kind == "object":
            self._segment_bytes = min(self._segment_bytes, MAX_UPLOAD_BYTES)
        self.extent_bytes = min(MAX_EXTENT_BYTES, self._segment_bytes // 4)
        self._writer = _native.Writer(functools.partial(_codec_for, setting))
        self._scratch = Scratch()
        self._open: _Open | None = None

    def reserve(self, need: _native.SpaceNeeded) -> int:
        """Makes room for an extent, or raises NoRoomError. Returns the store's count of purges.

        At one moment within this call, the open segment is newer than every tombstone. A live block
        that was put before the next purge began is thus safe to write there: a later purge that
        hides it also covers the segment, however long the write takes.
        """
        while True:
            current = self._open
            if current and (not self._writer.fits(need) or self._outdated(current.segment)):
                self.seal()
            current = self._open or self._begin(max(self._segment_bytes, need.segment_bytes))
            with self.volume.adopting:
                if not self._outdated(current.segment):
                    return self._segments.port.purges()

    def write_behind(self, batch: _native.Batch) -> None:
        """Writes the batch and any more that are due. If it fails, their blocks are put back."""
        volume, port, counters = self.volume, self._segments.port, self._segments.counters
        admission = volume.endurance.admits_from(), volume.largest_block
        if need := self._writer.need_of(port, batch, *admission):
            try:
                purges = self.reserve(need)
            except (NoRoomError, OSError):
                port.put_back(batch)
                raise
            with self._writing():
                self._writer.write_behind(port, batch, *admission, purges, self.extent_bytes)
        oversized, turned_away = self._writer.take_refusals()
        if oversized or turned_away:
            counters.add("oversized_blocks", oversized)
            counters.add("turned_away_blocks", turned_away)

    def append(self, manifest: Manifest, payloads: Buffer, starts: NDArray[np.int64]) -> Segment:
        """Writes records for which room is reserved, and sets their rows' offsets."""
        with self._writing() as current:
            self._writer.append(manifest.origins, manifest.row_bytes, payloads, starts)
        return current.segment

    def sync(self) -> None:
        current = self._open
        if current is None or current.synced == self._writer.records:
            return
        if not current.file.survives_sync:
            return self.seal()
        with self._writing():
            current.file.sync()
        current.synced = self._writer.records

    def on_idle(self) -> None:
        """Seals the open segment if it is outdated, and otherwise syncs it when due."""
        if (current := self._open) is None:
            return
        if self._outdated(current.segment):
            self.seal()
        elif (
            current.file.survives_sync
            or time.monotonic() - current.opened_at > UPLOAD_AFTER_SECONDS
        ):
            self.sync()

    def seal(self) -> None:
        if (current := self._open) is None:
            return
        if current.file.survives_sync:
            self.sync()
        with self._writing():
            self._writer.write_footer()
            current.file.finish(self._writer.length)
        self._end(current)
        manifest, segment = Manifest.of(self._writer), current.segment
        unused, segment.size = segment.size - self._writer.length, self._writer.length
        self._segments.record(segment, manifest)
        self._segments.seal(segment, manifest)
        self.volume.account(-unused)

    def _outdated(self, segment: Segment) -> bool:
        """Returns whether the segment must take no more records.

        That is so if it is damaged, if the key has been rotated, or if a newer tombstone would void
        what is added to it.
        """
        segments = self._segments
        return (
            segment.state is not State.OPEN
            or segment.header.key_id != segments.keyring.current
            or segment.serial < segments.tombstones.latest
        )

    def _begin(self, size: int) -> _Open:
        self.volume.claim(size, self._purpose is Purpose.RECLAIM)
        segment = self._segments.create(self.volume, size)
        try:
            file = self.volume.tier.append_to(segment.name, size)
        except OSError as error:
            # Forget the segment before reporting the error. The manager's check then sees any
            # partial file as unknown, and deletes it.
            self._segments.forget([segment])
            self.volume.report(error, writing=True)
            raise
        current = self._open = _Open(segment, file, time.monotonic())
        sink = file.write if file.descriptor is None else file.descriptor
        self._writer.begin(segment.id, self._segments.key(segment), size, sink)
        header = self._scratch.take(ALIGNMENT)
        header.data[:] = segment.header.encode().ljust(ALIGNMENT, b"\0")
        # This first write also finds out whether the file system takes direct I/O.
        with self._writing():
            file.write(header, 0)
        return current

    @contextlib.contextmanager
    def _writing(self) -> Iterator[_Open]:
        current = self._open
        assert current is not None
        try:
            yield current
        except OSError as error:
            self._abandon(current)
            self.volume.report(error, writing=True)
            raise
        finally:
            written, current.counted = self._writer.length - current.counted, self._writer.length
            self.volume.count_written(written, self._purpose is not Purpose.RECLAIM)

    def _abandon(self, current: _Open) -> None:
        """Closes the segment after an error, and drops its unsynced records.

        Those may not have reached the drive, and writing to the segment again could reuse a nonce.
        """
        segment, written = current.segment, Manifest.of(self._writer)
        unsynced = written.select(slice(current.synced, None))
        if self._purpose is Purpose.WRITE_BEHIND:
            self._segments.port.count_loss(len(unsynced))
        self._segments.drop_copies(segment, unsynced)
        self._end(current)
        if current.synced:
            segment.salvaged = written.select(slice(current.synced))
            self._segments.seal(segment, segment.salvaged)
        else:
            self._segments.forget([segment])

    def _end(self, current: _Open) -> None:
        self._open = None
        with contextlib.suppress(OSError):  # every record is already synced or dropped
            current.file.close()


def _codec_for(setting: compression.Setting, space: bytes) -> Codec:
    return compression.choose(setting, identity_of(space).dtype)
