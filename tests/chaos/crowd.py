"""The processes that make the traffic."""

import json
import select
import subprocess
import sys

from tests.chaos import heap
from tests.chaos.traffic import TENANTS
from tests.support import WAIT_SECONDS

CLIENTS_EACH = 6


class Crowd:
    """On a node's host it reaches that node over shared memory, and the others over TCP."""

    def __init__(self, name, cluster, wrapper, seed):
        self.name, self._seed, self._starts = name, seed, 0
        self._log = cluster.directory / f"{name}.log"
        self.heap = cluster.directory / f"{name}.heap"
        self._command = [
            *wrapper,
            "nice",
            *heap.probed(self.heap),
            sys.executable,
            "-m",
            "tests.chaos.traffic",
        ]
        given = {tenant: cluster.credentials(f"tenants/{tenant}") for tenant in TENANTS}
        self._settings = {
            "address": ",".join(node.address for node in cluster.nodes),
            "credentials": {
                tenant: {"token": one.token, "tls": one.tls and str(one.tls.ca)}
                for tenant, one in given.items()
            },
            "clients": CLIENTS_EACH,
        }

    def start(self):
        self._starts += 1
        settings = self._settings | {"seed": f"{self._seed} {self.name} {self._starts}"}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*self._command, json.dumps(settings)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )
        self.go()
        return self

    def check(self):
        assert self.process.poll() is None, (
            f"{self.name} has ended:\n{self._log.read_text()[-6000:]}"
        )

    def go(self):
        self.check()
        self.process.stdin.write(b"go\n")

    def rest(self):
        """Returns what it has done since the last rest."""
        self.check()
        self.process.stdin.write(b"rest\n")
        assert select.select([self.process.stdout], [], [], WAIT_SECONDS)[0], f"{self.name} hangs"
        if not (line := self.process.stdout.readline()):
            self.process.wait()
        self.check()
        return json.loads(line)

    def kill(self):
        self.process.kill()
        self.process.communicate()
