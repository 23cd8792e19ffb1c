"""The signals that stop a node or reload its settings."""

import logging
import os
import queue
import signal
import threading

log = logging.getLogger(__name__)


class Signals:
    """Until the node has started, SIGTERM and SIGINT end the process at once.

    A start can spend minutes in calls that nothing interrupts. It has taken no put yet, and all
    that it stores is safe against a kill, so there is nothing to wait for.
    """

    def __init__(self) -> None:
        self._starting = True
        self._lock = threading.Lock()
        self._received: queue.SimpleQueue[signal.Signals] = queue.SimpleQueue()
        # Python writes each signal to this pipe, even while the main thread is in native code.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda number, frame: None)
        threading.Thread(target=self._listen, args=[reader], name="signals", daemon=True).start()

    def started(self) -> None:
        with self._lock:
            self._starting = False

    def wait(self) -> signal.Signals:
        return self._received.get()

    def _listen(self, pipe: int) -> None:
        while received := signal.Signals(os.read(pipe, 1)[0]):
            with self._lock:
                if self._starting and received != signal.SIGHUP:
                    log.info("stopped by %s while starting", received.name)
                    os._exit(0)
            self._received.put(received)
