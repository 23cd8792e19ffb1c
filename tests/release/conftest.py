import contextlib

import pytest

from tests.hosts.network import Network
from tests.release.builds import CURRENT, RELEASED


@pytest.fixture(params=[(RELEASED, CURRENT), (CURRENT, RELEASED)], ids=["old-client", "old-node"])
def builds(request):
    """A client's build, and a node's."""
    return request.param


@pytest.fixture(scope="package")
def network():
    with contextlib.closing(Network()) as network:
        yield network
