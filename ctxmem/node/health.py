"""Whether the data plane works. A tier that is down is no fault of it: its blocks miss."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ctxmem import _native
from ctxmem.node import systemd
from ctxmem.threads import background

CHECK_SECONDS = 1
LIVENESS_SECONDS = 5

log = logging.getLogger(__name__)


class Health:
    def __init__(self, server: _native.Server, draining: Callable[[], bool]) -> None:
        self._server, self._draining = server, draining
        self.fault: str | None = None
        self._serving = False

    @property
    def not_ready_reason(self) -> str | None:
        """Says why the node should be given no new work."""
        if not self._serving:
            return "it is starting or stopping"
        return self.fault or ("it is closed by a drain" if self._draining() else None)

    @contextmanager
    def watching(
        self, threads: Sequence[threading.Thread], changed: Callable[[bool], None]
    ) -> Iterator[None]:
        """Feeds systemd's watchdog for as long as requests get through and `threads` live."""
        stopping = threading.Event()

        def run() -> None:
            while not stopping.wait(CHECK_SECONDS):
                fault = self._find_fault(threads)
                if fault is None:
                    systemd.notify("WATCHDOG=1")
                if fault != self.fault:
                    log.error("%s", fault) if fault else log.info("requests get through again")
                    self.fault = fault
                    changed(fault is None)

        self._serving = True
        with background("health", run, stopping):
            try:
                yield
            finally:
                self._serving = False

    def _find_fault(self, threads: Sequence[threading.Thread]) -> str | None:
        if dead := [thread.name for thread in threads if not thread.is_alive()]:
            return f"the {dead[0]} thread has died"
        if not self._server.check_liveness(LIVENESS_SECONDS):
            return f"no worker has reached the store for {LIVENESS_SECONDS} s"
        return None
