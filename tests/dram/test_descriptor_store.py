"""DRAM in systemd's descriptor store. tests/systemd has the same under a real systemd."""

import contextlib
import os
import socket

import pytest

from tests.dram.support import cache_on, found
from tests.support import WAIT_SECONDS, NodeProcess
from tests.tiers.support import put

# It moves its standard input to descriptor 3, where systemd would pass the stored one.
PASS_DESCRIPTOR = 'exec 3<&0 </dev/null env LISTEN_PID=$$ LISTEN_FDS=1 LISTEN_FDNAMES=dram "$@"'


class Manager:
    """Keeps at most one descriptor, as systemd does for our unit, and passes it to each start."""

    def __init__(self, directory, listener):
        self._directory, self._listener = directory, listener
        self.node = self.stored = None

    def restart(self, *flags, store="1"):
        if self.node:
            self.node.kill()
        wrapper = ["env", f"NOTIFY_SOCKET={self._listener.getsockname()}", f"FDSTORE={store}"]
        wrapper += ["sh", "-c", PASS_DESCRIPTOR, "-"] if self.stored else []
        self.node = NodeProcess(self._directory, flags, wrapper=wrapper)
        self.node.start(**{"stdin": self.stored} if self.stored else {})
        while b"READY=1" not in (lines := self._receive()):
            if b"FDSTOREREMOVE=1" in lines:
                os.close(self.stored)
                self.stored = None
        return self.node

    def _receive(self):
        message, descriptors, _, _ = socket.recv_fds(self._listener, 4096, 1)
        lines = message.split(b"\n")
        if descriptors:
            assert {b"FDSTORE=1", b"FDNAME=dram"} <= set(lines)
            assert self.stored is None, "the store is full"
            (self.stored,) = descriptors
        return lines

    def close(self):
        self.node.kill()
        if self.stored:
            os.close(self.stored)


@pytest.fixture
def manager(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unit")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(str(directory / "notify"))
        listener.settimeout(WAIT_SECONDS)
        with contextlib.closing(Manager(directory, listener)) as manager:
            yield manager


def put_on(node):
    with cache_on(node) as cache:
        return put(cache, 8)


def test_dram_survives_with_no_setting(manager):
    keys = put_on(manager.restart())
    for _ in range(2):
        assert found(manager.restart(), keys).all()
    assert os.fstat(manager.stored).st_mode & 0o777 == 0o600
    with pytest.raises(PermissionError):
        os.ftruncate(manager.stored, 0)


def test_another_size_replaces_the_stored_file(manager):
    old = put_on(manager.restart("--dram", "8MiB"))
    node = manager.restart("--dram", "16MiB")
    assert "discarding the DRAM that systemd has kept: it was made for another size" in node.log()
    assert not found(node, old).any()
    new = put_on(node)
    assert found(manager.restart("--dram", "16MiB"), new).all()


def test_a_named_file_frees_the_stored_one(manager, dram_file):
    manager.restart()
    assert manager.stored
    manager.restart("--dram", "8MiB", "--dram-file", dram_file)
    assert not manager.stored


def test_a_unit_without_a_store_is_sent_nothing(manager):
    manager.restart(store="0")
    assert not manager.stored
