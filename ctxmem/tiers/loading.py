"""Takes the volumes into use, each on its own thread, and decides how long the start waits."""

import threading
import time
from collections.abc import Sequence

from ctxmem.errors import Error
from ctxmem.tiers.segment import State
from ctxmem.tiers.segments import Segments
from ctxmem.tiers.volume_manager import VolumeManager

# A volume that takes longer is treated like one that returns after an absence.
LONGEST_WAIT_SECONDS = 10
# Volumes that hold no more than this are loaded before the node serves, since that takes under a
# second. The blocks are estimated from the segments that hold the first SAMPLED_BLOCKS.
FEW_SEGMENTS, FEW_BLOCKS, SAMPLED_BLOCKS = 2_000, 1_200_000, 50_000
POLL_SECONDS = 0.005


class Loading:
    def __init__(
        self, segments: Segments, managers: Sequence[VolumeManager], stopping: threading.Event
    ) -> None:
        self._segments, self._managers, self._stopping = segments, managers, stopping
        self._opened: set[VolumeManager] = set()
        self._paused: set[VolumeManager] = set()
        self._lock = threading.Lock()
        self._refusals: list[Error] = []
        self._may_load, self._started = threading.Event(), threading.Event()

    def run(self, manager: VolumeManager) -> None:
        """A manager's thread calls this first. It returns once the node has started or failed."""
        try:
            manager.open()
            self._opened.add(manager)
            # Every tombstone is known before any block is.
            self._may_load.wait()
            manager.load(self._stopping.is_set)
        except Error as error:
            self._refusals.append(error)
            self._started.wait()
            if not self._stopping.is_set():  # it came too late to stop the start
                manager.refuse(error)
        with self._lock:
            is_last = len(self._paused) + 1 == len(self._managers)
            if is_last and not self._refusals:
                self._forget_unconfigured()
            self._paused.add(manager)
        self._started.wait()

    def _forget_unconfigured(self) -> None:
        """The manifests of a drive that is no longer configured would stay for ever."""
        index = self._segments.index
        configured = {manager.volume.name for manager in self._managers}
        for serial in index.serials():
            indexed = index.segment(serial)
            if indexed and indexed.volume not in configured and not self._stopping.is_set():
                index.remove(serial)

    def wait(self) -> None:
        """Returns once the node should serve. Raises Error if a volume is not ours to use."""
        give_up = time.monotonic() + LONGEST_WAIT_SECONDS
        while not self._refusals and time.monotonic() < give_up:
            if len(self._opened) == len(self._managers):
                self._may_load.set()
                if len(self._paused) == len(self._managers) or self._is_large():
                    break
            time.sleep(POLL_SECONDS)
        if self._refusals:
            raise self._refusals[0]
        for manager in set(self._managers) - self._opened:
            manager.volume.overdue = True

    def end_start(self) -> None:
        self._may_load.set()
        self._started.set()

    def _is_large(self) -> bool:
        segments = self._segments
        if max(len(segments.index), len(segments)) > FEW_SEGMENTS:
            return True
        counters = segments.port.counters()
        blocks = counters["flash_blocks"] + counters["object_blocks"]
        loaded = max(1, len(segments) - segments.count(State.LOADING))
        return blocks > SAMPLED_BLOCKS and blocks * len(segments) / loaded > FEW_BLOCKS
