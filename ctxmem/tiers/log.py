"""Appends extents to one open segment after another."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from ctxmem.index.manifest import Manifest
from ctxmem.tiers.base import Appender
from ctxmem.tiers.buffers import Buffer, Scratch
from ctxmem.tiers.format import HEADER_BYTES, extent_bytes
from ctxmem.tiers.segments import Segments
from ctxmem.tiers.volume import Segment, Volume

MAX_EXTENT_BYTES = 4 << 20
MAX_EXTENT_BLOCKS = 4096
MAX_FOOTER_BYTES = 4 << 20  # bounds a manifest, and with it one write to the index
MAX_UPLOAD_BYTES = 32 << 20
UPLOAD_AFTER_SECONDS = 10


@dataclass
class _Open:
    segment: Segment
    file: Appender
    manifests: list[Manifest]
    length: int = 0
    manifest_bytes: int = 0
    synced: int = 0  # how many of `manifests` are durable
    opened_at: float = 0.0


class Log:
    """An append-only series of segments on one volume. Callers hold `lock` for every call.

    An OSError abandons the open segment: its synced records stay, and the rest are dropped.
    """

    def __init__(self, volume: Volume, segments: Segments, for_reclaim: bool = False) -> None:
        self.volume, self.lock = volume, threading.Lock()
        self._segments, self._for_reclaim = segments, for_reclaim
        self._segment_bytes = volume.segment_bytes
        if volume.kind == "object":
            self._segment_bytes = min(self._segment_bytes, MAX_UPLOAD_BYTES)
        self.extent_bytes = min(MAX_EXTENT_BYTES, self._segment_bytes // 4)
        self._scratch = Scratch()
        self._open: _Open | None = None
        self._most = 0  # the space that `choosing` has reserved for the next extent, in bytes

    @contextlib.contextmanager
    def choosing(self, candidates: Manifest, payload_bytes: int) -> Iterator[None]:
        """Reserves room for an extent. Pick the live candidates inside the `with` block.

        Inside the block, the open segment is newer than every tombstone, and no purge can add one.
        So a block that was purged earlier is not picked, and one that is purged later lands in a
        segment that its tombstone covers, however long the write takes. May raise NoRoomError.
        """
        manifest_bytes = len(candidates.encode())
        most = extent_bytes(payload_bytes, len(candidates), manifest_bytes)
        while True:
            if self._open and not self._fits(self._open, most, manifest_bytes):
                self.seal()
            needed = HEADER_BYTES + most + extent_bytes(0, 0, manifest_bytes)
            current = self._open or self._begin(max(self._segment_bytes, needed))
            with self._segments.adopting:
                if not self._outdated(current.segment):
                    self._most = most
                    yield
                    return

    def append(self, manifest: Manifest, payloads: Iterator[tuple[int, Buffer]]) -> Segment:
        """Writes the blocks picked under `choosing`, and sets their rows' offsets and lengths."""
        current, most, manifest_bytes = self._open, self._most, len(manifest.encode())
        assert current is not None
        with self._guard(current):
            self._write_extent(current, manifest, payloads, most)
        current.manifests.append(manifest)
        current.manifest_bytes += manifest_bytes
        current.segment.count(manifest)
        return current.segment

    def sync(self) -> None:
        current = self._open
        if current is None or current.synced == len(current.manifests):
            return
        if not current.file.survives_sync:
            return self.seal()
        with self._guard(current):
            current.file.sync()
        current.synced = len(current.manifests)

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
        manifest, segment = Manifest.join(current.manifests), current.segment
        with self._guard(current):
            self._write_extent(
                current, manifest, iter(()), extent_bytes(0, 0, current.manifest_bytes)
            )
            current.file.finish()
        self._end(current)
        unused, segment.size = segment.size - current.length, current.length
        self._segments.record(segment, manifest)
        segment.sealed = True
        self.volume.account(-unused)

    def _fits(self, current: _Open, extent: int, manifest_bytes: int) -> bool:
        footer = extent_bytes(0, 0, current.manifest_bytes + manifest_bytes)
        return (
            current.length + extent + footer <= current.segment.size
            and footer <= MAX_FOOTER_BYTES
            and not self._outdated(current.segment)
        )

    def _outdated(self, segment: Segment) -> bool:
        """Returns whether the segment must take no more records.

        That is so if it is stale, if the key has been rotated, or if a newer tombstone would void
        what is added to it.
        """
        segments = self._segments
        return (
            segment.stale
            or segment.header.key_id != segments.keyring.current
            or segment.serial < segments.tombstones.latest
        )

    def _begin(self, size: int) -> _Open:
        self.volume.claim(size, self._for_reclaim)
        segment = self._segments.create(self.volume, size)
        try:
            file = self.volume.tier.append_to(segment.name, size)
        except OSError as error:
            # Forget the segment before reporting the error. The manager's check then sees any
            # partial file as unknown, and deletes it.
            self._segments.forget([segment])
            self.volume.report(error, writing=True)
            raise
        current = self._open = _Open(segment, file, [], opened_at=time.monotonic())
        segment.pending_manifests = current.manifests
        header = self._scratch.take(HEADER_BYTES)
        header.data[:] = segment.header.encode().ljust(HEADER_BYTES, b"\0")
        with self._guard(current):
            self._write(current, header)
        return current

    def _write_extent(
        self, current: _Open, manifest: Manifest, payloads: Iterator[tuple[int, Buffer]], most: int
    ) -> None:
        form, out = self._segments.format(current.segment), self._scratch.take(most)
        self._write(current, form.build_extent(current.length, manifest, payloads, out))

    def _write(self, current: _Open, data: Buffer) -> None:
        current.file.append(data)
        current.length += len(data)
        self.volume.count_written(len(data))

    @contextlib.contextmanager
    def _guard(self, current: _Open) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._abandon(current)
            self.volume.report(error, writing=True)
            raise

    def _abandon(self, current: _Open) -> None:
        """Closes the segment after an error, and drops its unsynced records.

        Those may not have reached the drive, and writing to the segment again could reuse a nonce.
        """
        segment, unsynced = current.segment, Manifest.join(current.manifests[current.synced :])
        if not self._for_reclaim:
            self._segments.port.count_loss(len(unsynced))
        self._segments.drop_copies(segment, unsynced)
        del current.manifests[current.synced :]
        self._end(current)
        if current.manifests:
            segment.stale = segment.sealed = True
        else:
            self._segments.forget([segment])

    def _end(self, current: _Open) -> None:
        self._open = None
        with contextlib.suppress(OSError):  # every record is already synced or dropped
            current.file.close()
