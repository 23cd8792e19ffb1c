"""One node of a list fails, and the others go on."""

import os

import numpy as np

from ctxmem import Status
from tests.support import POISON, assert_blocks, contents, eventually, new_keys
from tests.support.conversations import BLOCK, converse, count_whole, is_whole, open_cache, put
from tests.support.processes import exit_status, forked
from tests.support.relay import Relay
from tests.support.wire import Type


def test_a_get_turns_to_the_other_replica(trio, connect, transport):
    with Relay(trio[0].address) as relay:
        client = connect(relay, trio[1], transport=transport, timeout=0.5, replicas=2)
        cache = open_cache(client)
        keys = put(cache, new_keys(512))
        buffer = client.alloc(512 * BLOCK)
        relay.hold(Type.GET)
        assert cache.get(keys, buffer).ok.all()
        assert_blocks(keys, buffer, BLOCK)
        buffer[:] = POISON
        relay.release_late()
        assert (buffer == POISON).all()


def test_a_put_turns_to_another_node(trio, connect, transport):
    put(open_cache(connect(trio[1])), new_keys(1))  # so that the other is the emptier
    with Relay(trio[0].address) as relay:
        cache = open_cache(connect(relay, trio[1], transport=transport, timeout=0.5))
        relay.hold(Type.PUT)
        keys = put(cache, new_keys(200))
        relay.wait_for_a_held_frame()
    assert is_whole(open_cache(connect(trio[1])), keys)


def test_a_put_does_not_choose_again_a_node_that_failed_it_and_is_back(trio, connect, transport):
    put(open_cache(connect(trio[1])), new_keys(1))  # so that the other is the emptier
    keys = new_keys(200)
    with Relay(trio[0].address) as relay:
        cache = open_cache(connect(relay, trio[1], transport=transport))
        relay.hold(Type.PUT)
        pending = cache.submit_put(keys, contents(keys, BLOCK))
        relay.wait_for_a_held_frame()
        relay.cut()
        assert pending.result().ok.all()
    assert is_whole(open_cache(connect(trio[1])), keys)


def test_a_deadline_keeps_the_answers_of_the_other_nodes(trio, connect):
    keys = put(open_cache(connect(trio[0])), new_keys(5))
    cache = open_cache(connect(*trio, timeout=2))
    trio[1].freeze()
    assert cache.lookup(keys, deadline=0.3) == 5
    trio[1].thaw()


def test_with_every_node_gone_calls_miss_and_then_recover(trio, connect):
    client = connect(*trio[:2])
    cache, keys = open_cache(client), new_keys(2)
    for node in trio[:2]:
        node.kill()
    assert set(cache.put(keys, contents(keys, BLOCK)).status) == {Status.UNAVAILABLE}
    assert set(cache.get(keys, np.empty(2 * BLOCK, np.uint8)).status) == {Status.UNAVAILABLE}
    assert client.nodes == []
    trio[1].start()
    eventually(lambda: client.nodes == [trio[1].address])
    assert is_whole(cache, put(cache, keys))


def test_a_flush_covers_every_node_that_took_a_put(start_node, connect, tmp_path):
    nodes = [start_node("--flash", f"{tmp_path}/{name}:64MiB") for name in "ab"]
    client = connect(*nodes)
    cache = open_cache(client)
    chains = converse(cache, 10)
    assert client.flush()
    for node in nodes:
        node.kill()
        node.start()
    assert count_whole(open_cache(connect(*nodes)), chains) == 10

    eventually(lambda: count_whole(cache, chains) == 10)
    converse(cache, 10, seed=2)
    nodes[0].kill()
    assert not client.flush()
    assert not client.flush()
    put(cache, new_keys(3))
    assert client.flush()


def test_a_forked_child_finds_every_node(trio, cache):
    chains = converse(cache, 9)

    def read():
        os._exit(9 - count_whole(cache, chains))

    with forked(read) as child:
        assert exit_status(child) == 0


def test_a_call_that_outlives_its_client_holds_no_connection(trio, connect):
    client = connect(*trio)
    cache = open_cache(client)
    keys = put(cache, new_keys(4))
    pending = cache.submit_get(keys, np.empty(4 * BLOCK, np.uint8))
    pending.result()
    client.close()
    eventually(lambda: not any(node.counters()["connections"] for node in trio))
    assert pending.result().ok.all()
