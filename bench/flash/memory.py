"""A node's peak memory."""

from __future__ import annotations

import threading
from pathlib import Path

from ctxmem.workload.speed import KIB

SAMPLE_SECONDS = 0.02


class Peak:
    """Measures a process's peak resident memory, up to the end of the `with` block.

    Clients' shared buffers must not count, but the kernel's high-water mark includes them. The
    result is the larger of the sampled peak without them, and that mark minus their peak.
    """

    def __init__(self, pid: int) -> None:
        self._status = Path(f"/proc/{pid}/status")
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._shared = self.bytes = 0

    def __enter__(self) -> Peak:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        mark = self._sample()
        self.bytes = max(self.bytes, mark - self._shared)

    def _watch(self) -> None:
        while not self._done.wait(SAMPLE_SECONDS):
            self._sample()

    def _sample(self) -> int:
        rows = (line.split() for line in self._status.read_text().splitlines())
        sizes = {row[0].rstrip(":"): int(row[1]) * KIB for row in rows if row[-1] == "kB"}
        self._shared = max(self._shared, sizes["RssShmem"])
        self.bytes = max(self.bytes, sizes["VmRSS"] - sizes["RssShmem"])
        return sizes["VmHWM"]
