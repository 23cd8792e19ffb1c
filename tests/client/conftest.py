import contextlib
import socket

import pytest

import ctxmem
from tests.client.common import TINY_BYTES, new_cache
from tests.support import WAIT_SECONDS
from tests.support.relay import Relay


@pytest.fixture
def connect(transport):
    """Clients of the transport under test, closed afterwards. By default they do not time out."""
    with contextlib.ExitStack() as clients:
        yield lambda node, timeout=WAIT_SECONDS, **options: clients.enter_context(
            ctxmem.connect(node.address, transport, timeout=timeout, **options)
        )


@pytest.fixture
def client(connect, shared_node):
    return connect(shared_node)


@pytest.fixture
def cache(client):
    return new_cache(client)


@pytest.fixture
def brief(transport):
    """A timeout for tests to run into, which a working node still meets. RDMA is emulated."""
    return 3.0 if transport == "rdma" else 1.0


@pytest.fixture
def relay(connect, shared_node):
    """It ends before the clients do, so that none of them waits for a held frame."""
    with Relay(shared_node.address) as relay:
        yield relay


@pytest.fixture(scope="session")
def tiny_node(start_lasting_node):
    """Under LRU, so that what it evicts does not depend on the tests before."""
    return start_lasting_node("--dram", f"{TINY_BYTES >> 20}MiB", "--policy", "lru")


@pytest.fixture(scope="session")
def lasting_victim(start_lasting_node):
    return start_lasting_node(config="stall_timeout = 3")


@pytest.fixture
def victim(lasting_victim):
    """A node to kill, freeze or stall. It may hold earlier tests' blocks."""
    yield lasting_victim if lasting_victim.running else lasting_victim.start()
    lasting_victim.thaw()


@pytest.fixture
def dead_address():
    """A port that refuses connections, and that nothing else can take."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@pytest.fixture
def offline(dead_address):
    """A client that has never seen a node."""
    with ctxmem.connect(dead_address, required=False) as client:
        yield client
