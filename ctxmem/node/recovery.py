"""Takes in the blocks that an earlier process left in the DRAM file, and keeps the file current."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ctxmem import _native
from ctxmem.index.manifest import Origin
from ctxmem.index.tombstones import Tombstones
from ctxmem.threads import background
from ctxmem.tiers.counters import Counters

CHECKPOINT_SECONDS = 2
PAUSE_SECONDS = 0.05

log = logging.getLogger(__name__)


class Recovery:
    def __init__(self, store: _native.Store, counters: Counters) -> None:
        self._native, self._counters = store.recovery(), counters
        self._damaged = self._unrecorded = 0

    def restore(self, tombstones: Tombstones | None) -> None:
        """The cold tiers must be attached by now, and no request may have been served."""
        started = time.monotonic()

        def is_void(space: bytes, session: bytes, salt: bytes, obeyed: int) -> bool:
            return bool(tombstones and tombstones.voids(Origin(space, session, salt, 0), obeyed))

        found = self._native.restore(tombstones.latest if tombstones else 0, is_void)
        if found.was_incomplete:
            log.warning("the DRAM file is damaged or was never completed: a part of it is missing")
        if found.damaged_records:
            self._counters.add("damaged_blocks", found.damaged_records)
            log.warning("the DRAM file is damaged: %d records are lost", found.damaged_records)
        if found.kept or found.dropped:
            log.info(
                "kept %d blocks in DRAM from before the restart and dropped %d, in %.2f s",
                found.kept,
                found.dropped,
                time.monotonic() - started,
            )

    def note_tombstones(self, tombstones: Tombstones) -> None:
        """Says that DRAM obeys all of these, so that a restart spares what is put from now on."""
        self._native.note_tombstone(tombstones.latest)

    @contextmanager
    def running(self, may_write_behind: Callable[[], bool]) -> Iterator[threading.Thread]:
        """Verifies the kept blocks, has the unwritten ones written, and takes checkpoints."""
        stopping = threading.Event()

        def run() -> None:
            due = time.monotonic() + CHECKPOINT_SECONDS
            pause = 0.0
            while not stopping.wait(pause):
                progress = self._native.advance(may_write_behind())
                if progress == _native.Progress.DONE:
                    pause = CHECKPOINT_SECONDS
                else:
                    pause = PAUSE_SECONDS if progress == _native.Progress.WAITING else 0
                if time.monotonic() >= due:
                    due = time.monotonic() + CHECKPOINT_SECONDS
                    self._native.checkpoint(False)
                self._report()

        try:
            with background("recovery", run, stopping) as thread:
                yield thread
        finally:
            self._native.checkpoint(True)
            self._report()

    def _report(self) -> None:
        damaged, unrecorded = self._native.failures()
        if damaged > self._damaged:
            self._counters.add("damaged_blocks", damaged - self._damaged)
            log.warning("the DRAM file is damaged: dropping blocks that fail their checksums")
        if unrecorded > self._unrecorded:
            log.warning("the DRAM file has no room for more records, so a restart will lose blocks")
        self._damaged, self._unrecorded = damaged, unrecorded
