import contextlib
import itertools
from pathlib import Path

import pytest

from tests.engines.vllm.harness import Launcher, random_prompt

pytest.register_assert_rewrite("tests.engines.vllm.direct")


def pytest_collection_modifyitems(items):
    # The first test may have to install vLLM and compile its kernels.
    for item in items:
        if item.path.parent == Path(__file__).parent and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(1800))


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    with Launcher(tmp_path_factory.mktemp("vllm")) as launcher:
        yield launcher


@pytest.fixture
def start_engine(launcher):
    """Like `launcher.start`, for engines that last for the test."""
    with contextlib.ExitStack() as engines:
        yield lambda *model, **arguments: engines.enter_context(launcher.start(*model, **arguments))


@pytest.fixture(scope="session")
def uncached(launcher):
    """The tiny Llama with no cache of any kind. Its tokens are the right ones."""
    with launcher.start(enable_prefix_caching=False) as engine:
        yield engine


@pytest.fixture
def new_prompt(request):
    """`new_prompt(length)` gives tokens that no other test has, and the same in every run."""
    numbers = itertools.count()
    return lambda length: random_prompt(length, f"{request.node.name}/{next(numbers)}")
