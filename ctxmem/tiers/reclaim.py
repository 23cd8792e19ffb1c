"""Frees whole segments: rewrites what should stay, and hands down or gives up the rest."""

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

# The last tier evicts chains until a segment is this empty, or the volume is only this full.
NEARLY_DEAD, FULL_ENOUGH = 0.05, 0.8
# At most this much of a segment stays on flash when the rest is handed down.
KEPT_SHARE = 0.5
MAX_REWRITTEN = 32
LEAST_SEGMENT_BYTES = 3 * ALIGNMENT  # a header, an extent and a footer
UPLOAD_CHUNK = 8 << 20
WAIT_FOR_ROOM_SECONDS = 10


class Reclaimer:
    """Used by one volume's manager. Calls may raise OSError, which has been reported."""

    def __init__(self, volume: Volume, segments: Segments, volumes: list[Volume]) -> None:
        self.log = Log(volume, segments, for_reclaim=True)
        self._volume, self._segments, self._port = volume, segments, segments.port
        self._siblings = [v for v in volumes if v.kind == volume.kind]
        self._below = next(
            (v for v in volumes if volume.kind == "flash" and v.kind == "object"), None
        )
        self._stored, self._packed = Scratch(), Scratch()

    def make_room(self, stopping: threading.Event) -> bool:
        """One step. False if there is nothing worth doing now."""
        sealed = self._segments.sealed_on(self._volume)
        if not sealed:
            return False
        # Padding counts as dead, or a tenant that flushes tiny blocks would fill the volume with it
        # at the cost of the others' blocks.
        sizes = np.array([segment.size for segment in sealed])
        packing = [min(s.size, s.packed_bytes) / max(1, s.weight) for s in sealed]
        live = np.array(self._port.live_bytes([segment.id for segment in sealed])) * packing
        if batch := self._worth_rewriting(sealed, live, NEARLY_DEAD):
            self.rewrite(*batch)
        elif self._below is not None:
            # A stale segment cannot go down whole, and so would make no room.
            oldest = min(sealed, key=lambda segment: (segment.stale, segment.serial))
            self._hand_down(oldest, self._below, stopping)
        elif live.sum() <= FULL_ENOUGH * sizes.sum() and (
            batch := self._worth_rewriting(sealed, live, FULL_ENOUGH)
        ):
            self.rewrite(*batch)
        elif all(volume.pressed or not volume.writable for volume in self._siblings):
            # In log order a chain's head would go first, so the store picks what goes.
            return self._port.trim(self._volume.segment_bytes // 4) > 0
        else:
            return False
        return True

    def _worth_rewriting(
        self, sealed: list[Segment], live: NDArray[np.float64], at_most: float
    ) -> list[Segment]:
        """The emptiest segments. Small ones go together, since one alone may shrink no further."""
        sizes = np.array([segment.size for segment in sealed])
        order = (live / sizes).argsort(kind="stable")
        order = order[live[order] <= at_most * sizes[order]]
        # One segment is held back for the copies.
        fitting = live[order].cumsum() <= FULL_ENOUGH * self._volume.segment_bytes
        for batch in (order[fitting][:MAX_REWRITTEN], *order[:, None]):
            kept = live[batch].sum()
            if sizes[batch].sum() > kept + (LEAST_SEGMENT_BYTES if kept else 0):
                return [sealed[i] for i in batch]
        return []

    def rewrite(self, *batch: Segment, may_evict: bool = True) -> bool:
        """Keeps what is live, and deletes the files. False if that would evict, and it may not."""
        manifests = {segment: self.manifest(segment) for segment in batch}
        surviving = self._segments.tombstones.surviving
        kept = self._keep({s: surviving(s.serial, manifest) for s, manifest in manifests.items()})
        for segment in batch if kept or may_evict else ():
            self._delete(segment, manifests[segment])
        return kept or may_evict

    def _hand_down(self, segment: Segment, below: Volume, stopping: threading.Event) -> None:
        manifest = self.manifest(segment)
        surviving = self._segments.tombstones.surviving(segment.serial, manifest)
        whole = surviving is manifest and not segment.stale
        if not whole:
            self._keep({segment: surviving})
        elif self._volume.endurance.admits_from() == Worth.LIVE:
            # Records lie in the order of their puts, so chain heads come first.
            wanted = manifest.select(self._survey(segment, manifest) == Worth.WANTED)
            fitting = wanted.rows["length"].cumsum() <= KEPT_SHARE * segment.size
            self._keep({segment: wanted.select(fitting)})
        if whole and self._port.live_bytes([segment.id])[0]:
            with below.changed:
                below.changed.wait_for(
                    lambda: below.has_room or not below.writable or stopping.is_set(),
                    WAIT_FOR_ROOM_SECONDS,
                )
            if stopping.is_set() or (below.writable and self._upload(segment, below)):
                return
        self._delete(segment, manifest)

    def _upload(self, segment: Segment, below: Volume) -> bool:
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
                if unreadable:  # no fault of the tier below
                    with self._reading(segment):
                        raise unreadable[0] from None
                else:
                    below.report(error, writing=True)  # its check finds a copy that has landed
                return False
            below.count_written(segment.size)
            self._segments.move(segment, below)
            self._segments.counters.add("reclaimed_segments")
            with self._volume.writing():
                self._volume.tier.delete(segment.name)
        finally:
            self._segments.in_transit.discard(segment.serial)
        return True

    def manifest(self, segment: Segment) -> Manifest:
        """Empty if it stays unreadable."""
        with self._reading(segment):
            return self._segments.manifest(segment)
        return Manifest.join([])

    @contextlib.contextmanager
    def _reading(self, segment: Segment) -> Iterator[None]:
        """A part that stays unreadable is given up, or it would hold up reclaim for ever."""
        try:
            yield
        except OSError as error:
            self._volume.report(error, writing=False)
            segment.failed_reclaims += 1
            if segment.failed_reclaims < READ_ATTEMPTS:
                raise

    def _survey(self, segment: Segment, manifest: Manifest) -> Buffer:
        return as_worth(self._port.survey(segment.id, manifest.origins, manifest.row_bytes))

    def _keep(self, manifests: dict[Segment, Manifest]) -> bool:
        """Copies the live records. False if the volume could not take them all.

        They point to their copies only once those are durable.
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
                if target.removed or (target.sealed and target.loose is not None):
                    raise OSError("the copies were lost")  # a purge's seal of the log has failed
                offsets = np.ascontiguousarray(new.rows["offset"])
                self._port.relocate(segment.id, old.origins, old.row_bytes, target.id, offsets)
                self._segments.counters.add("rewritten_blocks", len(old))
        return complete

    def _read(self, segment: Segment, part: Manifest) -> tuple[Manifest, list[tuple[int, Buffer]]]:
        """Those of the records that are live and intact, decrypted but still compressed."""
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
        self._segments.give_up(segment, manifest)
        segment.removed = True  # for readers that are on their way to it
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
