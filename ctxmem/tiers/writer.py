"""Write-behind: new blocks go from the arena to a log, compressed and encrypted on the way."""

import contextlib
import threading

from ctxmem import _native
from ctxmem.tiers import compression
from ctxmem.tiers.log import Log, Purpose
from ctxmem.tiers.segments import Segments
from ctxmem.tiers.volume import NoRoomError, Volume

IDLE_SECONDS = 1.0


class Writer:
    """One writer thread. A volume has two, so one encodes while the other waits for the disk."""

    def __init__(self, volume: Volume, segments: Segments, setting: compression.Setting) -> None:
        self.log = Log(volume, segments, Purpose.WRITE_BEHIND, setting)
        self._volume, self._port = volume, segments.port

    def run(self, stopping: threading.Event) -> None:
        volume, most = self._volume, (self.log.extent_bytes, _native.MAX_EXTENT_BLOCKS)

        def is_ready() -> bool:
            return stopping.is_set() or (volume.writable and volume.has_room)

        while not stopping.is_set():
            with volume.changed:
                ready = volume.changed.wait_for(is_ready, IDLE_SECONDS)
            batch = self._port.take_dirty(*most, IDLE_SECONDS) if ready else None
            # The log has reported any error.
            with self.log.lock, contextlib.suppress(NoRoomError, OSError):
                if batch is None:
                    self.log.on_idle()
                elif volume.writable:
                    self.log.write_behind(batch)
                else:
                    self._port.put_back(batch)


def sync_for_flushes(port: _native.TierPort, logs: list[Log], stopping: threading.Event) -> None:
    """Syncs the logs for each flush.

    An error needs no handling here: the log counts its lost blocks, which makes the flush return
    False.
    """
    while not stopping.is_set():
        if ticket := port.take_sync(60):
            for log in logs:
                with log.lock, contextlib.suppress(OSError):
                    log.sync()
            port.synced(ticket)
