import contextlib

import pytest

import ctxmem
from tests.fabric.hosts import Host
from tests.support import WAIT_SECONDS


@pytest.fixture
def here(tmp_path, monkeypatch):
    """The host of the test's own process. It starts with no NIC."""
    host = Host(tmp_path / "client")
    monkeypatch.setenv("FAKE_VERBS", str(host.nics))
    return host


@pytest.fixture
def there(tmp_path):
    return Host(tmp_path / "node")


@pytest.fixture
def serve(start_node, here, there, monkeypatch):
    """Starts a node on the other host."""

    def serve(config=None):
        with monkeypatch.context() as its_own:
            its_own.setenv("FAKE_VERBS", str(there.nics))
            return start_node(config=config)

    return serve


@pytest.fixture
def connect(here):
    with contextlib.ExitStack() as clients:
        yield lambda node, transport="rdma", **options: clients.enter_context(
            ctxmem.connect(node.address, transport, timeout=WAIT_SECONDS, **options)
        )
