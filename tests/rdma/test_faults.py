"""A transfer that fails ends its own connection and nothing else."""

import os
from pathlib import Path
from random import randbytes

import pytest

import ctxmem
from tests.client.common import BLOCK, assert_exact_or_missing, new_cache, store
from tests.rdma.connection import MALFORMED, OK, TRANSPORT, WANTED, NodeError
from tests.rdma.verbs import REMOTE_WRITE
from tests.support import WAIT_SECONDS
from tests.support.processes import exit_status, forked

FAULTS = {
    "wrong-rkey": lambda segment: segment._replace(rkey=segment.rkey ^ 1),
    "past-the-region": lambda segment: segment._replace(address=segment.address + 1),
}


@pytest.mark.parametrize("operation", ["get", "put"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_segment_ends_only_its_connection(
    shared_node, open_connection, space, fault, operation
):
    faulty, other = open_connection(), open_connection()
    (stored, new), data = space.keys(range(8)), randbytes(4096)
    source = other.register(data)
    assert other.put(space, [stored]) == [WANTED]
    assert other.fill([source.segment()]) == [OK]

    region = faulty.register(bytes(4096))
    assert faulty.get(space, [stored], [region.segment()]) == ([OK], [4096])
    bad = [FAULTS[fault](region.segment())]
    if operation == "put":
        assert faulty.put(space, [new]) == [WANTED]
    with pytest.raises(NodeError) as raised:
        faulty.fill(bad) if operation == "put" else faulty.get(space, [stored], bad)
    assert raised.value.code == TRANSPORT
    assert faulty.closed_by_node()
    shared_node.at_rest()

    assert other.put(space, [stored, new]) == [OK, WANTED]
    assert other.fill([source.segment()]) == [OK, OK]
    for connection in (other, open_connection()):
        target = connection.register(bytes(2 * 4096))
        assert connection.get(space, [stored, new], [target.segment()]) == ([OK] * 2, [4096] * 2)
        assert target.contents() == data * 2


def test_a_target_needs_remote_read_access(connection):
    target = connection.register(bytes(8), access=REMOTE_WRITE)
    with pytest.raises(NodeError) as raised:
        connection.probe(target.segment())
    assert raised.value.code == TRANSPORT


def test_segments_must_cover_misses_too(connection, space):
    target = connection.register(bytes(4095))
    with pytest.raises(NodeError) as raised:
        connection.get(space, space.keys(range(4)), [target.segment()])
    assert raised.value.code == MALFORMED


def test_a_device_whose_calls_all_fail_does_not_kill_the_client(shared_node, transport):
    """As after a NIC's reset. Soft-RoCE cannot be removed while in use, so its file is replaced."""

    def engine():
        with ctxmem.connect(shared_node.address, transport, timeout=WAIT_SECONDS) as client:
            cache = new_cache(client)
            keys = store(cache, 2)
            files = {int(fd.name): fd.resolve() for fd in Path("/proc/self/fd").iterdir()}
            devices = [fd for fd, file in files.items() if file.name.startswith("uverbs")]
            assert devices
            for fd in devices:
                os.dup2(os.open(os.devnull, os.O_RDWR), fd)
            assert_exact_or_missing(cache, keys, client.alloc(2 * BLOCK))

    with forked(engine) as process:
        assert exit_status(process) == 0
