"""These tests run in SGLang's environment: make test-sglang."""

import contextlib
import functools

import pytest

from tests.engines.inside import prepare_process, purge

prepare_process()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """`model(kind, seed)` gives a folder."""
    from tests.engines.sglang.models import save_model

    @functools.cache
    def folder(kind="mha", seed=0):
        return save_model(tmp_path_factory.mktemp("model") / kind, kind, seed)

    return folder


@pytest.fixture(scope="session")
def server():
    """`with server(folder, *flags)`. Servers of different `hash_seed` share no ancestor."""
    from tests.engines.sglang.server import Launcher, Server

    with contextlib.ExitStack() as stack:

        @functools.cache
        def launcher(hash_seed):
            return stack.enter_context(contextlib.closing(Launcher(hash_seed)))

        yield lambda *args, hash_seed=1: Server(launcher(hash_seed), *args)


@pytest.fixture
def backend(shared_node, model):
    """`backend(pool, **server_arguments)` gives the backend that SGLang would make."""
    from tests.engines.sglang.backend import new_backend
    from tests.engines.sglang.on_cpu import replace_kernels

    replace_kernels()
    purge(shared_node)
    with contextlib.ExitStack() as stack:

        def make(pool, **arguments):
            made = new_backend(shared_node, pool, **{"model_path": str(model())} | arguments)
            return stack.enter_context(contextlib.closing(made))

        yield make
