"""A cluster goes from the release to this build and back, one node at a time, under traffic."""

import contextlib
import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from tests.hosts.etcd import PORT, EtcdProcess
from tests.hosts.network import Host, Network
from tests.release.builds import CURRENT, HERE, RELEASED, Build
from tests.release.traffic import SHARED
from tests.support import WAIT_SECONDS, NodeProcess, eventually
from tests.support.trial import Trial

# A round makes six calls, and the client's default timeout is 2 s.
LONGEST_ROUND_SECONDS = 12

Round = dict[str, Any]


class Traffic:
    """traffic.py in a process of its own."""

    def __init__(self, build: Build, host: Host, env: dict[str, str], folder: Path) -> None:
        self._output, self._errors = (folder / f"{build.name}.{end}" for end in ("out", "err"))
        program = [build.python, HERE / "traffic.py", env["CTXMEM_NODE"], build.name]
        with self._output.open("w") as output, self._errors.open("w") as errors:
            self.process = subprocess.Popen(
                [*host.wrapper, "env", *map("=".join, env.items()), *program],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=errors,
            )

    def rounds(self) -> list[Round]:
        assert self.process.poll() is None, self._errors.read_text()
        return [json.loads(line) for line in self._output.read_text().split("\n")[:-1]]

    def wait_for(self, wanted: Callable[[Round], bool]) -> None:
        """Waits for a run of such rounds that is long enough to read each shared conversation."""
        start = len(self.rounds()) + 1

        def done() -> bool:
            latest = self.rounds()[start:][-len(SHARED) :]
            return len(latest) == len(SHARED) and all(map(wanted, latest))

        eventually(done)

    def finish(self) -> list[str]:
        """Returns the names of the flushed conversations that are gone."""
        self.process.communicate(timeout=WAIT_SECONDS)
        assert self.process.returncode == 0, self._errors.read_text()
        return json.loads(self._output.read_text().splitlines()[-1])


def all_is_well(one: Round) -> bool:
    return one["nodes"] == 3 and one["flushed"] and one["hit"] and one["replica_hit"]


def two_nodes_serve(one: Round) -> bool:
    return one["nodes"] == 2 and one["flushed"] and one["replica_hit"]


@pytest.mark.timeout(300)
def test_a_rolling_upgrade_and_rollback(network: Network, tmp_path: Path) -> None:
    """The cluster has TLS, tenants and etcd, with the files that the release wrote for it."""
    etcd_host, *hosts = (network.add_host() for _ in range(4))
    addresses = [f"{host.ip}:7420" for host in hosts]
    trial = Trial.at(tmp_path / "trial")
    where = ("--nodes", ",".join(addresses), "--etcd", f"{etcd_host.ip}:{PORT}")
    RELEASED.run("-m", "ctxmem", "init", trial.directory, *where)

    with contextlib.ExitStack() as stack:
        etcd = EtcdProcess(tmp_path, etcd_host, trial.directory / "etcd/etcd.yaml").start()
        stack.callback(etcd.kill)

        def start(build: Build, place: int) -> NodeProcess:
            folder = trial.directory / f"node{place + 1}"
            flags = ("--config", folder / "ctxmem.toml", "--flash", f"{folder}/flash:1GiB")
            node = NodeProcess(
                folder, flags, None, addresses[place], hosts[place].wrapper, build.python
            )
            stack.callback(node.kill)
            return node.start()

        def versions() -> list[str]:
            report = CURRENT.command("status", env=trial.env("admin"))
            return [node["version"] for node in report["nodes"]]

        nodes = [start(RELEASED, place) for place in range(3)]
        # Each client shares a host with one node, so it uses both shared memory and TCP.
        clients = []
        for build, host in ((RELEASED, hosts[0]), (CURRENT, hosts[1])):
            clients.append(Traffic(build, host, trial.env("tenants/default"), tmp_path))
            stack.callback(clients[-1].process.kill)
            clients[-1].wait_for(all_is_well)

        for build in (CURRENT, RELEASED):
            before = versions()
            for place in range(3):
                assert nodes[place].terminate() == 0
                for client in clients:
                    client.wait_for(two_nodes_serve)
                nodes[place] = start(build, place)
                for client in clients:
                    client.wait_for(all_is_well)
            after = versions()
            assert len(after) == 3 and not set(before) & set(after)

        for client in clients:
            rounds = client.rounds()
            assert max(one["seconds"] for one in rounds) < LONGEST_ROUND_SECONDS
            assert not all(one["hit"] for one in rounds), "no restart was noticed"
            assert client.finish() == []
