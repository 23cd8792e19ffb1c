import contextlib

import pytest

import ctxmem
from ctxmem.cli.remote import call
from ctxmem.v1 import control_pb2 as pb
from tests.support import WAIT_SECONDS
from tests.support.conversations import joined, open_cache


@pytest.fixture
def connect():
    with contextlib.ExitStack() as clients:
        yield lambda *nodes, timeout=WAIT_SECONDS, **options: clients.enter_context(
            ctxmem.connect(joined(nodes), timeout=timeout, **options)
        )


@pytest.fixture(scope="session")
def lasting_trio(start_lasting_node):
    return [start_lasting_node() for _ in range(3)]


@pytest.fixture(scope="session")
def lasting_pool(start_lasting_node, lasting_trio):
    return [*lasting_trio, *(start_lasting_node() for _ in range(3))]


def emptied_afterwards(nodes):
    yield [node if node.running else node.start() for node in nodes]
    for node in nodes:
        if node.running:
            node.thaw()
            request = pb.PurgeRequest(selector=pb.Selector(tenant="default"))
            call(node.address, "Purge", request, pb.PurgeResponse)
            call(node.address, "Drain", pb.DrainRequest(action="CANCEL"), pb.DrainResponse)


@pytest.fixture
def trio(lasting_trio):
    """Three empty nodes that know nothing of each other."""
    yield from emptied_afterwards(lasting_trio)


@pytest.fixture
def pool(lasting_pool):
    """Six such nodes, which is too many for a client to ask them all."""
    yield from emptied_afterwards(lasting_pool)


@pytest.fixture
def cache(trio, connect):
    return open_cache(connect(*trio))
