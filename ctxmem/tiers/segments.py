"""Every segment of every tier, with the native mirror and the durable index kept in step."""

import functools
import itertools
import secrets
import threading
import time

import numpy as np

from ctxmem import _native
from ctxmem.index.database import Database, Indexed
from ctxmem.index.manifest import Manifest
from ctxmem.index.selectors import Selector
from ctxmem.index.tombstones import Tombstones
from ctxmem.tiers.buffers import Scratch
from ctxmem.tiers.cipher import DamagedError
from ctxmem.tiers.counters import Counters
from ctxmem.tiers.format import Format, Header
from ctxmem.tiers.keyring import Keyring
from ctxmem.tiers.salvage import salvage
from ctxmem.tiers.volume import KINDS, Segment, Volume

_NOWHERE = np.empty(0, np.uint32)


class Segments:
    """Thread-safe. An open segment belongs to its log, and a sealed one to its volume's manager.

    The cold tiers' locks are taken in this order, outermost first:

    1. Purger's locks: the one that admits one purge at a time, or the one for a volume, not both.
    2. Log.lock, of one log at a time.
    3. `adopting` or `loading`, not both.
    4. TombstoneFile's lock or Volume.changed, not both.
    5. Locks under which no other of these is taken: those of Segments, Tombstones and Database.

    The native store may be called under any of them, and never calls back. No I/O is done under
    `adopting`, so a hung drive cannot keep a purge from adding its tombstone.
    """

    def __init__(
        self, port: _native.TierPort, index: Database, keyring: Keyring, counters: Counters
    ) -> None:
        self.port, self.index, self.keyring, self.counters = port, index, keyring, counters
        self.tombstones = Tombstones()
        # Held while records are checked against the tombstones and the result is acted on, and
        # while a purge adds its tombstone, so that no tombstone falls between check and action.
        self.adopting = threading.Lock()
        # Held while a segment found on a volume is looked up and added, since an interrupted upload
        # can leave the same serial on two volumes.
        self.loading = threading.Lock()
        self.in_transit: set[int] = set()  # serials that are being uploaded from flash
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        self._by_id: dict[int, Segment] = {}
        self._by_serial: dict[int, Segment] = {}
        self._last_serial = max(index.serials(), default=0)  # the clock may have been set back

    def by_id(self, segment_id: int) -> Segment | None:
        return self._by_id.get(segment_id)

    def by_serial(self, serial: int) -> Segment | None:
        return self._by_serial.get(serial)

    def all(self) -> list[Segment]:
        with self._lock:
            return list(self._by_id.values())

    def sealed_on(self, volume: Volume) -> list[Segment]:
        return [segment for segment in self.all() if segment.volume is volume and segment.sealed]

    def holding(self, selector: Selector) -> list[Segment]:
        """Returns the segments that may have records of the selector, oldest first."""
        segments = self.all()
        found, covered = self.index.holding(selector)
        segments = [s for s in segments if s.serial in found or s.serial not in covered]
        return sorted(segments, key=lambda segment: segment.serial)

    def next_serial(self) -> int:
        """Returns a serial higher than any before.

        Serials follow the clock, since an unmounted drive may hold some that nothing else records.
        """
        with self._lock:
            self._last_serial = max(time.time_ns(), self._last_serial + 1, self.tombstones.latest)
            return self._last_serial

    def create(self, volume: Volume, size: int) -> Segment:
        """Registers a new segment. The caller has already claimed its space."""
        header = Header(self.next_serial(), secrets.token_bytes(32), self.keyring.current)
        return self.add(header, volume, size)

    def add(self, header: Header, volume: Volume, size: int) -> Segment:
        with self._lock:
            segment = Segment(next(self._ids), header, volume, size)
            self.port.add_segment(segment.id, segment.serial, KINDS[volume.kind])
            self._by_id[segment.id] = self._by_serial[segment.serial] = segment
            self._last_serial = max(self._last_serial, segment.serial)
            return segment

    def record(self, segment: Segment, manifest: Manifest) -> None:
        """Indexes a segment that has a footer."""
        indexed = Indexed(segment.volume.name, segment.size, segment.header.encode())
        self.index.add(segment.serial, indexed, manifest)
        segment.pending_manifests = None

    def move(self, segment: Segment, volume: Volume, manifest: Manifest) -> None:
        """Reassigns the segment to `volume`, where the caller has claimed space and copied it."""
        self.port.move_segment(segment.id, KINDS[volume.kind], manifest.origins, manifest.row_bytes)
        self.index.move(segment.serial, volume.name)
        source, segment.volume = segment.volume, volume
        source.account(-segment.size)

    def drop_copies(self, segment: Segment, manifest: Manifest) -> None:
        """Tells the store that this segment no longer holds a copy of these blocks."""
        self.port.relocate(segment.id, manifest.origins, manifest.row_bytes, 0, _NOWHERE)

    def forget(self, segments: list[Segment]) -> None:
        self.port.remove_segments([segment.id for segment in segments])
        for segment in segments:
            self.index.remove(segment.serial)
            with self._lock:
                del self._by_id[segment.id], self._by_serial[segment.serial]
            segment.removed = True
            segment.volume.account(-segment.size)

    def format(self, segment: Segment) -> Format:
        return Format(segment.header, self.keyring)

    def manifest(self, segment: Segment) -> Manifest:
        """Returns the segment's manifest from memory, the index or the file. May raise OSError."""
        if (pending_manifests := segment.pending_manifests) is not None:
            return Manifest.join(list(pending_manifests))
        manifest = self.index.manifest(segment.serial)
        return self.read_manifest(segment) if manifest is None else manifest

    def read_manifest(self, segment: Segment) -> Manifest:
        form, read = self.format(segment), functools.partial(segment.read, Scratch())
        try:
            manifest = form.read_footer(read, segment.size)
        except DamagedError:
            manifest = salvage(form, read, segment.size)
            # Torn records are in no manifest, so no purge would find them. Have the segment
            # rewritten to erase them.
            segment.pending_manifests, segment.stale = [manifest], True
        else:
            self.record(segment, manifest)
        return manifest
