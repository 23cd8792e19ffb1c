"""How clients share a node's max_connections, and how an operator gets in when it is full."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ctxmem
from ctxmem.types.identity import Identity
from tests.client.common import BLOCK, MIB, assert_hits, memory, new_cache, statuses, store
from tests.security.support import tenants, token
from tests.support import assert_blocks, contents, eventually, new_keys, run_cli, wire
from tests.support.relay import Relay
from tests.support.wire import Code, Purpose, Type, Wire

SPACE = Identity("m", "u8", 1, 8, "", "", "").encode()


@pytest.fixture
def dial():
    """`dial(node, purpose, name)` sends a HELLO. Without a purpose, it is the first release's."""
    with contextlib.ExitStack() as stack:

        def dial(node, purpose=None, name=None):
            peer = stack.enter_context(Wire(node.address))
            more = bytes([purpose]) if purpose else b""
            peer.send(wire.hello(more=more, token=token(name).encode() if name else b""))
            return peer

        yield dial


def admitted(peer):
    kind, body = peer.receive()
    assert kind == Type.WELCOME or body[0] == Code.LIMIT
    return peer if kind == Type.WELCOME else None


def occupy(peer):
    """Keeps the connection inside a request, where the node cannot evict it."""
    peer.send(wire.put(SPACE, new_keys(1), [8]))
    peer.expect(Type.PUT_STATE)
    return peer


def is_open(peer):
    with contextlib.suppress(OSError):
        peer.send(wire.lookup(SPACE, b""))
    kind, body = peer.receive()
    assert kind == Type.PREFIX or body[0] == Code.EVICTED
    return kind == Type.PREFIX


def start_small(start_node, limit, more=""):
    return start_node(config=f"max_connections = {limit}\nstall_timeout = 600\n{more}")


def test_a_client_closes_its_extra_connections_once_they_are_idle(connect, node):
    with Relay(node.address) as relay:
        cache = new_cache(connect(relay))
        keys = store(cache, 1)
        relay.hold(Type.GET)
        gets = [cache.submit_get(keys, bytearray(BLOCK)) for _ in range(2)]
        eventually(lambda: node.counters()["connections"] == 2)
        relay.release()
        assert all(get.result().ok.all() for get in gets)
        eventually(lambda: node.counters()["connections"] == 1)
        assert_hits(cache, keys)
    assert node.counters()["evicted_connections_total"] == 0


def test_more_clients_than_connections_are_all_served(connect, start_node, caplog):
    node = start_small(start_node, 4)
    shared = store(new_cache(connect(node), MIB, "crowd"), 8)

    def visit(kind):
        client = connect(node)
        cache, buffer = new_cache(client, MIB, "crowd"), memory(client, kind, 8 * MIB)
        for _ in range(2):
            assert_hits(cache, store(cache, 1), buffer[:MIB])
            assert_hits(cache, shared, buffer)

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(visit, ["alloc", "plain"] * 8))
    assert node.counters()["evicted_connections_total"] >= 13
    assert "lost the node" not in caplog.text


def test_calls_wait_for_the_one_connection_that_the_node_allows(connect, start_node):
    node = start_small(start_node, 1)
    with Relay(node.address) as relay:
        cache = new_cache(connect(relay))
        keys = new_keys(2)
        relay.hold(Type.FILL)
        puts = [cache.submit_put(key, contents(key, BLOCK)) for key in (keys[:1], keys[1:])]
        relay.wait_for_a_held_frame()
        refused = node.counters()["refused_connections_total"]
        eventually(lambda: node.counters()["refused_connections_total"] > refused)
        relay.release()
        assert all(put.result().ok.all() for put in puts)
        assert_hits(cache, keys)


@pytest.mark.parametrize("kind", ["alloc", "plain"])
@pytest.mark.parametrize("step", [Type.LOOKUP, Type.GET, Type.PUT], ids=lambda t: t.name)
def test_a_request_that_crosses_an_eviction_is_sent_again(connect, start_node, dial, step, kind):
    node = start_small(start_node, 1)
    with Relay(node.address) as relay:
        client = connect(relay)
        cache, buffer = new_cache(client), memory(client, kind, 2 * BLOCK)
        keys, more = store(cache, 2), new_keys(2)
        relay.hold(step)
        if step == Type.PUT:
            buffer[:] = contents(more, BLOCK).ravel()
            pending = cache.submit_put(more, buffer)
        else:
            pending = (
                cache.submit_get(keys, buffer) if step == Type.GET else cache.submit_lookup(keys)
            )
        relay.wait_for_a_held_frame()
        eventually(lambda: admitted(dial(node, Purpose.MAIN)))
        relay.release()
        result = pending.result()
        assert result == 2 if step == Type.LOOKUP else result.ok.all()
        if step == Type.GET:
            assert_blocks(keys, buffer, BLOCK)
        assert_hits(cache, more if step == Type.PUT else keys)


@pytest.mark.parametrize("step", [Type.LOOKUP, Type.GET, Type.PUT], ids=lambda t: t.name)
def test_a_reset_that_overtakes_the_eviction_costs_nothing(start_node, transport, caplog, step):
    with (
        Relay(start_small(start_node, 4).address) as relay,
        ctxmem.connect(relay.address, "tcp" if transport == "shm" else transport) as client,
    ):
        cache, buffer = new_cache(client), client.alloc(2 * BLOCK)
        keys, more = store(cache, 2), new_keys(2)
        relay.hold(step)
        pending = {
            Type.LOOKUP: lambda: cache.submit_lookup(keys),
            Type.GET: lambda: cache.submit_get(keys, buffer),
            Type.PUT: lambda: cache.submit_put(more, contents(more, BLOCK)),
        }[step]()
        relay.reset_held()
        result = pending.result()
        assert result == 2 if step == Type.LOOKUP else result.ok.all()
        assert_hits(cache, more if step == Type.PUT else keys)
    assert "lost the node" not in caplog.text


def test_a_node_that_stays_full_costs_one_timeout(connect, start_node, dial, brief, caplog):
    node = start_small(start_node, 1)
    cache = new_cache(connect(node, timeout=brief))
    keys = store(cache, 1)
    hog = occupy(eventually(lambda: admitted(dial(node, Purpose.MAIN))))
    began = time.monotonic()
    for _ in range(10):
        assert statuses(cache.get(keys, np.empty(BLOCK, np.uint8))) == {"UNAVAILABLE"}
    assert time.monotonic() - began < 5 * brief
    assert "max_connections" in caplog.text
    hog.socket.close()
    eventually(lambda: cache.lookup(keys) == 1)


def test_spare_connections_get_half_and_go_first(start_node, dial):
    node = start_small(start_node, 4)
    mains = [admitted(dial(node, Purpose.MAIN))]
    spares = [admitted(dial(node, Purpose.SPARE)) for _ in range(3)]
    assert spares.pop() is None
    mains += [admitted(dial(node, Purpose.MAIN))]
    time.sleep(0.2)  # The node evicts only connections that have been idle for 50 ms.
    mains += [admitted(dial(node, Purpose.MAIN))]
    assert (sum(map(is_open, spares)), sum(map(is_open, mains))) == (1, 3)


def test_the_tenant_with_the_most_connections_loses_one(start_node, dial):
    node = start_small(start_node, 6, tenants(few="", many="max_connections = 6", late=""))
    few = [admitted(dial(node, Purpose.MAIN, "few"))]
    many = [admitted(dial(node, Purpose.MAIN, "many")) for _ in range(5)]
    time.sleep(0.2)  # The node evicts only connections that have been idle for 50 ms.
    few += [admitted(dial(node, Purpose.MAIN, "late"))]
    many = list(filter(is_open, many))
    assert len(many) == 4

    for peer in many:
        occupy(peer)
    time.sleep(0.2)
    assert not admitted(dial(node, Purpose.MAIN, "many"))
    assert all(map(is_open, few))


def test_idle_connections_of_the_first_release_give_way(connect, start_node, dial):
    node = start_small(start_node, 8)
    released = [admitted(dial(node)) for _ in range(8)]
    cache = new_cache(connect(node))
    assert_hits(cache, store(cache, 1))
    assert sum(map(is_open, released)) in (6, 7)  # the client tests its route on a connection too


def test_an_operator_gets_in_when_every_connection_is_busy(start_node, dial):
    node = start_small(start_node, 4)
    for _ in range(4):
        occupy(admitted(dial(node)))
    with pytest.raises(ctxmem.ConnectError, match="max_connections"):
        ctxmem.connect(node.address, timeout=1)
    with contextlib.ExitStack() as strangers:
        for _ in range(100):
            strangers.enter_context(Wire(node.address))
        assert node.status()["counters"]["connections"] <= 4 + 64
        done = run_cli("doctor", "--json", "--node", node.address)
    verdicts = {one["check"]: one["verdict"] for one in json.loads(done.stdout)["findings"]}
    assert [verdicts[check] for check in ("tcp", "shm", "one copy")] == ["ok"] * 3


def test_the_room_for_operators_serves_nobody_else(start_node, dial):
    node = start_small(start_node, 1)
    occupy(admitted(dial(node)))
    greeter = admitted(dial(node, Purpose.GREETING))
    greeter.send(wire.lookup(SPACE, b""))
    assert greeter.refusal() == (Code.MALFORMED, "the connection was opened only to greet")
    for _ in range(8):
        occupy(admitted(dial(node, Purpose.DIAGNOSIS)))
    assert not admitted(dial(node, Purpose.DIAGNOSIS))
