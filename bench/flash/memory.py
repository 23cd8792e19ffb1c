"""A node's peak memory."""

from __future__ import annotations

import threading
from pathlib import Path

from ctxmem.workload.speed import KIB

SAMPLE_SECONDS = 0.02


class Peak:
    """The most that a process has had resident by the end of the `with` block.

    Clients' shared buffers are left out, which the kernel's high-water mark cannot do. So this
    samples, and takes the mark less the most that was shared where that is higher.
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
