"""Frees whole segments.

Records that should stay are rewritten, and the rest move to the object tier or are dropped.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ctxmem.index.manifest import Manifest
from ctxmem.tiers.buffers import ALIGNMENT, Buffer, Scratch
from ctxmem.tiers.cipher import DamagedError
from ctxmem.tiers.format import read_records, records_of
from ctxmem.tiers.log import MAX_EXTENT_BLOCKS, Log
from ctxmem.tiers.segments import Segments
from ctxmem.tiers.volume import READ_ATTEMPTS, NoRoomError, Segment, Volume
from ctxmem.tiers.worth import Worth, as_worth

# Shares of live bytes. The last tier evicts chains until some segment is at most NEARLY_DEAD live,
# or the whole volume is at most FULL_ENOUGH live; then it rewrites segments.
NEARLY_DEAD, FULL_ENOUGH = 0.05, 0.8
# At most this share of a segment is kept on flash when the segment moves to the object tier.
KEPT_SHARE = 0.5
MAX_REWRITTEN = 32
LEAST_SEGMENT_BYTES = 3 * ALIGNMENT  # a header, an extent and a footer
UPLOAD_CHUNK = 8 << 20
WAIT_FOR_ROOM_SECONDS = 10


class Reclaimer:
    """Used by one volume's manager. Any OSError that it raises has been reported to the volume."""

    def __init__(self, volume: Volume, segments: Segments, volumes: list[Volume]) -> None:
        self.log = Log(volume, segments, for_reclaim=True)
        self._volume, self._segments, self._port = volume, segments, segments.port
        self._siblings = [v for v in volumes if v.kind == volume.kind]
        self._below = next(
            (v for v in volumes if volume.kind == "flash" and v.kind == "object"), None
        )
        self._stored, self._packed = Scratch(), Scratch()

    def make_room(self, stopping: threading.Event) -> bool:
        """Takes one step towards free space. Returns False if no step is worthwhile now."""
        sealed = self._segments.sealed_on(self._volume)
        if not sealed:
            return False
        # Padding counts as dead space. Otherwise a tenant that flushes tiny blocks could fill the
        # volume with padding and push out other tenants' blocks.
        sizes = np.array([segment.size for segment in sealed])
        packing = [min(s.size, s.packed_bytes) / max(1, s.weight) for s in sealed]
        live = np.array(self._port.live_bytes([segment.id for segment in sealed])) * packing
        if batch := self._worth_rewriting(sealed, live, NEARLY_DEAD):
            self.rewrite(*batch)
        elif self._below is not None:
            # Prefer segments that are not stale: a stale one must be rewritten rather than
            # uploaded, which frees little.
            oldest = min(sealed, key=lambda segment: (segment.stale, segment.serial))
            self._demote(oldest, self._below, stopping)
        elif live.sum() <= FULL_ENOUGH * sizes.sum() and (
            batch := self._worth_rewriting(sealed, live, FULL_ENOUGH)
        ):
            self.rewrite(*batch)
        elif all(volume.low_on_space or not volume.writable for volume in self._siblings):
            # Dropping the oldest segment would lose the heads of chains first, so the store's
            # eviction policy picks the victims.
            return self._port.trim(self._volume.segment_bytes // 4) > 0
        else:
            return False
        return True

    def _worth_rewriting(
        self, sealed: list[Segment], live: NDArray[np.float64], at_most: float
    ) -> list[Segment]:
        """Returns the emptiest segments whose rewrite frees space, each at most `at_most` live.

        Small segments are merged, since rewriting one alone may free nothing.
        """
        sizes = np.array([segment.size for segment in sealed])
        order = (live / sizes).argsort(kind="stable")
        order = order[live[order] <= at_most * sizes[order]]
        # The copies must fit into the one segment that is reserved for reclaim.
        fitting = live[order].cumsum() <= FULL_ENOUGH * self._volume.segment_bytes
        for batch in (order[fitting][:MAX_REWRITTEN], *order[:, None]):
            kept = live[batch].sum()
            if sizes[batch].sum() > kept + (LEAST_SEGMENT_BYTES if kept else 0):
                return [sealed[i] for i in batch]
        return []

    def rewrite(self, *batch: Segment, may_evict: bool = True) -> bool:
        """Copies the segments' live records, and deletes their files.

        If the copies do not fit and `may_evict` is false, it deletes nothing and returns False.
        """
        manifests = {segment: self.manifest(segment) for segment in batch}
        surviving = self._segments.tombstones.surviving
        kept = self._copy_live(
            {s: surviving(s.serial, manifest) for s, manifest in manifests.items()}
        )
        for segment in batch if kept or may_evict else ():
            self._delete(segment, manifests[segment])
        return kept or may_evict

    def _demote(self, segment: Segment, below: Volume, stopping: threading.Event) -> None:
        manifest = self.manifest(segment)
        surviving = self._segments.tombstones.surviving(segment.serial, manifest)
        whole = surviving is manifest and not segment.stale
        if not whole:
            self._copy_live({segment: surviving})
        elif self._volume.endurance.admits_from() == Worth.LIVE:
            # Records lie in the order of their puts, so chain heads come first.
            wanted = manifest.select(self._survey(segment, manifest) == Worth.WANTED)
            fitting = wanted.rows["length"].cumsum() <= KEPT_SHARE * segment.size
            self._copy_live({segment: wanted.select(fitting)})
        if whole and self._port.live_bytes([segment.id])[0]:
            with below.changed:
                below.changed.wait_for(
                    lambda: below.has_room or not below.writable or stopping.is_set(),
                    WAIT_FOR_ROOM_SECONDS,
                )
            if stopping.is_set() or (below.writable and self._upload(segment, manifest, below)):
                return
        self._delete(segment, manifest)

    def _upload(self, segment: Segment, manifest: Manifest, below: Volume) -> bool:
        unreadable: list[OSError] = []

        def chunks() -> Iterator[bytes]:
            try:
                for at in range(0, segment.size, UPLOAD_CHUNK):
                    length = min(UPLOAD_CHUNK, segment.size - at)
                    yield segment.read(self._stored, at, length).tobytes()
            except OSError as error:
                unreadable.append(error)
                raise

        try:
            below.claim(segment.size)
        except NoRoomError:
            return False
        self._segments.in_transit.add(segment.serial)
        try:
            try:
                below.tier.write(segment.name, chunks())
            except OSError as error:
                below.account(-segment.size)
                self._segments.in_transit.discard(segment.serial)
                if unreadable:  # the read from flash failed, so do not blame the object tier
                    with self._reading(segment):
                        raise unreadable[0] from None
                else:
                    # The upload may have succeeded anyway; the manager's check then finds the copy.
                    below.report(error, writing=True)
                return False
            below.count_written(segment.size)
            self._segments.move(segment, below, manifest)
            self._segments.counters.add("reclaimed_segments")
            with self._volume.writing():
                self._volume.tier.delete(segment.name)
        finally:
            self._segments.in_transit.discard(segment.serial)
        return True

    def manifest(self, segment: Segment) -> Manifest:
        """Returns the segment's manifest, or an empty one once reading it has failed too often."""
        with self._reading(segment):
            return self._segments.manifest(segment)
        return Manifest.join([])

    @contextlib.contextmanager
    def _reading(self, segment: Segment) -> Iterator[None]:
        """Reports read errors, and swallows them once the segment has had READ_ATTEMPTS.

        Otherwise one unreadable segment would block reclaim for ever.
        """
        try:
            yield
        except OSError as error:
            self._volume.report(error, writing=False)
            segment.failed_reclaims += 1
            if segment.failed_reclaims < READ_ATTEMPTS:
                raise

    def _survey(self, segment: Segment, manifest: Manifest) -> Buffer:
        return as_worth(self._port.survey(segment.id, manifest.origins, manifest.row_bytes))

    def _copy_live(self, manifests: dict[Segment, Manifest]) -> bool:
        """Copies the live records. Returns False if the volume could not take them all.

        The store is pointed at the copies only once they are durable.
        """
        parts = [
            (segment, part)
            for segment, manifest in manifests.items()
            for part in _split(
                manifest.select(self._survey(segment, manifest) != Worth.DEAD),
                self.log.extent_bytes,
            )
        ]
        if not parts or not self._volume.writable:
            return not parts
        copies, complete = [], False
        with contextlib.suppress(NoRoomError):
            for segment, part in parts:
                old, payloads = self._read(segment, part)
                if not len(old):
                    continue
                with self.log.lock:
                    with self.log.choosing(old, sum(len(payload) for _, payload in payloads)):
                        live = self._survey(segment, old) != Worth.DEAD
                    if live.any():
                        old, new = old.select(live), old.select(live)
                        target = self.log.append(new, itertools.compress(payloads, live))
                        copies.append((segment, old, target, new))
            complete = True
        with self.log.lock:
            self.log.sync()
            for segment, old, target, new in copies:
                if target.removed or (target.sealed and target.pending_manifests is not None):
                    # A purge tried to seal this log in the meantime, and failed.
                    raise OSError("the copies were lost")
                offsets = np.ascontiguousarray(new.rows["offset"])
                self._port.relocate(segment.id, old.origins, old.row_bytes, target.id, offsets)
                self._segments.counters.add("rewritten_blocks", len(old))
        return complete

    def _read(self, segment: Segment, part: Manifest) -> tuple[Manifest, list[tuple[int, Buffer]]]:
        """Returns the records that are live and intact, decrypted but still compressed."""
        part = part.select(self._survey(segment, part) != Worth.DEAD)
        form, space = (
            self._segments.format(segment),
            self._packed.take(int(part.rows["length"].sum())),
        )
        intact, payloads = np.zeros(len(part), bool), []
        with self._reading(segment):
            stored = read_records(functools.partial(segment.read, self._stored), records_of(part))
            for i, (record, sealed) in enumerate(stored):
                payload, space = space[: record.payload_bytes], space[record.payload_bytes :]
                try:
                    form.open_record(record, sealed, payload)
                except DamagedError:
                    self._segments.counters.add("damaged_blocks")
                    continue
                intact[i] = True
                payloads.append((record.codec, payload))
        return part.select(intact), payloads

    def _delete(self, segment: Segment, manifest: Manifest) -> None:
        self._segments.drop_copies(segment, manifest)
        segment.removed = True  # tells reads in flight that the missing file is no error
        with self._volume.writing():
            self._volume.tier.delete(segment.name)
        self._segments.forget([segment])
        self._segments.counters.add("reclaimed_segments")


def _split(manifest: Manifest, extent_bytes: int) -> Iterator[Manifest]:
    ends, first = manifest.packed_bytes().cumsum(), 0
    while first < len(manifest):
        last = int(ends.searchsorted(extent_bytes + (ends[first - 1] if first else 0), "right"))
        last = min(max(last, first + 1), first + MAX_EXTENT_BLOCKS)
        yield manifest.select(slice(first, last))
        first = last
