import contextlib

import pytest

import ctxmem
from tests.rdma.connection import Connection
from tests.rdma.encoding import Space


@pytest.fixture
def open_connection(shared_node):
    with contextlib.ExitStack() as connections:
        yield lambda: connections.enter_context(contextlib.closing(Connection(shared_node.address)))


@pytest.fixture
def connection(open_connection):
    return open_connection()


@pytest.fixture
def space(request):
    """A namespace of the test's own, with every field set."""
    return Space(4096, 4, request.node.nodeid, "bfloat16", "layers", "1/2", "größe")


@pytest.fixture
def client(shared_node):
    with ctxmem.connect(shared_node.address, transport="rdma", timeout=30) as client:
        yield client


@pytest.fixture
def cache(client, space):
    return client.namespace(**space._asdict())
