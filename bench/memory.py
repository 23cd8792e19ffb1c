"""A node's memory."""

from __future__ import annotations

import threading
from pathlib import Path

from ctxmem.workload.speed import KIB

SAMPLE_SECONDS = 0.02


def private_bytes(pid: int) -> int:
    """Returns the resident memory that is neither shared nor a file's."""
    return _sizes(pid)["RssAnon"]


def _sizes(pid: int) -> dict[str, int]:
    rows = (line.split() for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) * KIB for row in rows if row[-1] == "kB"}


class Peak:
    """Measures a process's peak resident memory, up to the end of the `with` block.

    The arena and clients' buffers are shared memory and must not count, but the kernel's
    high-water mark includes them. The result is the larger of the sampled peak without them, and
    that mark minus their peak.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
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
        sizes = _sizes(self._pid)
        self._shared = max(self._shared, sizes["RssShmem"])
        self.bytes = max(self.bytes, sizes["VmRSS"] - sizes["RssShmem"])
        return sizes["VmHWM"]
