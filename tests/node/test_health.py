"""The probes, and what the node tells systemd."""

import contextlib
import ctypes
import os
import socket
import threading
from pathlib import Path

import pytest

import ctxmem
from ctxmem.node import health
from ctxmem.node.config import load_config
from tests.support import WAIT_SECONDS, eventually, run_cli
from tests.tiers.support import Rig, get, namespace, put

SEIZE, INTERRUPT, DETACH, ALL_CHILDREN = 0x4206, 0x4207, 17, 0x40000000


@pytest.fixture
def manager(monkeypatch):
    """Stands where systemd would listen."""
    name = f"ctxmem-test-{os.urandom(8).hex()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"\0{name}")
        listener.settimeout(WAIT_SECONDS)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
        yield listener


def next_news(manager):
    while (message := manager.recv(4096).decode()) == "WATCHDOG=1":
        pass
    return dict(line.split("=", 1) for line in message.split("\n"))


def pending(manager):
    messages = []
    manager.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            messages.append(manager.recv(4096))
    manager.settimeout(WAIT_SECONDS)
    return messages


@contextlib.contextmanager
def workers_stopped(node):
    """The node's Python threads run on."""
    ptrace = ctypes.CDLL(None).ptrace

    def all_workers():
        count, tasks = node.counters()["workers"], Path(f"/proc/{node.process.pid}/task")
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a thread has ended
            names = {int(task.name): (task / "comm").read_text() for task in tasks.iterdir()}
            workers = [task for task, name in names.items() if name == "ctxmem-worker\n"]
            return len(workers) == count and workers

    workers = eventually(all_workers)
    for worker in workers:
        assert ptrace(SEIZE, worker, None, None) == ptrace(INTERRUPT, worker, None, None) == 0
        os.waitpid(worker, ALL_CHILDREN)
    try:
        yield
    finally:
        for worker in workers:
            ptrace(DETACH, worker, None, None)


def test_systemd_hears_of_the_start_each_reload_and_the_stop(manager, start_node):
    node = start_node(config="drain_timeout = 100")
    assert next_news(manager) == {"READY": "1", "STATUS": f"Serving on {node.address}"}
    node.config.write_text("nonsense = 1")
    assert "not reloaded" in node.reload()
    assert next_news(manager) == {"RELOADING": "1"}
    assert "the last reload failed" in next_news(manager)["STATUS"]
    assert node.terminate() == 0
    stopping = next_news(manager)
    assert stopping["STOPPING"] == "1"
    assert int(stopping["EXTEND_TIMEOUT_USEC"]) > 100e6


def test_stuck_workers_starve_the_watchdog_and_fail_the_probes(manager, start_node):
    node = start_node()
    eventually(lambda: b"WATCHDOG=1" in pending(manager))
    assert node.fetch("/healthz") == node.fetch("/readyz") == (200, "ok\n")
    with workers_stopped(node):
        pending(manager)
        eventually(lambda: node.counters()["data_plane_failing"])
        assert len(pending(manager)) <= 1  # of the time before, where it would be five
        assert node.fetch("/healthz")[0] == node.fetch("/readyz")[0] == 503
        assert "no worker" in node.fetch("/healthz")[1]
    assert manager.recv(4096) == b"WATCHDOG=1"
    eventually(lambda: node.fetch("/healthz")[0] == 200)
    with ctxmem.connect(node.address) as client:
        assert get(namespace(client), put(namespace(client), 1)).all()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_dead_thread_is_a_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(health, "CHECK_SECONDS", 0.01)
    doomed = threading.Event()
    monkeypatch.setattr("ctxmem.tiers.cold.sync_for_flushes", lambda *_: doomed.wait() / 0)
    rig = Rig(tmp_path).start()
    assert not rig["data_plane_failing"]
    doomed.set()
    eventually(lambda: rig["data_plane_failing"])
    rig.stop()


def test_a_drained_node_is_healthy_and_not_ready(node, shared_node):
    assert run_cli("drain", "--node", node.address, "--to", shared_node.address).returncode == 0
    assert (node.fetch("/healthz")[0], node.counters()["draining"]) == (200, 1)
    assert node.fetch("/readyz") == (503, "it is closed by a drain\n")
    assert node.fetch("/other")[0] == 404


def test_probes_need_no_token(start_node):
    node = start_node(config=f'[tenants.a]\ntoken_sha256 = "{"0" * 64}"')
    node._metrics_port = int(node.log().split("metrics on port ")[1].split('"')[0])
    assert [node.fetch(path)[0] for path in ("/healthz", "/readyz", "/metrics")] == [200, 200, 401]


def test_a_credential_takes_the_place_of_its_setting(tmp_path, monkeypatch):
    (tmp_path / "node.toml").write_text('key_file = "other"\n[tls]\ncert = "node.pem"')
    for name in ("tls.key", "key_file"):
        (tmp_path / name).touch()
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    config = load_config(tmp_path / "node.toml")
    assert (config.tls.key, config.key_path) == (tmp_path / "tls.key", tmp_path / "key_file")
    assert config.etcd_tls is None
