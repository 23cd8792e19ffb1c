"""The durable block index, in RocksDB.

It holds one manifest for each segment, so indexing a segment is one atomic write however many
blocks it has. The index can be rebuilt from the segment files, so on any error it is deleted and
then refilled from them.

Lookups never read it, because fetching a long prompt's keys from RocksDB takes milliseconds. It is
read at start into the native index. The binding is rocksdict, since that has aarch64 wheels.

The database lies in `index` under the state directory. These are its column families in stored
format 1. A serial in a key is 8 bytes, big-endian.

    Family      Key                      Value
    default     `version`                `1`
    default     `note endurance VOLUME`  JSON `[time, bytes spent, recent bytes]`
    default     `note size VOLUME`       The size that the volume last fitted, if known
    segments    Serial                   JSON `[volume, size, header in hex]`
    manifests   Serial                   The footer's manifest, in the clear

The families by_session, by_salt, by_model and by_tenant have empty values. Their keys are a digest
as in a tombstone, followed by the serial of a segment that holds such blocks.
"""

import json
import logging
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rocksdict import DBCompressionType, Options, Rdict, WriteBatch

from ctxmem.errors import Error
from ctxmem.index.manifest import Manifest
from ctxmem.index.selectors import FIELDS, Selector, selectors_of

T = TypeVar("T")

VERSION = b"1"
_FAMILIES = ("segments", "manifests", *(f"by_{field}" for field in FIELDS))

log = logging.getLogger(__name__)


class Indexed(NamedTuple):
    volume: str
    size: int
    header: bytes


class Database:
    """Thread-safe. No call raises for a damaged index or a full disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._families: dict[str, Any] = {}
        self._segments: dict[int, Indexed] = {}
        self._closed = False
        self.resets = 0
        version = self._run(lambda: self._families["default"].get(b"version"))
        if version not in (None, VERSION):
            self.close()
            raise Error(f"the index in {path} is from a later release of ctxmem")

    def close(self) -> None:
        with self._lock:
            # A thread that was stuck on a drive may still call, and must not reopen the index.
            self._closed = True
            self._close()

    def __len__(self) -> int:
        return len(self._segments)

    def segment(self, serial: int) -> Indexed | None:
        return self._segments.get(serial)

    def serials(self, volume: str | None = None) -> list[int]:
        with self._lock:
            return [s for s, known in self._segments.items() if volume in (None, known.volume)]

    def manifest(self, serial: int) -> Manifest | None:
        data = self._run(lambda: self._families["manifests"].get(_key(serial)))
        return None if data is None else Manifest.decode(data)

    def holding(self, selector: Selector) -> set[int]:
        """Returns the serials of the segments that may match the selector.

        If the index is damaged, it returns none, and `resets` has grown.
        """
        family, digest = f"by_{selector.field}", selector.broad.digest
        return self._run(lambda: {serial for serial, _ in self._scan(family, digest)}) or set()

    def add(self, serial: int, indexed: Indexed, manifest: Manifest) -> None:
        rows = [*_selector_rows(serial, manifest), ("manifests", _key(serial), manifest.encode())]
        self._run(lambda: self._write(serial, indexed, rows))

    def move(self, serial: int, volume: str) -> None:
        def write() -> None:
            if known := self._segments.get(serial):
                self._write(serial, known._replace(volume=volume), [])

        self._run(write)

    def remove(self, serial: int) -> None:
        if (manifest := self.manifest(serial)) is not None:
            rows = [*_selector_rows(serial, manifest), ("manifests", _key(serial), b"")]
            self._run(lambda: self._write(serial, None, rows))

    def note(self, name: str) -> Any:
        """Reads a small value that is useful after a restart but harmless to lose."""
        data = self._run(lambda: self._families["default"].get(b"note " + name.encode()))
        return None if data is None else json.loads(data)

    def set_note(self, name: str, value: object) -> None:
        data = json.dumps(value).encode()
        self._run(lambda: self._families["default"].put(b"note " + name.encode(), data))

    def _scan(self, family: str, prefix: bytes = b"") -> Iterator[tuple[int, bytes]]:
        """Yields the serial and the value of each row whose key starts with `prefix`."""
        cursor = self._families[family].iter()
        cursor.seek(prefix)
        while cursor.valid() and (key := cursor.key()).startswith(prefix):
            yield int.from_bytes(key[len(prefix) :], "big"), cursor.value()
            cursor.next()
        # Raises if the scan ended on damage, which otherwise looks like the last row.
        cursor.status()

    def _write(
        self, serial: int, indexed: Indexed | None, rows: list[tuple[str, bytes, bytes]]
    ) -> None:
        """Writes the rows and the segment's own row atomically.

        If `indexed` is None, it deletes them instead.
        """
        database, batch = self._families["default"], WriteBatch(raw_mode=True)
        facts = json.dumps(
            [indexed.volume, indexed.size, indexed.header.hex()] if indexed else None
        )
        handles = {name: database.get_column_family_handle(name) for name in _FAMILIES}
        for family, key, value in [*rows, ("segments", _key(serial), facts.encode())]:
            if indexed:
                batch.put(key, value, handles[family])
            else:
                batch.delete(key, handles[family])
        database.write(batch)
        if indexed:
            self._segments[serial] = indexed
        else:
            self._segments.pop(serial, None)

    def _run(self, operation: Callable[[], T]) -> T | None:
        with self._lock:
            if self._closed:
                return None
            try:
                if not self._families:
                    self._open()
                return operation()
            except Exception as error:  # noqa: BLE001  rocksdict raises nothing narrower
                if self.resets.bit_count() <= 1:  # back off, in case the index keeps failing
                    cause = str(error)  # a kept traceback would keep the database open
                    log.warning(
                        "rebuilding the index in %s from the segments: %s", self._path, cause
                    )
            self.resets += 1
            self._close()
            shutil.rmtree(self._path, ignore_errors=True)
            return None

    def _open(self) -> None:
        families = {name: _options() for name in _FAMILIES}
        database = self._families["default"] = Rdict(str(self._path), _options(), families)
        if b"version" not in database:
            database.put(b"version", VERSION)
        if database.get(b"version") != VERSION:
            return
        self._families |= {name: database.get_column_family(name) for name in _FAMILIES}
        for serial, value in self._scan("segments"):
            volume, size, header = json.loads(value)
            self._segments[serial] = Indexed(sys.intern(volume), size, bytes.fromhex(header))

    def _close(self) -> None:
        # RocksDB closes when its last handle is dropped, which, unlike close(), cannot raise.
        self._families.clear()
        self._segments.clear()


def _options() -> Options:
    options = Options(raw_mode=True)
    options.create_if_missing(True)
    options.create_missing_column_families(True)
    options.set_compression_type(DBCompressionType.none())  # keys are hashes
    options.set_write_buffer_size(8 << 20)
    # Without this, the memtables of all the families would grow until the log is full.
    options.set_db_write_buffer_size(16 << 20)
    options.set_arena_block_size(256 << 10)
    options.set_max_total_wal_size(64 << 20)
    options.set_max_open_files(64)
    options.set_keep_log_file_num(2)
    # Manifests are large and never change, so compactions should leave them where they are.
    options.set_enable_blob_files(True)
    options.set_min_blob_size(4096)
    options.set_enable_blob_gc(True)
    return options


def _key(serial: int) -> bytes:
    return serial.to_bytes(8, "big")


def _selector_rows(serial: int, manifest: Manifest) -> list[tuple[str, bytes, bytes]]:
    selectors = {one.broad for origin in manifest.origins for one in selectors_of(origin)}
    return [(f"by_{s.field}", s.digest + _key(serial), b"") for s in selectors]
