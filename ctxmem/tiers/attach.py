"""Brings the node's view of a volume in line with its files: at start, and after any error."""

import contextlib
import errno
import logging
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from ctxmem import _native
from ctxmem.index import tombstones
from ctxmem.index.manifest import Manifest
from ctxmem.tiers.base import Tier, TierError
from ctxmem.tiers.buffers import Scratch
from ctxmem.tiers.disk import PARTIAL
from ctxmem.tiers.format import HEADER_BYTES, DamagedError, Header, segment_name, segment_serial
from ctxmem.tiers.segment import IN_A_LOG, Segment, State
from ctxmem.tiers.segments import Segments
from ctxmem.tiers.volume import READ_ATTEMPTS, Volume

# What a bad sector gives, and a file system that finds its own checksum or structure wrong.
_MEDIA_ERRORS = (errno.EIO, errno.ENODATA, errno.EBADMSG, errno.EUCLEAN)
_FIRST_READ = 1 << 20
_KEY_SAMPLE = 64
_READ_AHEAD_FROM = 8192  # records; for fewer, a thread costs more than it saves

log = logging.getLogger(__name__)


class TombstoneFile:
    """One tier's copy of the tombstones. Thread-safe; calls may raise OSError."""

    def __init__(self, tier: Tier, segments: Segments) -> None:
        self._tier, self._segments, self._lock = tier, segments, threading.Lock()
        self._saved = -1  # Tombstones.changes at the last write

    def merge(self) -> bool:
        """True if it had something new."""
        # Its size is not asked for, since a purge may replace the file at any time.
        length = _FIRST_READ
        try:
            while (
                len(data := self._tier.read(tombstones.FILE_NAME, 0, length, Scratch())) == length
            ):
                length *= 4
        except FileNotFoundError:
            return False
        if not len(data):
            return False
        try:
            return self._segments.tombstones.merge(data.tobytes())
        except ValueError as error:
            log.warning("%s: ignoring its list of purges, since %s", self._tier.name, error)
            return False

    def save(self) -> None:
        """Writes it and reads it back, which also proves that the tier works."""
        with self._lock:
            self._write()

    def update(self) -> None:
        """Purges that overlap share one write, since a bucket may take only one a second."""
        needed = self._segments.tombstones.changes
        with self._lock:
            if self._saved < needed:
                self._write()

    def _write(self) -> None:
        changes = self._segments.tombstones.changes
        data = self._segments.tombstones.encode()
        self._tier.write(tombstones.FILE_NAME, [data])
        if self._tier.read(tombstones.FILE_NAME, 0, len(data), Scratch()).tobytes() != data:
            raise OSError("it does not return what was written to it")
        self._saved = changes


class Attachment:
    """Used by one thread at a time. Calls raise OSError if the tier fails."""

    def __init__(self, volume: Volume, segments: Segments) -> None:
        self._volume, self._segments, self._tier = volume, segments, volume.tier
        self.tombstones = TombstoneFile(volume.tier, segments)
        self._foreign: set[int] = set()  # segments under a key that we lack
        self._failures: Counter[int] = Counter()  # by serial, to read a segment that is new to us
        self._first = True
        self._reader = ThreadPoolExecutor(1, "manifests")  # its thread starts on first use
        self._ahead: tuple[int, Future[Manifest | None] | None] = 0, None  # with its serial

    def reach(self) -> None:
        """Opens the tier and learns its tombstones."""
        volume, segments = self._volume, self._segments
        # A directory that has held segments and is gone is a drive that is not mounted.
        fresh = self._first and not segments.index.serials(volume.name)
        self._tier.open(create=fresh)
        self._first = False
        if self.tombstones.merge():
            segments.recheck_all()

    def check_indexed_keys(self) -> None:
        """Raises TierError if the keys are lost, without the wait for a large volume's listing."""
        index, keyring = self._segments.index, self._segments.keyring
        known = filter(None, map(index.segment, index.serials(self._volume.name)))
        usable = (Header.decode(indexed.header).key_id in keyring for indexed in known)
        if not (next(usable, True) or any(usable)):
            self.reconcile()  # it has the last word, since the operator may have emptied the tier

    def reconcile(self) -> None:
        """Forgets the segments that have gone, and queues the new ones for `load`.

        Raises TierError, before it changes anything, if the segments are not ours to use.
        """
        volume, segments = self._volume, self._segments
        # What is known before the listing and after it is a log's or a hand-down's business.
        known = {s.serial: s.state not in IN_A_LOG for s in segments.on(volume)}
        self.reach()
        files = self._tier.sizes()
        sizes = _by_serial(files)
        new = {
            s: size
            for s, size in sorted(sizes.items())
            if s not in known and not self._is_accounted_for(s)
        }
        headers = {}
        for serial, size in new.items():
            with self._counting_failures(serial):
                headers[serial] = self._header(serial, size)
            # The start may not wait for all headers, and would then make a new key file.
            if len(headers) == _KEY_SAMPLE and not segments.keyring.path.exists():
                self._check_keys(headers, has_own=bool(known))
        self._check_keys(headers, has_own=bool(known))

        segments.forget(
            [s for s in segments.on(volume) if known.get(s.serial) and s.serial not in sizes]
        )
        for serial in segments.index.serials(volume.name):
            if serial not in sizes and segments.by_serial(serial) is None:
                segments.index.remove(serial)
        for serial in _by_serial(files, PARTIAL).keys() - segments.in_transit:
            self._tier.delete(segment_name(serial) + PARTIAL)
        for serial, header in headers.items():
            if serial in self._foreign:
                continue
            if not (header and self._add(header, new[serial])):
                # Unreadable, or the second copy that an interrupted hand-down has left.
                segments.counters.add("damaged_segments", header is None)
                self._tier.delete(segment_name(serial))
        self._failures.clear()

    @contextlib.contextmanager
    def _counting_failures(self, serial: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failures[serial] += self._is_media_error(error)
            raise

    def _is_media_error(self, error: OSError) -> bool:
        """The drive has just answered, so the fault is the segment's. A bucket's may not be."""
        return self._volume.kind == "flash" and error.errno in _MEDIA_ERRORS

    def _is_accounted_for(self, serial: int) -> bool:
        in_transit = serial in self._segments.in_transit
        segment = self._segments.by_serial(serial)
        return in_transit or (segment is not None and segment.volume is self._volume)

    def _header(self, serial: int, size: int) -> Header | None:
        if self._failures[serial] >= READ_ATTEMPTS:
            return None  # or one bad sector would keep the whole drive out of use
        indexed = self._segments.index.segment(serial)
        if indexed and indexed.size == size:
            return Header.decode(indexed.header)
        if size <= HEADER_BYTES:
            return None
        try:
            header = Header.decode(
                self._volume.read(segment_name(serial), Scratch(), 0, HEADER_BYTES).tobytes()
            )
        except DamagedError:
            return None
        return header if header.serial == serial else None

    def _check_keys(self, headers: dict[int, Header | None], has_own: bool) -> None:
        keyring = self._segments.keyring
        whole = [header for header in headers.values() if header]
        foreign = {header.serial for header in whole if header.key_id not in keyring}
        if foreign and len(foreign) == len(whole) and not has_own:
            raise TierError(
                f"{self._volume.name} was encrypted with a key that is not in {keyring.path}; "
                "restore that file, or empty the tier to start afresh"
            )
        if foreign - self._foreign:
            log.warning(
                "%s: leaving alone %d segments whose key is not in %s",
                self._volume.name,
                len(foreign),
                keyring.path,
            )
        self._foreign = foreign

    def _add(self, header: Header, size: int) -> Segment | None:
        """Returns None if another tier has it, or if it may have escaped a purge."""
        with self._segments.loading:
            # If the clock has been set back, a purge that came before this listing took a serial
            # that is too low to cover the segment.
            escaped = self._volume.starting and header.serial >= self._segments.first_purge_serial
            if escaped or self._segments.by_serial(header.serial):
                return None
            self._volume.account(size)
            return self._segments.add(header, self._volume, size, State.LOADING)

    def load(self, segment: Segment) -> None:
        """Has the store adopt the blocks of a segment that `reconcile` has found."""
        volume, segments, header, size = self._volume, self._segments, segment.header, segment.size
        indexed = segments.index.segment(header.serial)
        if indexed and indexed.size != size:
            segments.counters.add("damaged_segments")
            segments.index.remove(header.serial)
        elif indexed and indexed.volume != volume.name:
            segments.index.move(header.serial, volume.name)
        if segment.failed_reads >= READ_ATTEMPTS:
            segments.counters.add("damaged_segments")
            self._tier.delete(segment.name)
            return segments.forget([segment])
        try:
            manifest = self._manifest(segment)
            if segment.salvaged is not None:
                # A killed node's last writes may still sit in the drive's cache.
                self._tier.sync(segment.name)
        except OSError as error:
            segment.failed_reads += self._is_media_error(error)
            raise
        segments.seal(segment, manifest)
        if segments.first(volume, State.LOADING) is None:
            del manifest
            _native.release_free_memory()  # or the allocator keeps the space of several manifests

    def _manifest(self, segment: Segment) -> Manifest:
        """A large one has the next read from the index while the store adopts its blocks."""
        segments, (serial, ahead), self._ahead = self._segments, self._ahead, (0, None)
        is_wanted = serial == segment.serial and segments.index.segment(serial) is not None
        manifest = ahead.result() if ahead and is_wanted else None
        manifest = segments.manifest(segment) if manifest is None else manifest
        following = segments.first(self._volume, State.LOADING, skip=1)
        if following and len(manifest) >= _READ_AHEAD_FROM:
            reading = self._reader.submit(segments.index.manifest, following.serial)
            self._ahead = following.serial, reading
        return manifest


def _by_serial(files: dict[str, int], suffix: str = "") -> dict[int, int]:
    """The sizes of the segments, or of the files named as a segment and the suffix."""
    named = {
        name.removesuffix(suffix): size for name, size in files.items() if name.endswith(suffix)
    }
    return {s: size for name, size in named.items() if (s := segment_serial(name)) is not None}
