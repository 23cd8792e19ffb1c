"""The time for which another process holds the GIL, as gil_clock.c adds it up.

The time is exact, not sampled: the preloaded library reads the clock at every take and release. It
is wall time, so it includes the library's own cost, and a holder that waits or is preempted.
"""

from __future__ import annotations

import dataclasses
import struct
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from bench import system
from bench.flash.rig import Rig, require
from ctxmem.workload.speed import Stats

SCRAPES = 200
_TOTALS = struct.Struct("qqq")
# It runs each line that it is sent, and answers with the CPU time that this took.
_INTERPRETER = """
import hashlib, sys, time
data = bytes(16 << 20)
for line in sys.stdin:
    start = time.process_time()
    while time.process_time() < start + 0.3:
        eval(line)
    print(time.process_time() - start, flush=True)
"""


class Held(NamedTuple):
    seconds: float
    cpu_seconds: float

    def since(self, earlier: Held) -> Held:
        return Held(
            self.seconds - earlier.seconds,
            self.cpu_seconds - earlier.cpu_seconds,
        )


class GilClock:
    """Times one process at a time, whose command must start with `wrapper`."""

    def __init__(self, directory: Path) -> None:
        library, self._totals = directory / "gil_clock.so", directory / "gil_clock.totals"
        source = Path(__file__).with_name("gil_clock.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
        self._totals.write_bytes(bytes(_TOTALS.size))
        self.wrapper = "env", f"LD_PRELOAD={library}", f"GIL_CLOCK_FILE={self._totals}"

    def read(self) -> Held:
        wall_ns, cpu_ns, takes = _TOTALS.unpack(self._totals.read_bytes())
        require(takes, "the GIL's clock has seen no take, so it does not work with this Python")
        return Held(wall_ns / 1e9, cpu_ns / 1e9)


def control(rig: Rig) -> Stats:
    """Shows that the clock sees a busy GIL, also in a node, and does not see work without it."""
    clock = GilClock(rig.directory)
    argv = [*clock.wrapper, sys.executable, "-c", _INTERPRETER]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def cpu_seconds_of(expression: str) -> float:
            assert child.stdin and child.stdout
            print(expression, file=child.stdin, flush=True)
            return float(child.stdout.readline())

        def share_of(expression: str) -> float:
            before, seconds = clock.read(), cpu_seconds_of(expression)
            return clock.read().since(before).cpu_seconds / seconds

        cpu_seconds_of("0")  # Once it has answered, its start is over.
        loop, hashing = share_of("sum(range(1000))"), share_of("hashlib.sha256(data)")
    with dataclasses.replace(rig, wrapper=clock.wrapper).start() as node:
        node.counters()
        cpu = system.cpu_clock(node.process)
        before, start = clock.read(), cpu()
        for _ in range(SCRAPES):
            node.counters()
        scrapes = clock.read().since(before).cpu_seconds / (cpu() - start)
    require(0.9 < loop < 1.1, f"the clock saw {loop:.0%} of a Python loop")
    require(hashing < 0.1, f"the clock saw {hashing:.0%} of work that releases the GIL")
    require(0.5 < scrapes < 1.1, f"the clock saw {scrapes:.0%} of a node's scrapes")
    shares = {"python_loop": loop, "hashing": hashing, "scrapes": scrapes}
    return {f"{name}_percent": 100 * share for name, share in shares.items()}
