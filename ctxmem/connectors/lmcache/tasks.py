"""Background tasks that announce their results on a file descriptor."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from lmcache.v1.platform import create_event_notifier

from ctxmem.logs import limited

log = limited("ctxmem.requests")

T = TypeVar("T")

_THREADS = 2


class Tasks(Generic[T]):
    """Tasks of one kind. LMCache bounds how many are open, and collects every result."""

    def __init__(self, kind: str) -> None:
        self.errors = 0
        self._kind = kind
        self._threads = ThreadPoolExecutor(_THREADS, f"ctxmem-{kind}")
        self._notifier = create_event_notifier()
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._results: dict[int, T] = {}

    def fileno(self) -> int:
        return int(self._notifier.fileno())

    def submit(self, work: Callable[[], T], failed: T) -> int:
        """Runs `work`. If it raises, the result is `failed`, or LMCache would wait for ever."""
        task = next(self._ids)

        def finish(future: Future[T]) -> None:
            if error := future.exception():
                log.error("a %s failed", self._kind, exc_info=error)
            with self._lock:
                self.errors += error is not None
                self._results[task] = failed if error else future.result()
            self._notifier.notify()

        self._threads.submit(work).add_done_callback(finish)
        return task

    def pop(self, task: int) -> T | None:
        with self._lock:
            return self._results.pop(task, None)

    def pop_all(self) -> dict[int, T]:
        with self._lock:
            results, self._results = self._results, {}
        return results

    def close(self) -> None:
        self._threads.shutdown()
        self._notifier.close()
