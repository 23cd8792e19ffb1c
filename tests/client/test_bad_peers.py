"""Clients that break the protocol are told so and dropped, and the node serves the others."""

import contextlib
import socket
import struct

import numpy as np
import pytest

import ctxmem
from ctxmem.types.identity import Identity
from tests.client.common import BLOCK, assert_hits, new_cache, store
from tests.support import WAIT_SECONDS, contents, eventually, new_keys, wire
from tests.support.wire import Code, Type, Wire

SPACE = Identity("by hand", "bfloat16", 4, BLOCK).encode()
KEY = bytes(range(16))

BAD_FRAMES = {
    "another protocol": (b"GET / HTTP/1.1\r\n\r\n", Code.MALFORMED),
    "vast frame": (wire.HEADER.pack(wire.MAGIC, Type.LOOKUP, 2**32 - 1), Code.LIMIT),
    "unknown type": (wire.frame(999), Code.MALFORMED),
    "second hello": (wire.hello(), Code.MALFORMED),
    "fill without a put": (wire.fill(), Code.MALFORMED),
    "empty body": (wire.frame(Type.GET), Code.MALFORMED),
    "vast count": (wire.frame(Type.LOOKUP, wire.text(SPACE) + b"\xff" * 4), Code.MALFORMED),
    "trailing bytes": (wire.frame(Type.LOOKUP, wire.text(SPACE) + bytes(5)), Code.MALFORMED),
    "short namespace": (wire.lookup(SPACE[:-1], KEY), Code.MALFORMED),
    "blocks of no bytes": (wire.get(bytes(4) + SPACE[4:], KEY), Code.LIMIT),
    "a span past the block": (wire.get(SPACE, KEY, 2**32 - 1, 2), Code.MALFORMED),
    "too many keys": (wire.get(SPACE, KEY * 4097), Code.LIMIT),
    "too few sizes": (wire.put(SPACE, KEY * 2, [1]), Code.MALFORMED),
    "size beyond a block": (wire.put(SPACE, KEY, [BLOCK + 1]), Code.MALFORMED),
    "two parents": (wire.put(SPACE, KEY, [1], parents=KEY * 2), Code.MALFORMED),
    "shm over TCP": (wire.frame(Type.SHARE, bytes(5)), Code.MALFORMED),
    "open over TCP": (wire.frame(Type.OPEN, wire.text(SPACE) + bytes(8)), Code.MALFORMED),
    "part of nothing": (wire.frame(Type.PART, struct.pack("<IIQ", 0, 8, 0)), Code.MALFORMED),
    "probe over TCP": (wire.frame(Type.PROBE, struct.pack("<IIQ", 0, 8, 0)), Code.MALFORMED),
}


@pytest.fixture
def node(victim):
    return victim


@pytest.fixture
def cache(node):
    """A bystander, who must still have its blocks afterwards."""
    with ctxmem.connect(node.address, timeout=WAIT_SECONDS) as client:
        cache = new_cache(client, model="by hand")
        keys = store(cache, 1)
        yield cache
        assert_hits(cache, keys)
    node.at_rest()


@pytest.fixture
def peer(node, cache):
    with Wire(node.address) as peer:
        yield peer


@pytest.mark.parametrize("name", BAD_FRAMES)
def test_a_bad_frame_is_refused_and_counted(node, peer, name):
    data, expected = BAD_FRAMES[name]
    before = node.counters()["protocol_errors_total"]
    peer.greet()
    peer.send(data)
    code, message = peer.refusal()
    assert code == expected, message
    assert peer.drain() == 0
    assert node.counters()["protocol_errors_total"] == before + 1


def test_a_request_before_the_hello_is_refused_and_logged(start_node):
    node = start_node()  # of its own, since the log's limit has silenced the shared one
    with Wire(node.address) as peer:
        peer.send(wire.lookup(SPACE, KEY))
        code, message = peer.refusal()
    assert code == Code.MALFORMED
    eventually(lambda: message in node.log())


def test_frames_with_random_damage(node, cache):
    rng, space = np.random.default_rng(5), Identity("damaged", "bfloat16", 4, 64).encode()
    put = wire.put(space, KEY, [64]) + wire.fill() + bytes(64)
    for whole in [put, wire.lookup(space, KEY), wire.get(space, KEY)] * 50:
        data = np.frombuffer(wire.hello() + whole, np.uint8).copy()
        data[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        with Wire(node.address) as peer:
            peer.send(data)
            with contextlib.suppress(OSError):  # the node may have hung up already
                peer.socket.shutdown(socket.SHUT_WR)
            peer.drain()
    assert node.running


def test_a_later_client_is_served_in_our_version(peer):
    assert peer.greet(oldest=1, newest=9, more=b"a later field").version == 1
    peer.send(wire.lookup(SPACE, b""))
    assert peer.expect(Type.PREFIX) == bytes(4)


def test_a_client_with_no_version_in_common_is_told_both_ranges(peer):
    peer.send(wire.hello(oldest=7, newest=9))
    code, message = peer.refusal()
    assert code == Code.VERSION
    assert "7 to 9" in message
    assert "1 to 1" in message


def test_half_a_payload_stores_nothing(node, cache, peer):
    keys = new_keys(2)
    peer.greet()
    peer.send(wire.put(SPACE, keys, [BLOCK, BLOCK]))
    assert peer.expect(Type.PUT_STATE).endswith(bytes([wire.WANTED] * 2))
    peer.send(wire.fill() + contents(keys, BLOCK).tobytes()[: BLOCK // 2])
    peer.socket.shutdown(socket.SHUT_WR)
    assert peer.drain() == 0
    node.at_rest()
    assert not cache.exists(keys).any()


def test_clients_that_stop_reading_or_writing_are_dropped(node, cache):
    keys, before = store(cache, 1), node.counters()["stalled_clients_total"]
    with Wire(node.address) as deaf, Wire(node.address) as mute, Wire(node.address) as idle:
        for peer in (deaf, mute, idle):
            peer.greet()
        deaf.send(wire.get(SPACE, keys.tobytes() * 4096))  # more than sockets can buffer
        deaf.expect(Type.BLOCKS)
        mute.send(wire.put(SPACE, new_keys(1), [BLOCK]))
        mute.expect(Type.PUT_STATE)
        assert_hits(cache, keys)
        eventually(lambda: node.counters()["stalled_clients_total"] == before + 2)
        node.at_rest()
        assert deaf.drain() < 4096 * BLOCK
        assert mute.drain() == 0
        idle.send(wire.lookup(SPACE, keys))
        assert idle.expect(Type.PREFIX) == struct.pack("<I", 1)
