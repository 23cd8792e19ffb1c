"""A real etcd in a process of its own."""

import subprocess
from pathlib import Path

from tests.support import PATIENCE, eventually

ETCD = Path(__file__).parents[2] / ".tools/etcd/bin/etcd"
PORT = 2379


class EtcdProcess:
    def __init__(self, directory, host, config=None):
        assert ETCD.exists(), "install it with: scripts/conda-tool etcd etcd"
        self.url, self.data, self._log = (
            f"http://{host.ip}:{PORT}",
            directory / "data",
            directory / "log",
        )
        flags = [f"--{kind}-client-urls={self.url}" for kind in ("listen", "advertise")]
        flags += [f"--data-dir={self.data}", "--heartbeat-interval=20", "--election-timeout=200"]
        self._command = [*host.wrapper, ETCD, *(["--config-file", config] if config else flags)]

    def start(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)
        eventually(lambda: "serving" in self._log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self._log.read_text()
        return self

    def kill(self):
        self.process.kill()
        self.process.wait(PATIENCE)
