"""Copies the live records out of segments, and deletes the segments."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ctxmem import _native
from ctxmem.index.manifest import Manifest
from ctxmem.tiers.buffers import Buffer
from ctxmem.tiers.log import Log, Purpose
from ctxmem.tiers.records import Payloads, RecordReader
from ctxmem.tiers.segment import Segment, State
from ctxmem.tiers.segments import Segments
from ctxmem.tiers.volume import READ_ATTEMPTS, NoRoomError, Volume
from ctxmem.tiers.worth import Worth, as_worth


class _Copy(NamedTuple):
    source: Segment
    old_rows: Manifest
    target: Segment
    new_rows: Manifest


class Rewriter:
    """Used by one volume's manager. Any OSError that it raises has been reported to a volume."""

    def __init__(self, volume: Volume, segments: Segments, siblings: Sequence[Volume]) -> None:
        """`siblings` are the other volumes of its kind."""
        self.logs = {volume: Log(volume, segments, Purpose.RECLAIM)}
        self.logs |= {other: Log(other, segments, Purpose.MIGRATION) for other in siblings}
        self.copied_bytes = 0
        self._volume, self._segments, self._port = volume, segments, segments.port
        self._records = RecordReader(segments.files)

    def rewrite(self, *batch: Segment, may_evict: bool = True, to: Volume | None = None) -> bool:
        """Copies the segments' live records, and deletes their files.

        If the copies do not fit and `may_evict` is false, it deletes nothing and returns False.
        """
        live_bytes = self._port.live_bytes([segment.id for segment in batch])
        manifests = {s: self.manifest(s) for s, live in zip(batch, live_bytes, strict=True) if live}
        surviving = self._segments.tombstones.surviving
        kept = self.copy_live({s: surviving(s.serial, m) for s, m in manifests.items()}, to)
        for segment in batch if kept or may_evict else ():
            self.delete(segment, manifests.get(segment))
        return kept or may_evict

    def manifest(self, segment: Segment) -> Manifest:
        """Returns the segment's manifest, or an empty one once reading it has failed too often."""
        try:
            return self._segments.manifest(segment)
        except OSError as error:
            self.read_failed(segment, error)
        return Manifest.join([])

    def read_failed(self, segment: Segment, error: OSError) -> None:
        """Reports the error, and raises it until the segment has had READ_ATTEMPTS.

        Otherwise one unreadable segment would block reclaim for ever.
        """
        self._volume.report(error, writing=False)
        segment.failed_reads += 1
        if segment.failed_reads < READ_ATTEMPTS:
            raise error

    def survey(self, segment: Segment, manifest: Manifest) -> Buffer:
        return as_worth(self._port.survey(segment.id, manifest.origins, manifest.row_bytes))

    def copy_live(self, manifests: dict[Segment, Manifest], to: Volume | None = None) -> bool:
        """Copies the live records. Returns False if the volume could not take them all.

        The store is pointed at the copies only once they are durable.
        """
        log = self.logs[to or self._volume]
        parts = [
            (segment, part)
            for segment, manifest in manifests.items()
            for part in _split(
                manifest.select(self.survey(segment, manifest) != Worth.DEAD), log.extent_bytes
            )
        ]
        if not parts or not log.volume.writable:
            return not parts
        copies: list[_Copy] = []
        complete = False
        with contextlib.suppress(NoRoomError):
            for segment, part in parts:
                payloads = self._read(segment, part)
                with log.lock:
                    copies += self._append(segment, part, payloads, log)
                    # Another volume's manager would delete a sealed segment that seems to be dead.
                    if log.volume is not self._volume:
                        self._commit(copies, log)
            complete = True
        with log.lock:
            self._commit(copies, log)
        return complete

    def _read(self, segment: Segment, part: Manifest) -> Payloads:
        payloads = self._records.read(segment.id, part)
        self._segments.counters.add("damaged_blocks", payloads.damaged)
        if payloads.error:
            self.read_failed(segment, payloads.error)
        return payloads

    def _append(
        self, segment: Segment, part: Manifest, payloads: Payloads, log: Log
    ) -> list[_Copy]:
        if not payloads.intact.any():
            return []
        log.reserve(_native.SpaceNeeded.of_records(part.origins, part.row_bytes))
        live = payloads.intact & (self.survey(segment, part) != Worth.DEAD)
        if not live.any():
            return []
        old = part.select(live)
        new = Manifest(old.origins, old.rows.copy())
        return [_Copy(segment, old, log.append(new, payloads.data, payloads.starts[live]), new)]

    def _commit(self, copies: list[_Copy], log: Log) -> None:
        """Syncs the copies, points the store at them, and empties the list."""
        log.sync()
        for segment, old, target, new in copies:
            if target.state is State.REMOVED or target.salvaged is not None:
                # A purge tried to seal this log in the meantime, and failed.
                raise OSError("the copies were lost")
            offsets = np.ascontiguousarray(new.rows["offset"])
            self._port.relocate(segment.id, old.origins, old.row_bytes, target.id, offsets)
            self._segments.counters.add("rewritten_blocks", len(old))
            self.copied_bytes += int(new.rows["length"].sum())
        copies.clear()

    def delete(self, segment: Segment, manifest: Manifest | None) -> None:
        if manifest is not None and self._port.live_bytes([segment.id])[0]:
            self._segments.drop_copies(segment, manifest)
        # Reads in flight then take the missing file for no error.
        self._segments.condemn(segment)
        with self._volume.writing():
            self._volume.tier.delete(segment.name)
        self._segments.forget([segment])
        self._segments.counters.add("reclaimed_segments")


def _split(manifest: Manifest, extent_bytes: int) -> Iterator[Manifest]:
    ends, first = manifest.packed_bytes().cumsum(), 0
    while first < len(manifest):
        last = int(ends.searchsorted(extent_bytes + (ends[first - 1] if first else 0), "right"))
        last = min(max(last, first + 1), first + _native.MAX_EXTENT_BLOCKS)
        yield manifest.select(slice(first, last))
        first = last
