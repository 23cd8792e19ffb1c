"""A real `ctxmem serve` in a process of its own."""

import contextlib
import http.client
import json
import os
import re
import select
import signal
import subprocess

from tests.support.ports import free_port
from tests.support.processes import run_cli, start_cli
from tests.support.waiting import WAIT_SECONDS, eventually
from tests.support.wire import Purpose, Wire

_CRASHES = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGILL, -signal.SIGFPE}


class NodeProcess:
    def __init__(self, directory, flags=(), config=None, address=None, wrapper=(), python=None):
        self.address = address or f"127.0.0.1:{free_port()}"
        self._wrapper, self._python = wrapper, python
        self.process = None
        self.state = directory / "state"
        self._log = directory / "log"
        self._metrics_port = None
        self._flags = ["--state", str(self.state), *map(str, flags)]
        if not any(flag.startswith("--dram") for flag in self._flags):
            self._flags += ["--dram", "64MiB"]
        if config is not None:
            self.config = directory / "ctxmem.toml"
            self.config.write_text(config)
            self._flags += ["--config", str(self.config)]

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    def start(self, stdin=subprocess.DEVNULL):
        """Returns once the node serves. A later start takes the same port."""
        assert not self.running
        self._metrics_port = None
        with self._log.open("a") as log:
            self.process = start_cli(
                *("serve", "--listen", self.address, *self._flags),
                wrapper=self._wrapper,
                python=self._python,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        spoke = select.select([self.process.stdout], [], [], WAIT_SECONDS)[0]
        line = self.process.stdout.readline() if spoke else ""
        ready = re.fullmatch(r"ctxmem ready on (\S+)\n", line)
        assert ready, f"the node did not start: {line!r}\n{self.log()}"
        self.address = ready[1]
        return self

    def status(self):
        done = run_cli("status", "--node", self.address, "--json")
        assert done.returncode == 0, done.stderr
        (node,) = json.loads(done.stdout)["nodes"]
        return node

    def fetch(self, path, token=""):
        """Gets a page from the node's HTTP port, and returns its status and text."""
        if self._metrics_port is None:
            with Wire(self.address) as wire:
                self._metrics_port = wire.greet(
                    token=token.encode(), more=bytes([Purpose.GREETING])
                ).metrics_port
        scraper = http.client.HTTPConnection(
            self.address.rpartition(":")[0], self._metrics_port, timeout=WAIT_SECONDS
        )
        with contextlib.closing(scraper):
            scraper.request("GET", path, headers={"Authorization": f"Bearer {token}"})
            response = scraper.getresponse()
            return response.status, response.read().decode()

    def counters(self):
        """Returns the counters of `status`. It scrapes the metrics, to avoid starting a process."""
        counters = {}
        sample = r'^ctxmem_(\w+)(?:\{(?:tier|reason)="(\w+)"\})? (\S+)$'
        for name, part, value in re.findall(sample, self.fetch("/metrics")[1], re.MULTILINE):
            for figure in (name, f"{name}.{part}") if part else (name,):
                counters[figure] = counters.get(figure, 0) + int(float(value))
        return counters

    def at_rest(self):
        """Waits until nothing is pinned or reserved, and returns the counters of that moment."""

        def resting():
            counters = self.counters()
            return counters["pins"] == counters["dram_reserved_bytes"] == 0 and counters

        return eventually(resting)

    def log(self):
        """Returns all that the node has written to stderr, across restarts."""
        return self._log.read_text()

    def crashed(self):
        return self.process is not None and self.process.poll() in _CRASHES

    def kill(self):
        if self.process is not None:
            self._end(signal.SIGKILL)

    def terminate(self):
        """Sends SIGTERM, waits, and returns the exit status."""
        return self._end(signal.SIGTERM)

    def reload(self):
        """Sends SIGHUP, and returns the log line that reports the reload's result."""
        before = len(self.log())
        self.process.send_signal(signal.SIGHUP)
        return eventually(lambda: re.search(".*reloaded.*", self.log()[before:]))[0]

    def freeze(self):
        """Sends SIGSTOP, and returns once every thread has stopped."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def _end(self, how):
        self.process.send_signal(how)
        status = self.process.wait(WAIT_SECONDS)
        self.process.stdout.close()
        return status
