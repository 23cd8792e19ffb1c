"""Each build's client and commands on the other's node, and both in one cluster."""

import contextlib
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import ctxmem
from tests.client import test_packed
from tests.hosts.etcd import EtcdProcess
from tests.hosts.network import run
from tests.release.builds import CURRENT, RELEASED
from tests.security.support import tenants, token
from tests.support import WAIT_SECONDS, eventually, wire
from tests.support.trial import Trial
from tests.support.wire import Type, Wire

NAMES = [f"chat-{number}" for number in range(12)]


@pytest.mark.parametrize("secured", [False, True], ids=["open", "tls"])
def test_every_call_of_a_client(builds, secured, start_node, tmp_path):
    client, server = builds
    trial = Trial(tmp_path / "trial", "--mutual") if secured else None
    config = trial and trial.config(etcd=False)
    node = start_node("--flash", f"{tmp_path}/flash:64MiB", config=config, python=server.python)
    for transport in ("shm", "tcp"):
        env = trial and trial.env("tenants/alpha")
        client.program("every_call", env, address=node.address, transport=transport)


def test_released_clients_survive_the_eviction_of_their_connections(start_node):
    node = start_node(config="max_connections = 12")
    newcomers = (
        "import ctxmem, numpy, sys\n"
        "keys = numpy.zeros((1, 16), numpy.uint8)\n"
        "clients = [ctxmem.connect(sys.argv[1], timeout=60) for _ in range(12)]\n"
        "for client in clients: client.namespace('m', 'u8', 1, 1).lookup(keys)"
    )
    command = [sys.executable, "-c", newcomers, node.address]
    RELEASED.program("crowd", address=node.address, clients=6, command=command)
    assert node.counters()["evicted_connections_total"] >= 6


def test_commands(builds, start_node, tmp_path):
    client, server = builds
    node = start_node("--flash", f"{tmp_path}/flash:64MiB", python=server.python)
    client.program("store", address=node.address, names=["kept", "gone"], flush=True)

    def ask(*words):
        return client.command(*words, "--node", node.address)

    assert ask("status")["nodes"][0]["tiers"]["flash"]["blocks"] == 48
    assert "kept" in str(ask("ls", "--session", "kept"))
    assert "flash" in str(ask("locate", "--session", "kept"))
    assert ask("purge", "--session", "gone") == {"blocks": 24, "failures": [], "missed": []}
    for words in (("session", "pin", "kept", "--for", "1h"), ("top", "--once")):
        client.run("-m", "ctxmem", *words, "--node", node.address)
    assert client.program("whole", address=node.address, names=["kept", "gone"]) == ["kept"]


def test_a_pool_node_in_front_of_the_other_build(builds, start_node, tmp_path):
    front, behind = builds
    backing = start_node("--flash", f"{tmp_path}/flash:64MiB", python=behind.python)
    pool = start_node("--dram", "8MiB", "--demote-to", backing.address, python=front.python)
    CURRENT.program("store", address=pool.address, names=NAMES, flush=True)
    assert RELEASED.program("whole", address=pool.address, names=NAMES) == NAMES
    pool.kill()
    assert RELEASED.program("whole", address=backing.address, names=NAMES) == NAMES


def test_a_mixed_cluster(builds, network, start_node, tmp_path):
    """The first node, which coordinates, is of one build, and the others are of the other."""
    one, other = builds
    etcd = EtcdProcess(tmp_path, network.add_host()).start()

    def add(build):
        host = network.add_host()
        flags = ("--insecure", "--etcd", etcd.url, "--flash", f"{tmp_path}/{host.ip}:256MiB")
        where = {"address": f"{host.ip}:7420", "wrapper": host.wrapper}
        return start_node(*flags, config="lease = 2", python=build.python, **where)

    with contextlib.ExitStack() as stack:
        stack.callback(etcd.kill)
        first, second, third = add(one), add(other), add(other)
        cluster = {"address": first.address, "nodes": 3}
        one.program("store", **cluster, names=NAMES[:6], flush=True, replicas=2)
        other.program("store", **cluster, names=NAMES[6:], flush=True)
        assert all(node.counters()["blocks"] for node in (first, second, third))
        for build in builds:
            assert build.program("whole", **cluster, names=NAMES) == NAMES

        # A purge that misses a node reaches it through etcd.
        CURRENT.program("store", address=third.address, names=["doomed"], flush=True, replicas=2)
        third.kill()
        with pytest.raises(AssertionError, match="each purges as it returns"):
            one.command("purge", "--node", first.address, "--session", "doomed")
        third.start()
        eventually(lambda: first.counters()["cluster_members"] == 3)
        assert other.program("whole", **cluster, names=[*NAMES, "doomed"]) == NAMES

        for node in (first, second):
            assert other.command("drain", "--node", node.address)["state"] == "empty"
        assert one.program("whole", **cluster, names=NAMES) == NAMES


def test_the_ticket_of_a_released_client_on_another_host_is_worthless(network, start_node):
    """A tenant with a process on both hosts poses as the Unix socket, and shows what it is sent."""
    host = network.add_host()
    node = start_node(
        config=tenants(alpha="", beta=""), address=f"{host.ip}:7420", wrapper=host.wrapper
    )
    with Wire(node.address) as beta:
        name = b"\0" + beta.greet(token=token("beta").encode()).shm_socket
    with (
        socket.create_server(name, family=socket.AF_UNIX) as impostor,
        ThreadPoolExecutor() as pool,
    ):
        impostor.settimeout(WAIT_SECONDS)
        victim = pool.submit(
            RELEASED.program, "store", address=node.address, names=["a"], token=token("alpha")
        )
        with Wire(impostor.accept()[0]) as caught:
            hello = wire.frame(Type.HELLO, caught.expect(Type.HELLO))
            show = (
                f"import socket; s = socket.socket(socket.AF_UNIX); s.connect({name!r});"
                f"s.send({hello!r}); print(s.recv(4096))"
            )
            answer = run(*host.wrapper, sys.executable, "-c", show)
        victim.result()
    assert "does not know that token" in answer


def test_packed_blocks_on_a_released_node(start_node, transport):
    with ctxmem.connect(start_node(python=RELEASED.python).address, transport) as client:
        test_packed.test_spans_pages_and_short_blocks(client)
