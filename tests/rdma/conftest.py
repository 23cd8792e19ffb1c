import contextlib

import pytest

import ctxmem
from tests.rdma.encoding import Space
from tests.rdma.lane import Lane


@pytest.fixture
def open_lane(shared_node):
    with contextlib.ExitStack() as lanes:
        yield lambda: lanes.enter_context(contextlib.closing(Lane(shared_node.address)))


@pytest.fixture
def lane(open_lane):
    return open_lane()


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
