"""The ticket for the Unix socket is of no use to anyone but the process that was given it."""

import contextlib
import os
import socket

import pytest

import ctxmem
from tests.security.support import connect, tenants, token
from tests.support import WAIT_SECONDS, eventually, new_keys, wire
from tests.support.processes import exit_status, forked
from tests.support.wire import Code, Type, Wire


@pytest.fixture(scope="module")
def node(start_lasting_node):
    return start_lasting_node(config=tenants(alpha="", **{f"t{i}": "" for i in range(1000)}))


def greet(node, name):
    with Wire(node.address) as peer:
        return peer.greet(token=token(name).encode())


@contextlib.contextmanager
def showing(welcome):
    local = socket.socket(socket.AF_UNIX)
    local.connect(b"\0" + welcome.shm_socket)
    with Wire(local) as peer:
        peer.send(wire.hello(token=welcome.shm_ticket))
        yield peer


@pytest.mark.parametrize("name", ["alpha", "peers"])
def test_a_ticket_is_good_for_one_process(node, name):
    welcome = greet(node, name)

    def as_another_process():
        with showing(welcome) as peer:
            assert peer.refusal() == (Code.DENIED, "that ticket is another process's")

    with forked(as_another_process) as thief:
        assert exit_status(thief) == 0
    for _ in range(2):
        with showing(welcome) as peer:
            peer.expect(Type.WELCOME)


def test_a_client_shows_no_ticket_to_a_process_that_did_not_issue_it():
    """The fake node names a socket that a stranger holds, as on a host that the node is not on."""
    name = f"stranger-{os.getpid()}".encode()
    with (
        socket.create_server(b"\0" + name, family=socket.AF_UNIX) as stranger,
        contextlib.ExitStack() as stack,
    ):
        listener = socket.create_server(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"

        def answer():
            with Wire(listener.accept()[0]) as client:
                client.expect(Type.HELLO)
                client.send(wire.welcome(shm_socket=name, shm_ticket=b"secret"))
                client.drain()

        with listener:
            stack.enter_context(forked(answer))
        with pytest.raises(ctxmem.ConnectError, match="not held by the process that answered"):
            ctxmem.connect(address, "shm", token="any", timeout=WAIT_SECONDS)
        with Wire(stranger.accept()[0]) as visitor:
            assert visitor.drain() == 0


def test_a_tenant_has_its_part_of_the_shared_regions(node):
    """Otherwise it could take every mapping that the kernel allows the node."""
    with connect(node, "t1", "shm") as loud, connect(node, "t2", "shm") as quiet:
        buffers = [loud.alloc(4096) for _ in range(40)]
        cache = quiet.namespace("m", "u8", 1, 4096)
        assert cache.put(new_keys(1), quiet.alloc(4096)).ok.all() and buffers
    assert eventually(lambda: "as many shared regions as it may" in node.log())
