"""A ctxmem node, started and asked through the command line as a user would."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from bench import system
from ctxmem.workload.speed import MIB, MeasurementError

CTXMEM = str(Path(sysconfig.get_path("scripts")) / "ctxmem")


@dataclass(frozen=True)
class Node:
    address: str
    process: psutil.Process

    def tier(self, name: str) -> dict[str, int]:
        report = subprocess.check_output([CTXMEM, "status", "--node", self.address, "--json"])
        return dict(json.loads(report)["nodes"][0]["tiers"][name])


@contextlib.contextmanager
def start_node(dram: int, *options: str) -> Iterator[Node]:
    argv = [CTXMEM, "serve", "--listen", f"{system.HOST}:0", "--dram", f"{dram // MIB}MiB"]
    with subprocess.Popen([*argv, *options], stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = next((line for line in process.stdout or () if "ready on" in line), None)
            if ready is None:
                raise MeasurementError("ctxmem did not start")
            yield Node(ready.split()[-1], psutil.Process(process.pid))
        finally:
            process.kill()
