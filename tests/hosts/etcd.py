"""A real etcd in a process of its own."""

import json
import shutil
import subprocess
from pathlib import Path

from tests.support import WAIT_SECONDS, eventually

TOOLS = Path(__file__).parents[2] / ".tools"
# Of each: the server, and the tool that restores a snapshot.
RELEASES = {
    "oldest": ("etcd/bin/etcd", "etcd/bin/etcdctl"),
    "newest": ("etcd-server-forky/usr/bin/etcd", "etcd-server-forky/usr/bin/etcdutl"),
}
PORT = 2379


class EtcdProcess:
    def __init__(self, directory, host, config=None, release="oldest"):
        server, self._restorer = (TOOLS / path for path in RELEASES[release])
        assert server.exists(), "`make test-hosts` installs it"
        self.url, self.data = f"http://{host.ip}:{PORT}", directory / "data"
        self._log, self._snapshot = directory / "log", directory / "snapshot"
        flags = [f"--{kind}-client-urls={self.url}" for kind in ("listen", "advertise")]
        flags += [f"--data-dir={self.data}", "--heartbeat-interval=20", "--election-timeout=200"]
        self._command = [*host.wrapper, server, *(["--config-file", config] if config else flags)]
        self._client = [f"--endpoints={self.url}"]
        if config:  # as `ctxmem init` lays it out
            own = config.parents[1] / "node1"
            self._client = [
                f"--endpoints=https://{host.ip}:{PORT}",
                f"--cacert={config.parent}/ca.pem",
            ]
            self._client += [f"--cert={own}/etcd.pem", f"--key={own}/etcd.key"]

    def start(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)
        eventually(lambda: "serving" in self._log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self._log.read_text()
        return self

    def kill(self):
        self.process.kill()
        self.process.wait(WAIT_SECONDS)

    def ctl(self, *words):
        return _run(TOOLS / RELEASES["oldest"][1], *self._client, *words)

    def keys(self, folder):
        listed = self.ctl("get", "--prefix", "--keys-only", f"/ctxmem/default/{folder}/")
        return {key.rpartition("/")[2] for key in listed.split()}

    def revision(self):
        return json.loads(self.ctl("get", "-w", "json", "none"))["header"]["revision"]

    def save_snapshot(self):
        self.ctl("snapshot", "save", self._snapshot)

    def restore_snapshot(self):
        self.kill()
        shutil.rmtree(self.data)
        _run(self._restorer, "snapshot", "restore", self._snapshot, "--data-dir", self.data)
        self.start()


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=WAIT_SECONDS)
    assert done.returncode == 0, done.stderr
    return done.stdout
