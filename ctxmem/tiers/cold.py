"""The cold tiers of one node: starts their parts, and stops them."""

import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ctxmem import _native
from ctxmem.errors import Error
from ctxmem.index.database import Database
from ctxmem.tiers import compression
from ctxmem.tiers.attach import TombstoneFile
from ctxmem.tiers.base import Tier, TierError
from ctxmem.tiers.bucket import Bucket
from ctxmem.tiers.buffers import ALIGNMENT, Arena
from ctxmem.tiers.counters import Counters
from ctxmem.tiers.directory import Directory
from ctxmem.tiers.disk import Disk
from ctxmem.tiers.keyring import Keyring
from ctxmem.tiers.purge import Purger
from ctxmem.tiers.reader import Reader
from ctxmem.tiers.segments import Segments
from ctxmem.tiers.volume import KINDS, READS_IN_FLIGHT, Volume
from ctxmem.tiers.volume_manager import VolumeManager
from ctxmem.tiers.writer import Writer, sync_for_flushes

SEGMENTS_PER_VOLUME = 64  # at least, since a few are always open or held back
MAX_SEGMENT_BYTES = 256 << 20
WRITERS_PER_VOLUME = 2
MAX_READERS = 32
BACKGROUND_NICENESS = 10  # a tenth of a busy core; with much less, flushes and purges time out
JOIN_SECONDS = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    state: Path
    key_file: Path
    flash: Sequence[tuple[Path, int]]
    object: str | Path | None  # a bucket's URL, or a directory
    object_size: int
    dwpd: float | None
    compression: compression.Setting
    encryption: bool
    drain_timeout: float


class ColdTiers:
    """Runs inside a `with` block. Entering raises Error if a tier is not ours to use."""

    def __init__(
        self,
        store: _native.Store,
        port: _native.TierPort,
        settings: Settings,
        counters: Counters,
        disk: Disk,
    ) -> None:
        self._store, self._port, self._settings, self._counters, self._disk = (
            store,
            port,
            settings,
            counters,
            disk,
        )
        self.volumes = _volumes(settings, disk, counters)
        self._first = [volume for volume in self.volumes if volume.kind == self.volumes[0].kind]
        self._stopping = threading.Event()
        self.threads: list[threading.Thread] = []
        self._health_lock = threading.Lock()
        self._key_problem = ""

    def __enter__(self) -> "ColdTiers":
        settings = self._settings
        with contextlib.ExitStack() as stack:
            state = stack.enter_context(contextlib.closing(Directory(settings.state, self._disk)))
            keyring = Keyring(settings.key_file, settings.encryption)
            with _needed("the state directory", settings.state):
                state.open(create=True)
            index = stack.enter_context(contextlib.closing(Database(settings.state / "index")))
            self.segments = segments = Segments(self._port, index, keyring, self._counters)
            own_copy = TombstoneFile(state, segments)
            with _needed("the state directory", settings.state):
                own_copy.merge(state.sizes())
            for volume in self.volumes:
                stack.callback(volume.tier.close)
            self._managers = [
                VolumeManager(v, segments, self.volumes, self._publish_health) for v in self.volumes
            ]
            self._attach()
            keyring.ensure_key(self._disk)
            with contextlib.suppress(OSError):  # the next purge names the failure
                own_copy.save()

            arena = Arena(self._store)
            writers = [
                Writer(v, segments, arena, settings.compression)
                for v in self._first * WRITERS_PER_VOLUME
            ]
            self._logs = [w.log for w in writers] + [
                manager.reclaimer.log for manager in self._managers
            ]
            self.purger = Purger(segments, self._managers, self._logs, own_copy)
            stack.callback(self._stop)
            self._start(writers, arena)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._stack:
            if not self._store.flush(self._port.last_ticket(), self._settings.drain_timeout):
                log.warning(
                    "stopping with %d bytes unwritten", self._port.counters()["dirty_bytes"]
                )

    def reload_keys(self) -> None:
        try:
            self.segments.keyring.reload()
            self._key_problem = ""
        except Error as error:
            if str(error) != self._key_problem:
                log.warning("%s", error)
            self._key_problem = str(error)

    def counters(self) -> dict[str, int]:
        segments = self.segments.all()
        values = {
            "index_resets_total": self.segments.index.resets,
            "old_key_segments": sum(
                s.header.key_id != self.segments.keyring.current for s in segments
            ),
            "unerased_segments": sum(s.stale or s.purge_pending for s in segments),
        }
        for kind in KINDS:
            volumes = [volume for volume in self.volumes if volume.kind == kind]
            values[f"{kind}_capacity_bytes"] = sum(volume.capacity for volume in volumes)
            values[f"{kind}_file_bytes"] = sum(volume.used for volume in volumes)
            values[f"{kind}_volumes_failing"] = sum(volume.failing for volume in volumes)
        return values

    def dwpd(self) -> float:
        """Of the drive that wears fastest."""
        return max((v.endurance.dwpd() for v in self.volumes if v.kind == "flash"), default=0.0)

    def _attach(self) -> None:
        """Every tombstone is known before any block is."""
        reached = []
        for manager in self._managers:
            try:
                manager.attachment.reach()
                reached.append(manager)
            except (PermissionError, NotADirectoryError, FileExistsError) as error:
                raise TierError(f"cannot use {manager.volume.name}: {error.strerror}") from error
            except OSError as error:
                manager.volume.report(error, writing=True)
        for manager in reached:
            manager.check()
        # The manifests of a drive that is no longer configured would stay for ever.
        index = self.segments.index
        configured = {serial for volume in self.volumes for serial in index.serials(volume.name)}
        for serial in set(index.serials()) - configured:
            index.remove(serial)

    def _start(self, writers: list[Writer], arena: Arena) -> None:
        self._port.enable()
        self._publish_health()
        for kind in KINDS:
            wanted = READS_IN_FLIGHT[kind] * sum(volume.kind == kind for volume in self.volumes)
            for _ in range(min(wanted, MAX_READERS)):
                self._spawn(f"{kind}-reader", Reader(kind, self.segments, arena).run)
        logs = [writer.log for writer in writers]
        self._spawn("syncer", functools.partial(sync_for_flushes, self._port, logs, self._stopping))
        workers: list[Writer | VolumeManager] = [*writers, *self._managers]
        for worker in workers:
            name = type(worker).__name__.lower()
            self._spawn(name, functools.partial(_in_background, worker, self._stopping))

    def _spawn(self, name: str, work: Callable[[], None]) -> None:
        self.threads.append(threading.Thread(target=work, name=name, daemon=True))
        self.threads[-1].start()

    def _publish_health(self) -> None:
        with self._health_lock:
            self._port.set_writable(any(volume.writable for volume in self._first))

    def _stop(self) -> None:
        self._stopping.set()
        self._port.close()
        for volume in self.volumes:
            with volume.changed:
                volume.changed.notify_all()
        deadline = time.monotonic() + JOIN_SECONDS
        for thread in self.threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        for open_log in self._logs:
            if open_log.volume.writable and open_log.lock.acquire(blocking=False):
                with contextlib.suppress(OSError):  # the next start salvages it
                    open_log.seal()
                open_log.lock.release()
        for manager in self._managers:
            manager.save_endurance()


def _in_background(worker: Writer | VolumeManager, stopping: threading.Event) -> None:
    """Requests get the cores first. On Linux, niceness belongs to the thread."""
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), BACKGROUND_NICENESS)
    worker.run(stopping)


@contextlib.contextmanager
def _needed(what: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TierError(f"cannot use {what} {path}: {error.strerror}") from error


def _volumes(settings: Settings, disk: Disk, counters: Counters) -> list[Volume]:
    def segment_bytes(capacity: int) -> int:
        # Flash segments go up whole, so they must suit the object tier too.
        smallest = min(capacity, settings.object_size) if settings.object else capacity
        return min(MAX_SEGMENT_BYTES, smallest // SEGMENTS_PER_VOLUME // ALIGNMENT * ALIGNMENT)

    volumes = [
        Volume("flash", Directory(path, disk), size, segment_bytes(size), settings.dwpd, counters)
        for path, size in settings.flash
    ]
    if place := settings.object:
        size = settings.object_size
        tier: Tier = Directory(place, disk) if isinstance(place, Path) else Bucket(place)
        volumes.append(Volume("object", tier, size, segment_bytes(size), None, counters))
    return volumes
