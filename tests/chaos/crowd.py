"""The processes that make the traffic."""

import json
import select
import subprocess
import sys
from pathlib import Path

from tests.chaos import heap
from tests.chaos.traffic import TENANTS
from tests.release.builds import RELEASED
from tests.support import WAIT_SECONDS

CLIENTS_EACH = 6
TRAFFIC = "tests.chaos.traffic"
# The checkout goes last on the path, so it supplies the tests and leaves ctxmem to the release.
AS_RELEASED = (
    f"import runpy, sys; sys.path.append({str(Path(__file__).parents[2])!r});"
    f"runpy.run_module({TRAFFIC!r}, run_name='__main__')"
)


class Crowd:
    """On a node's host it reaches that node over shared memory, and the others over TCP."""

    def __init__(self, name, cluster, wrapper, seed, released=False):
        self.name, self.released, self._seed, self._starts = name, released, seed, 0
        self._log = cluster.directory / f"{name}.log"
        self.heap = cluster.directory / f"{name}.heap"
        if released:
            program = [RELEASED.python, "-c", AS_RELEASED]
        else:
            program = [*heap.probed(self.heap), sys.executable, "-m", TRAFFIC]
        self._command = [*wrapper, "nice", *program]
        self._least_sockets = CLIENTS_EACH * len(cluster.nodes) + 1  # with the heap's probe
        self._settings = {
            "address": ",".join(node.address for node in cluster.nodes),
            "credentials": {tenant: cluster.connect_options(tenant) for tenant in TENANTS},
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

    def has_spare_connections(self):
        """A client closes all but one connection to each node, once they have been idle a while."""
        links = Path(f"/proc/{self.process.pid}/fd").iterdir()
        return sum(link.is_socket() for link in links) > self._least_sockets

    def kill(self):
        self.process.kill()
        self.process.communicate()
