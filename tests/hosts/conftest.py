import contextlib
import uuid

import pytest

import ctxmem
from tests.hosts.etcd import EtcdProcess
from tests.hosts.network import Network
from tests.support import WAIT_SECONDS, eventually


@pytest.fixture(scope="session")
def network():
    with contextlib.closing(Network()) as network:
        yield network


@pytest.fixture
def etcd(request, network, tmp_path_factory):
    release = getattr(request, "param", "oldest")
    etcd = EtcdProcess(tmp_path_factory.mktemp("etcd"), network.add_host(), release=release).start()
    yield etcd
    etcd.kill()


@pytest.fixture
def add_node(network, etcd, start_node, tmp_path):
    """Starts a member of the test's cluster, on a host of its own."""

    def add(*flags, flash=False, config=""):
        host = network.add_host()
        flags += ("--flash", f"{tmp_path / uuid.uuid4().hex}:64MiB") * flash
        node = start_node(
            "--insecure", "--etcd", etcd.url, *flags,
            config=f"lease = 2\n{config}", address=f"{host.ip}:7420", wrapper=host.wrapper,
        )  # fmt: skip
        node.host = host
        return node

    return add


@pytest.fixture
def connect():
    """A client that is given one node, and has learnt of `expecting` of them."""

    def connect(node, expecting, timeout=WAIT_SECONDS, **options):
        client = clients.enter_context(ctxmem.connect(node.address, timeout=timeout, **options))
        eventually(lambda: len(client.nodes) == expecting)
        return client

    with contextlib.ExitStack() as clients:
        yield connect
