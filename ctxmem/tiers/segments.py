"""Every segment of every tier, with the native mirror and the durable index kept in step."""

import contextlib
import functools
import itertools
import math
import secrets
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ctxmem import _native
from ctxmem.index.database import Database, Indexed
from ctxmem.index.manifest import Manifest
from ctxmem.index.selectors import Selector
from ctxmem.index.tombstones import Tombstones
from ctxmem.tiers.buffers import Scratch
from ctxmem.tiers.counters import Counters
from ctxmem.tiers.format import DamagedError, Header, read_footer
from ctxmem.tiers.keyring import Keyring
from ctxmem.tiers.records import RecordReader
from ctxmem.tiers.salvage import salvage
from ctxmem.tiers.segment import NEXT_STATES, UNSETTLED, Segment, State
from ctxmem.tiers.volume import KINDS, Volume

_NOWHERE = np.empty(0, np.uint32)


@dataclass
class _OnVolume:
    indexed_at: int  # Database.resets when the index was last known to have every sealed segment
    segments: set[Segment] = field(default_factory=set)
    by_key: Counter[bytes] = field(default_factory=Counter)
    # With these queues, finding work takes no look at the sealed segments, which are nearly all.
    queues: dict[State, OrderedDict[Segment, None]] = field(
        default_factory=lambda: {state: OrderedDict() for state in UNSETTLED}
    )


class Segments:
    """Thread-safe. The cold tiers' locks are taken in this order, outermost first:

    1. Purger's locks: the one that admits one purge at a time, or the one for a volume, not both.
    2. Log.lock, of one log at a time.
    3. Volume.adopting, of one volume, or of all in their order.
    4. `loading`.
    5. TombstoneFile's lock or Volume.changed, not both.
    6. Locks under which no other of these is taken: those of Segments, Tombstones and Database.

    Native code may be called under any of them, and calls back only with none of its own locks. No
    I/O is done under Volume.adopting, so a hung drive cannot keep a purge from its tombstone.
    """

    def __init__(
        self,
        port: _native.TierPort,
        volumes: Sequence[Volume],
        index: Database,
        keyring: Keyring,
        counters: Counters,
    ) -> None:
        self.port, self.index, self.keyring, self.counters = port, index, keyring, counters
        self.files = _native.SegmentFiles()
        self.tombstones = Tombstones()
        # Held while a segment found on a volume is looked up and added, since an interrupted upload
        # can leave the same serial on two volumes.
        self.loading = threading.Lock()
        self.first_purge_serial: float = math.inf  # since the start; guarded by `loading`
        self.in_transit: set[int] = set()  # serials that are being uploaded from flash
        self._lock = threading.Lock()
        self._on = {volume: _OnVolume(index.resets) for volume in volumes}
        self._by_id: dict[int, Segment] = {}
        self._by_serial: dict[int, Segment] = {}
        self._last_id = 0
        self._last_serial = max(index.serials(), default=0)  # the clock may have been set back

    def __len__(self) -> int:
        return len(self._by_id)

    def by_id(self, segment_id: int) -> Segment | None:
        return self._by_id.get(segment_id)

    def by_serial(self, serial: int) -> Segment | None:
        return self._by_serial.get(serial)

    def on(self, volume: Volume) -> list[Segment]:
        """This takes time for each segment, so routine upkeep does without it."""
        with self._lock:
            return list(self._on[volume].segments)

    def first(self, volume: Volume, state: State, skip: int = 0) -> Segment | None:
        """Returns the segment that has been longest in that state, which is one of UNSETTLED."""
        with self._lock:
            return next(itertools.islice(self._on[volume].queues[state], skip, None), None)

    def postpone(self, segment: Segment) -> None:
        with self._lock:
            self._on[segment.volume].queues[segment.state].move_to_end(segment)

    def count(self, *states: State) -> int:
        return sum(len(on.queues[state]) for on in self._on.values() for state in states)

    def unerased(self) -> int:
        """Counts the segments that may hold damaged or purged records."""
        with self._lock:
            opened = [s for on in self._on.values() for s in on.queues[State.OPEN]]
            waiting = self.count(State.DAMAGED, State.UNCHECKED, State.STALE)
        return waiting + sum(segment.serial < self.tombstones.latest for segment in opened)

    def with_old_key(self, volume: Volume) -> int:
        on = self._on[volume]
        with self._lock:
            return len(on.segments) - on.by_key[self.keyring.current]

    def is_indexed(self, volume: Volume) -> bool:
        return self._on[volume].indexed_at == self.index.resets

    def note_indexed(self, volume: Volume, resets: int) -> None:
        self._on[volume].indexed_at = resets

    def holding(self, selector: Selector) -> list[Segment]:
        """Returns the segments that may have records of the selector, oldest first."""
        # A segment is indexed before it is sealed, so in this order none is missed by both looks.
        with self._lock:
            unsure = [s for on in self._on.values() for queue in on.queues.values() for s in queue]
        resets = self.index.resets
        trusted = [volume for volume in self._on if self.is_indexed(volume)]
        found = {segment for segment in unsure if not self.index.segment(segment.serial)}
        for volume in self._on.keys() - trusted:
            found.update(s for s in self.on(volume) if not self.index.segment(s.serial))
        found.update(filter(None, map(self.by_serial, self.index.holding(selector))))
        if self.index.resets != resets:
            found.update(segment for volume in self._on for segment in self.on(volume))
        return sorted(found, key=lambda segment: segment.serial)

    @contextlib.contextmanager
    def adding_tombstones(self) -> Iterator[None]:
        """Inside this, no volume is between a check against the tombstones and its action."""
        with contextlib.ExitStack() as stack:
            for volume in self._on:
                stack.enter_context(volume.adopting)
            yield

    def recheck_all(self) -> None:
        """For tombstones that a volume has brought, whose selectors are not known."""
        with self.adding_tombstones():
            for volume in self._on:
                for segment in self.on(volume):
                    self.change(segment, {State.SEALED: State.UNCHECKED})

    def next_serial(self) -> int:
        """Returns a serial higher than any before.

        Serials follow the clock, since an unmounted drive may hold some that nothing else records.
        """
        with self._lock:
            self._last_serial = max(time.time_ns(), self._last_serial + 1, self.tombstones.latest)
            return self._last_serial

    def next_purge_serial(self) -> int:
        """Returns the serial for a new tombstone."""
        with self.loading:
            serial = self.next_serial()
            self.first_purge_serial = min(self.first_purge_serial, serial)
            return serial

    def create(self, volume: Volume, size: int) -> Segment:
        """Registers a new segment. The caller has already claimed its space."""
        header = Header(self.next_serial(), secrets.token_bytes(32), self.keyring.current)
        return self.add(header, volume, size, State.OPEN)

    def add(self, header: Header, volume: Volume, size: int, state: State) -> Segment:
        with self._lock:
            segment = Segment(self._unused_id(), header, volume, size, state)
            self.port.add_segment(segment.id, segment.serial, KINDS[volume.kind])
            self.files.set(segment.id, segment.serial, self.key(segment), volume.source)
            self._by_id[segment.id] = self._by_serial[segment.serial] = segment
            self._last_serial = max(self._last_serial, segment.serial)
            self._enlist(segment)
            return segment

    def _unused_id(self) -> int:
        """Ids go round, so one is used again only long after every read of it has ended."""
        assert len(self._by_id) < _native.SEGMENT_IDS - 1
        while True:
            self._last_id = self._last_id % (_native.SEGMENT_IDS - 1) + 1
            if self._last_id not in self._by_id:
                return self._last_id

    def _enlist(self, segment: Segment) -> None:
        on = self._on[segment.volume]
        on.segments.add(segment)
        on.by_key[segment.header.key_id] += 1
        if segment.state in on.queues:
            on.queues[segment.state][segment] = None

    def _unlist(self, segment: Segment) -> None:
        on = self._on[segment.volume]
        on.segments.remove(segment)
        on.by_key[segment.header.key_id] -= 1
        if segment.state in on.queues:
            del on.queues[segment.state][segment]

    def change(self, segment: Segment, changes: dict[State, State]) -> None:
        """Changes the segment's state if it is one of the keys."""
        with self._lock:
            if (state := changes.get(segment.state)) is None:
                return
            assert state in NEXT_STATES[segment.state]
            queues = self._on[segment.volume].queues
            if segment.state in queues:
                del queues[segment.state][segment]
            if state in queues:
                queues[state][segment] = None
            segment.state = state

    def condemn(self, segment: Segment) -> None:
        """Has the segment rewritten and deleted, even if space is plentiful."""
        closed = dict.fromkeys((State.SEALED, State.UNCHECKED), State.STALE)
        self.change(segment, {State.OPEN: State.DAMAGED, **closed})

    def seal(self, segment: Segment, manifest: Manifest) -> None:
        """Hands a segment that takes no more records to its manager.

        The store adopts the blocks of one that was found on its volume.
        """
        # Padding counts as dead space. Otherwise a tenant that flushes tiny blocks could fill the
        # volume with padding and push out other tenants' blocks.
        packed, weight = manifest.totals()
        segment.packing = min(segment.size, packed) / max(1, weight)
        with segment.volume.adopting:
            surviving = self.tombstones.surviving(segment.serial, manifest)
            if segment.state is State.LOADING:
                self.port.adopt(segment.id, surviving.origins, surviving.row_bytes)
            self.port.seal_segment(segment.id, segment.volume.number, segment.size, segment.packing)
            # Torn records are in no manifest, so only a rewrite is sure to erase them.
            clean = surviving is manifest and segment.salvaged is None
            state = State.SEALED if clean else State.STALE
            self.change(
                segment, {State.OPEN: state, State.LOADING: state, State.DAMAGED: State.STALE}
            )

    def record(self, segment: Segment, manifest: Manifest) -> None:
        """Indexes a segment that has a footer."""
        indexed = Indexed(segment.volume.name, segment.size, segment.header.encode())
        self.index.add(segment.serial, indexed, manifest)

    def move(self, segment: Segment, volume: Volume, manifest: Manifest) -> None:
        """Reassigns the segment to `volume`, where the caller has claimed space and copied it."""
        self.port.move_segment(segment.id, KINDS[volume.kind], manifest.origins, manifest.row_bytes)
        self.index.move(segment.serial, volume.name)
        self.files.set(segment.id, segment.serial, self.key(segment), volume.source)
        with self._lock:
            self._unlist(segment)
            source, segment.volume = segment.volume, volume
            self._enlist(segment)
            self.port.seal_segment(segment.id, volume.number, segment.size, segment.packing)
        source.account(-segment.size)
        # The index may have been reset, and the new volume's manager may have refilled its part.
        if not self.index.segment(segment.serial):
            self.record(segment, manifest)

    def drop_copies(self, segment: Segment, manifest: Manifest) -> None:
        """Tells the store that this segment no longer holds a copy of these blocks."""
        self.port.relocate(segment.id, manifest.origins, manifest.row_bytes, 0, _NOWHERE)

    def forget(self, segments: list[Segment]) -> None:
        self.port.remove_segments([segment.id for segment in segments])
        for segment in segments:
            self.files.remove(segment.id)
            self.index.remove(segment.serial)
            with self._lock:
                self._unlist(segment)
                del self._by_id[segment.id], self._by_serial[segment.serial]
                segment.state = State.REMOVED
            segment.volume.account(-segment.size)

    def key(self, segment: Segment) -> _native.SegmentKey:
        return self.keyring.segment_key(segment.header.key_id, segment.header.salt)

    def manifest(self, segment: Segment) -> Manifest:
        """Returns the segment's manifest from memory, the index or the file. May raise OSError."""
        if segment.salvaged is not None:
            return segment.salvaged
        manifest = self.index.manifest(segment.serial)
        return self._read_manifest(segment) if manifest is None else manifest

    def _read_manifest(self, segment: Segment) -> Manifest:
        key, read = self.key(segment), functools.partial(segment.read, Scratch())
        try:
            manifest = read_footer(key, read, segment.size)
        except DamagedError:
            manifest = salvage(key, read, segment.size, RecordReader(self.files), segment.id)
            segment.salvaged = manifest
            self.condemn(segment)
        else:
            self.record(segment, manifest)
        return manifest
