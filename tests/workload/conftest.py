import contextlib

import pytest

from tests.workload.endpoint import Endpoint


@pytest.fixture
def endpoint():
    with contextlib.closing(Endpoint()) as endpoint:
        yield endpoint
