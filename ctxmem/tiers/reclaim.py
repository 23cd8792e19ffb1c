"""Decides which segments to free, and whether their records are rewritten, handed down or dropped.

Each step costs what it touches. The store keeps the segments in order of age and of live share.
"""

import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ctxmem import _native
from ctxmem.index.manifest import Manifest
from ctxmem.tiers.buffers import ALIGNMENT, Scratch
from ctxmem.tiers.live_floor import LiveFloor
from ctxmem.tiers.rewrite import Rewriter
from ctxmem.tiers.segment import Segment, State
from ctxmem.tiers.segments import Segments
from ctxmem.tiers.volume import NoRoomError, Volume
from ctxmem.tiers.worth import Worth
from ctxmem.types.capacity import LIVE_SHARE

# Shares of live bytes. The last tier evicts chains until some segment is at most NEARLY_DEAD live,
# or the whole volume is at most LIVE_SHARE live; then it rewrites segments.
NEARLY_DEAD = 0.05
# Rewrites may add this share to the bytes that write-behind has written. Beyond that, eviction goes
# on down to the volume's LiveFloor.
REWRITE_BUDGET = 0.15
# At most this share of a segment is kept on flash when the segment moves to the object tier.
KEPT_SHARE = 0.5
# A volume whose size has been lowered keeps this share of it live.
LIVE_AFTER_SHRINKING = 0.88
MAX_REWRITTEN = 32
LEAST_SEGMENT_BYTES = 3 * ALIGNMENT  # a header, an extent and a footer
UPLOAD_CHUNK = 8 << 20
WAIT_FOR_ROOM_SECONDS = 10


class Candidate(NamedTuple):
    segment: Segment
    live_bytes: int

    @property
    def live_share(self) -> float:
        return self.live_bytes / self.segment.size


class Reclaimer:
    """Used by one volume's manager. Any OSError that it raises has been reported to a volume."""

    def __init__(
        self, volume: Volume, segments: Segments, volumes: Sequence[Volume], rewriter: Rewriter
    ) -> None:
        self._volume, self._segments, self._port = volume, segments, segments.port
        self._rewriter = rewriter
        self._siblings = [v for v in volumes if v.kind == volume.kind and v is not volume]
        self._below = next(
            (v for v in volumes if volume.kind == "flash" and v.kind == "object"), None
        )
        self._stored = Scratch()
        self._floor = LiveFloor(volume.capacity, self._port.evicted_and_stored)
        self._oversized: list[Segment] = []
        self._budget, self._accounted = self._largest_budget / 2, 0.0

    def make_room(self, stopping: threading.Event) -> bool:
        """Takes one step towards free space. Returns False if no step is worthwhile now."""
        survey = self._port.survey_volume(self._volume.number, MAX_REWRITTEN)
        emptiest = self._candidates(survey.emptiest)
        if not emptiest:
            return False
        if batch := self._worth_rewriting(emptiest, NEARLY_DEAD):
            self._rewrite_on_budget(batch)
        elif self._below is not None:
            # Prefer segments that are not stale: a stale one must be rewritten rather than
            # uploaded, which frees little.
            oldest = [candidate.segment for candidate in self._candidates(survey.oldest)]
            if not oldest:
                return False
            self._demote(min(oldest, key=lambda s: s.state is State.STALE), self._below, stopping)
        elif batch := self._affordable(emptiest, survey.live_bytes / survey.size):
            self._rewrite_on_budget(batch)
        elif all(volume.low_on_space or not volume.writable for volume in self._siblings):
            # Dropping the oldest segment would lose the heads of chains first, so the store's
            # eviction policy picks the victims.
            return self._port.trim(self._volume.segment_bytes // 4) > 0
        else:
            return False
        return True

    def _candidates(self, listed: list[_native.Candidate]) -> list[Candidate]:
        """Leaves out a segment that its log, or a hand-down, is just passing to this manager."""
        found = ((self._segments.by_id(one.id), one.live_bytes) for one in listed)
        closed = State.SEALED, State.UNCHECKED, State.STALE
        return [
            Candidate(segment, live_bytes)
            for segment, live_bytes in found
            if segment and segment.state in closed and segment.volume is self._volume
        ]

    @property
    def _largest_budget(self) -> float:
        return REWRITE_BUDGET * self._volume.capacity

    def _rewrite_on_budget(self, batch: list[Segment]) -> None:
        """Rewrites for a purge or a new key are not charged, or they would cause evictions."""
        before = self._rewriter.copied_bytes
        self._rewriter.rewrite(*batch)
        self._update_budget(spent=self._rewriter.copied_bytes - before)

    def _update_budget(self, spent: int = 0) -> float:
        """Returns the bytes that rewrites may still copy. Savings and debts are both limited."""
        earned = REWRITE_BUDGET * self._volume.new_bytes
        budget, self._accounted = self._budget + earned - self._accounted - spent, earned
        self._budget = max(-self._largest_budget, min(budget, self._largest_budget))
        return self._budget

    def _affordable(self, emptiest: list[Candidate], live_share: float) -> list[Segment]:
        floor = self._floor.at(self._volume.new_bytes)
        if live_share > (LIVE_SHARE if self._update_budget() > 0 else floor):
            return []
        # Fuller segments than the first join it only if it is too small to be worth a rewrite.
        least = min(candidate.live_share for candidate in emptiest)
        similar = self._worth_rewriting(emptiest, min(LIVE_SHARE, least + NEARLY_DEAD))
        return similar or self._worth_rewriting(emptiest, LIVE_SHARE)

    def _worth_rewriting(self, candidates: list[Candidate], at_most: float) -> list[Segment]:
        """Returns the emptiest segments whose rewrite frees space, each at most `at_most` live.

        Small segments are merged, since rewriting one alone may free nothing.
        """
        candidates = sorted(candidates, key=lambda candidate: candidate.live_share)
        candidates = [candidate for candidate in candidates if candidate.live_share <= at_most]
        # The copies must fit into the one segment that is reserved for reclaim.
        merged, room = [], LIVE_SHARE * self._volume.segment_bytes
        for candidate in candidates:
            if (room := room - candidate.live_bytes) >= 0:
                merged.append(candidate)
        for batch in (merged, *([candidate] for candidate in candidates)):
            kept = sum(candidate.live_bytes for candidate in batch)
            size = sum(candidate.segment.size for candidate in batch)
            if size > kept + (LEAST_SEGMENT_BYTES if kept else 0):
                return [candidate.segment for candidate in batch]
        return []

    def start_shrinking(self) -> None:
        """A volume that hands segments down needs no special care, since it loses nothing."""
        volume = self._volume
        if self._below is None:
            volume.start_shrinking()
            self._oversized = [
                s for s in self._segments.on(volume) if s.size > volume.segment_bytes
            ]

    def shrink(self) -> bool:
        """Takes one step towards the volume's new size. Returns False if it must wait."""
        volume = self._volume
        survey = self._port.survey_volume(volume.number, MAX_REWRITTEN)
        emptiest = self._candidates(survey.emptiest)
        excess = survey.live_bytes - int(LIVE_AFTER_SHRINKING * volume.capacity)
        if excess > 0 and emptiest:
            return self._shed(emptiest[0].segment, excess)
        if self._oversized:
            if self._oversized[-1].state is not State.REMOVED:
                self._rewriter.rewrite(self._oversized[-1])
            self._oversized.pop()
        elif not (volume.low_on_space and emptiest):
            volume.shrinking = False
        elif batch := self._worth_rewriting(emptiest, LIVE_SHARE):
            self._rewriter.rewrite(*batch)
        else:
            return self._shed(emptiest[0].segment, volume.segment_bytes // 4)
        return True

    def _shed(self, segment: Segment, excess: int) -> bool:
        """Moves blocks to another drive, which makes room as it does for puts, or evicts some."""
        others = [other for other in self._siblings if other.writable and not other.shrinking]
        if not others:
            return self._port.trim(excess) > 0 or self._rewriter.rewrite(segment)
        target = min(others, key=lambda other: other.used / other.capacity)
        with target.changed:
            if not target.changed.wait_for(lambda: target.has_room, 1):
                return False
        self._rewriter.rewrite(segment, may_evict=False, to=target)
        return True

    def _demote(self, segment: Segment, below: Volume, stopping: threading.Event) -> None:
        rewriter = self._rewriter
        manifest = rewriter.manifest(segment)
        surviving = self._segments.tombstones.surviving(segment.serial, manifest)
        whole = surviving is manifest and segment.state is not State.STALE
        if not whole:
            rewriter.copy_live({segment: surviving})
        elif self._volume.endurance.admits_from() == Worth.LIVE:
            # Records lie in the order of their puts, so chain heads come first.
            wanted = manifest.select(rewriter.survey(segment, manifest) == Worth.WANTED)
            fitting = wanted.rows["length"].cumsum() <= KEPT_SHARE * segment.size
            rewriter.copy_live({segment: wanted.select(fitting)})
        if whole and self._port.live_bytes([segment.id])[0]:
            with below.changed:
                below.changed.wait_for(
                    lambda: (
                        stopping.is_set()
                        or (below.has_room if below.writable else not below.awaited)
                    ),
                    WAIT_FOR_ROOM_SECONDS,
                )
            # A volume makes no room until it has loaded.
            loading = below.readable and self._segments.first(below, State.LOADING)
            if stopping.is_set() or below.awaited or (loading and not below.has_room):
                return
            if below.writable and self._upload(segment, manifest, below):
                return
        rewriter.delete(segment, manifest)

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
                    self._rewriter.read_failed(segment, unreadable[0])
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
