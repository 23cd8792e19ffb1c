import pytest

from tests.release.builds import CURRENT, RELEASED


@pytest.fixture(params=[(RELEASED, CURRENT), (CURRENT, RELEASED)], ids=["old-client", "old-node"])
def builds(request):
    """A client's build, and a node's."""
    return request.param
