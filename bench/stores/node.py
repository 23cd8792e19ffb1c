"""A ctxmem node, started through the command line and queried as a user would."""

from __future__ import annotations

import contextlib
import functools
import http.client
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import psutil

from bench import system
from ctxmem.cli.remote import call
from ctxmem.v1 import control_pb2 as pb
from ctxmem.workload.speed import MIB, MeasurementError

CTXMEM = [sys.executable, "-m", "ctxmem"]
POLL_SECONDS, STATUS_SECONDS = 0.1, 60


@dataclass(frozen=True)
class Node:
    address: str
    process: psutil.Process

    def tier(self, name: str) -> dict[str, int]:
        return dict(self._status()["tiers"][name])

    def counters(self) -> dict[str, float]:
        url = urlsplit(self._metrics_url)
        with contextlib.closing(http.client.HTTPConnection(url.netloc, timeout=30)) as connection:
            connection.request("GET", url.path)
            lines = connection.getresponse().read().decode().splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if line.startswith("ctxmem_"))
        return {name.removeprefix("ctxmem_"): float(value) for name, value in samples}

    def await_drives(self) -> dict[str, int]:
        """Waits until every drive is loaded, and returns the counters of that moment.

        It asks from this process, since starting a command would take a core from the node.
        """
        while True:
            request = pb.GetStatusRequest()
            status = call(self.address, "GetStatus", request, pb.NodeStatus, STATUS_SECONDS)
            if not status.counters.get("flash_volumes_loading", 0):
                return dict(status.counters)
            time.sleep(POLL_SECONDS)

    def stop(self) -> None:
        """A clean shutdown, which drains and seals."""
        self.process.terminate()
        self.process.wait()

    @functools.cached_property
    def _metrics_url(self) -> str:
        return str(self._status()["metrics_url"])

    def _status(self) -> Any:
        report = subprocess.check_output([*CTXMEM, "status", "--node", self.address, "--json"])
        return next(one for one in json.loads(report)["nodes"] if one["address"] == self.address)


@contextlib.contextmanager
def start_node(
    dram: int,
    *options: str,
    host: str = system.HOST,
    wrapper: Sequence[str] = (),
    await_drives: bool = True,
) -> Iterator[Node]:
    argv = [*wrapper, *CTXMEM, "serve", "--listen", f"{host}:0", "--dram", f"{dram // MIB}MiB"]
    with subprocess.Popen([*argv, *options], stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = next((line for line in process.stdout or () if "ready on" in line), None)
            if ready is None:
                raise MeasurementError("ctxmem did not start")
            node = Node(ready.split()[-1], psutil.Process(process.pid))
            if await_drives and "--flash" in options:
                node.await_drives()
            yield node
        finally:
            process.kill()
