"""The cold tiers of one node: starts their parts, and stops them."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ctxmem import _native, audit
from ctxmem.errors import Error
from ctxmem.index.database import Database
from ctxmem.tiers import compression
from ctxmem.tiers.attach import TombstoneFile
from ctxmem.tiers.base import Tier, TierError
from ctxmem.tiers.bucket import Bucket
from ctxmem.tiers.buffers import ALIGNMENT
from ctxmem.tiers.counters import Counters
from ctxmem.tiers.directory import Directory
from ctxmem.tiers.disk import Disk
from ctxmem.tiers.keyring import Keyring
from ctxmem.tiers.loading import Loading
from ctxmem.tiers.purge import Purger
from ctxmem.tiers.reader import serve_loads
from ctxmem.tiers.segments import Segments
from ctxmem.tiers.volume import KINDS, READERS, Kind, Volume
from ctxmem.tiers.volume_manager import VolumeManager
from ctxmem.tiers.writer import Writer, sync_for_flushes

SEGMENTS_PER_VOLUME = 64  # at least, since a few are always open or held back
MAX_SEGMENT_BYTES = 256 << 20
WRITERS_PER_VOLUME = 2
MAX_READERS = 64
JOIN_SECONDS = 5
POLL_SECONDS = 0.05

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
        _check_libraries(settings)
        with contextlib.ExitStack() as stack:
            state = stack.enter_context(contextlib.closing(Directory(settings.state, self._disk)))
            keyring = Keyring(settings.key_file, settings.encryption)
            with _needed("the state directory", settings.state):
                state.open(create=True)
            index = stack.enter_context(contextlib.closing(Database(settings.state / "index")))
            self.segments = segments = Segments(
                self._port, self.volumes, index, keyring, self._counters
            )
            own_copy = TombstoneFile(state, segments)
            with _needed("the state directory", settings.state):
                own_copy.merge()
            for volume in self.volumes:
                stack.callback(volume.tier.close)
            self._managers = [
                VolumeManager(v, segments, self.volumes, self._publish_health) for v in self.volumes
            ]
            writers = [
                Writer(v, segments, settings.compression) for v in self._first * WRITERS_PER_VOLUME
            ]
            self._logs = [writer.log for writer in writers]
            self._logs += [log for m in self._managers for log in m.rewriter.logs.values()]
            self.purger = Purger(segments, self._managers, self._logs, own_copy)
            self._loading = Loading(segments, self._managers, self._stopping)
            stack.callback(self._stop)
            for manager in self._managers:
                self._spawn("volume manager", functools.partial(self._manage, manager))
            self._loading.wait()
            keyring.ensure_key(self._disk)
            with contextlib.suppress(OSError):  # the next purge names the failure
                own_copy.save()
            self._start(writers)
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
            keyring = self.segments.keyring
            if keyring.reload():
                who, what = (
                    f"the key file {keyring.path}",
                    f"master key {keyring.current[:4].hex()}",
                )
                audit.record("rotate key", who, what, len(self.segments), "rewriting the segments")
            self._key_problem = ""
        except Error as error:
            if str(error) != self._key_problem:
                log.warning("%s", error)
            self._key_problem = str(error)

    @property
    def loading(self) -> bool:
        """Whether some volume has blocks that the store does not know yet."""
        return any(manager.loading for manager in self._managers)

    def wait_until_loaded(self, timeout: float) -> None:
        give_up = time.monotonic() + timeout
        while self.loading and time.monotonic() < give_up and not self._stopping.wait(POLL_SECONDS):
            pass

    def counters(self) -> dict[str, int]:
        """The bytes read include those that Counters has."""
        segments, counts = self.segments, self._counters.counts()
        values = {
            "index_resets_total": segments.index.resets,
            "old_key_segments": sum(map(segments.with_old_key, self.volumes)),
            "unerased_segments": segments.unerased(),
        }
        for kind in KINDS:
            managers = [manager for manager in self._managers if manager.volume.kind == kind]
            volumes, read = [manager.volume for manager in managers], f"{kind}_read_bytes_total"
            values[read] = counts[read] + sum(volume.source.bytes_read for volume in volumes)
            values[f"{kind}_capacity_bytes"] = sum(volume.capacity for volume in volumes)
            values[f"{kind}_file_bytes"] = sum(volume.used for volume in volumes)
            values[f"{kind}_volumes_failing"] = sum(volume.failing for volume in volumes)
            values[f"{kind}_volumes_loading"] = sum(manager.loading for manager in managers)
        return values

    def dwpd(self) -> float:
        """Of the drive that wears fastest."""
        return max((v.endurance.dwpd() for v in self.volumes if v.kind == "flash"), default=0.0)

    def _manage(self, manager: VolumeManager) -> None:
        self._loading.run(manager)
        _in_background(manager, self._stopping)

    def _start(self, writers: list[Writer]) -> None:
        self._port.enable()
        self._publish_health()
        self._loading.end_start()
        for kind in KINDS:
            wanted = READERS[kind] * sum(volume.kind == kind for volume in self.volumes)
            for _ in range(min(wanted, MAX_READERS)):
                self._spawn(f"{kind}-reader", functools.partial(serve_loads, kind, self.segments))
        logs = [writer.log for writer in writers]
        self._spawn("syncer", functools.partial(sync_for_flushes, self._port, logs, self._stopping))
        for writer in writers:
            self._spawn("writer", functools.partial(_in_background, writer, self._stopping))

    def _spawn(self, name: str, work: Callable[[], None]) -> None:
        self.threads.append(threading.Thread(target=work, name=name, daemon=True))
        self.threads[-1].start()

    def _publish_health(self) -> None:
        with self._health_lock:
            self._port.set_writable(any(v.writable or v.awaited for v in self._first))

    def _stop(self) -> None:
        self._stopping.set()
        self._loading.end_start()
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
    _native.give_way_to_wakeups()
    worker.run(stopping)


def _check_libraries(settings: Settings) -> None:
    try:
        _native.require_codecs()
    except _native.Failure as error:
        raise TierError(f"the cold tiers need a library: {error}") from error
    if settings.flash and (problem := _native.io_uring_problem()):
        log.warning("each reader has only one read of flash in flight, since %s", problem)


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

    volumes: list[Volume] = []

    def add(kind: Kind, tier: Tier, size: int, dwpd: float | None) -> None:
        volumes.append(Volume(len(volumes), kind, tier, size, segment_bytes(size), dwpd, counters))

    for path, size in settings.flash:
        add("flash", Directory(path, disk), size, settings.dwpd)
    if place := settings.object:
        tier = Directory(place, disk) if isinstance(place, Path) else Bucket(place)
        add("object", tier, settings.object_size, None)
    return volumes
