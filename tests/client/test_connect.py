"""Finding a node, and agreeing with it on a transport and a version."""

import contextlib
import logging
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

import ctxmem
from tests.client.common import assert_hits, new_cache, statuses, store
from tests.support import WAIT_SECONDS, new_keys, wire
from tests.support.wire import Code, Type, Wire


def test_the_transport_is_the_one_asked_for(client, transport):
    assert client.transport == transport


def test_auto_picks_shm_on_one_host_and_says_why(shared_node, caplog):
    with (
        caplog.at_level(logging.INFO, "ctxmem"),
        ctxmem.connect(shared_node.address, timeout=WAIT_SECONDS) as client,
    ):
        assert client.transport == "shm"
    (record,) = (record for record in caplog.records if record.name == "ctxmem")
    assert record.levelno == logging.INFO
    assert "shm" in record.message
    assert "this host" in record.message


def test_a_list_uses_the_nodes_that_answer(shared_node, tiny_node, dead_address, connect):
    keys = store(new_cache(connect(tiny_node), model="listed"), 1)
    addresses = f"{dead_address}, {shared_node.address},{tiny_node.address}"
    with ctxmem.connect(addresses, timeout=WAIT_SECONDS) as client:
        assert client.nodes == sorted([shared_node.address, tiny_node.address])
        assert_hits(new_cache(client, model="listed"), keys)


def test_a_required_node_that_is_absent_is_named(dead_address):
    with pytest.raises(ctxmem.ConnectError, match=dead_address):
        ctxmem.connect(dead_address)


def test_without_a_node_every_call_misses(offline):
    cache, keys, buffer = new_cache(offline, 64), new_keys(2), offline.alloc(128)
    assert offline.transport is None
    assert cache.lookup(keys) == cache.submit_lookup(keys).result() == 0
    assert not cache.exists(keys).any()
    assert statuses(cache.put(keys, buffer)) == {"UNAVAILABLE"}
    assert statuses(cache.submit_get(keys, buffer).result()) == {"UNAVAILABLE"}
    assert offline.flush() is False


@contextlib.contextmanager
def impostor(greeting):
    """A server that answers each connection with these bytes. Gives its address."""

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with Wire(listener.accept()[0]) as peer:
                    peer.socket.recv(4096)  # a hello, or a client's look at what port this is
                    peer.send(greeting)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        pool.submit(serve)
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def test_a_later_node_may_add_to_its_welcome():
    todays_fields = bytes(12)
    with (
        impostor(wire.welcome(more=todays_fields + b"a later field")) as address,
        ctxmem.connect(address, timeout=WAIT_SECONDS) as client,
    ):
        assert client.transport == "tcp"


def test_a_transport_that_cannot_work_is_an_error_not_a_fallback():
    with impostor(wire.welcome()) as address, pytest.raises(ctxmem.ConnectError, match="no shm"):
        ctxmem.connect(address, "shm", timeout=WAIT_SECONDS)


TOO_OLD = wire.frame(Type.ERROR, struct.pack("<H", Code.VERSION) + wire.text(b"versions 7 to 9"))


@pytest.mark.parametrize(
    ("greeting", "message"),
    [
        (TOO_OLD, "versions 7 to 9"),
        (wire.welcome(version=9), "cannot connect"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "not the ctxmem protocol"),
    ],
    ids=["refusal", "unknown version", "another protocol"],
)
def test_a_server_that_we_cannot_talk_to(greeting, message):
    with impostor(greeting) as address, pytest.raises(ctxmem.ConnectError, match=message):
        ctxmem.connect(address, "tcp", timeout=WAIT_SECONDS)
