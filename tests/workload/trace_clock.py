"""Puts a live replay and its node on the trace's clock, so that a busy machine changes no hit.

The policy ranks chains by their age and by the order of their requests. On the real clock, both
depend on how the machine schedules the replay's threads.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from ctxmem import _native
from ctxmem.cli import main


class TraceClock:
    """Stands in for the `time` module. Only `sleep` moves it."""

    perf_counter = staticmethod(time.perf_counter)  # loads are still timed for real

    def __init__(self, path):
        self._now_ms = np.memmap(path, np.uint64, "w+", shape=1)
        self._now_ms[0] = 1  # where the simulator's clock starts
        self.node_wrapper = sys.executable, "-m", __name__, path

    def monotonic(self):
        return int(self._now_ms[0]) / 1000

    def sleep(self, seconds):
        self._now_ms[0] += round(seconds * 1000)


class OneTurnAtATime(ThreadPoolExecutor):
    def submit(self, *call):
        future = super().submit(*call)
        wait([future])
        return future


# As `node_wrapper`, this module runs the `ctxmem serve` that follows it, on the clock's file.
if __name__ == "__main__":

    class Store(_native.Store):
        def __init__(self, *args, **options):
            super().__init__(*args, **options, now_ms=np.memmap(sys.argv[1], np.uint64, "r"))

    _native.Store = Store
    main(sys.argv[sys.argv.index("serve") :])
