"""A node that is killed, frozen or cut off costs misses, and never an error or a hang."""

import time

import pytest

import ctxmem
from tests.client.common import (
    BLOCK,
    assert_exact_or_missing,
    assert_hits,
    memory,
    new_cache,
    statuses,
    store,
)
from tests.support import POISON, WAIT_SECONDS, contents, eventually, new_keys
from tests.support.wire import Type


def assert_misses_without_timeouts(client, cache, keys, timeout):
    """25 calls, in the time of a few timeouts."""
    buffer, began = bytearray(len(keys) * BLOCK), time.monotonic()
    for _ in range(5):
        assert cache.lookup(keys) == 0
        assert not cache.exists(keys).any()
        assert statuses(cache.get(keys, buffer)) == {"UNAVAILABLE"}
        assert statuses(cache.submit_put(keys, buffer).result()) == {"UNAVAILABLE"}
        assert client.flush() is False
    assert time.monotonic() - began < 3 * timeout


@pytest.mark.parametrize("call", ["get", "put"])
def test_a_frozen_node_costs_one_timeout(connect, victim, brief, call):
    client = connect(victim, timeout=brief)
    cache, buffer = new_cache(client), client.alloc(64 * BLOCK)
    keys = store(cache, 2)
    victim.freeze()
    began = time.monotonic()
    assert statuses(getattr(cache, call)(new_keys(64), buffer)) == {"UNAVAILABLE"}
    assert time.monotonic() - began < 3 * brief
    assert_misses_without_timeouts(client, cache, keys, brief)
    victim.thaw()
    eventually(lambda: cache.lookup(keys) == 2)
    assert_hits(cache, keys, buffer)
    victim.at_rest()


def test_a_thawed_node_does_not_touch_the_buffer_of_a_get_that_timed_out(connect, victim, brief):
    client = connect(victim, timeout=brief)
    cache, buffer = new_cache(client), memory(client, "alloc", 4 * BLOCK)
    keys = store(cache, 4)
    served = victim.counters()["get_hit_blocks_total"]
    victim.freeze()
    assert not cache.get(keys, buffer).ok.any()
    buffer[:] = POISON
    victim.thaw()
    eventually(lambda: victim.counters()["get_hit_blocks_total"] == served + 4)
    victim.at_rest()
    assert (buffer == POISON).all()
    eventually(lambda: cache.lookup(keys) == 4)
    assert_hits(cache, keys, buffer)


def test_connecting_to_a_frozen_node_times_out(connect, victim, brief):
    victim.freeze()
    with pytest.raises(ctxmem.ConnectError, match=victim.address):
        connect(victim, timeout=brief)


def test_a_killed_node_gives_misses_until_it_is_back(connect, victim, transport, brief):
    client, unaware = connect(victim), connect(victim)
    cache, buffer = new_cache(client), client.alloc(2 * BLOCK)
    keys = store(cache, 2)
    store(new_cache(unaware), 1)
    victim.freeze()
    interrupted = cache.submit_get(keys, buffer)
    victim.kill()
    assert statuses(interrupted.result(WAIT_SECONDS / 2)) == {"UNAVAILABLE"}
    assert_misses_without_timeouts(client, cache, keys, brief)
    early = connect(victim, required=False)
    early_buffer = early.alloc(2 * BLOCK)
    assert early.transport is None

    victim.start()
    store(new_cache(unaware), 1)  # it made no call in the outage, and so loses none
    eventually(lambda: statuses(cache.get(keys, buffer)) == {"MISSING"})
    assert_hits(cache, store(cache, 2), buffer)
    eventually(lambda: early.transport == transport)
    early_cache = new_cache(early)
    assert_hits(early_cache, store(early_cache, 2), early_buffer)


@pytest.mark.parametrize("step", [Type.LOOKUP, Type.GET, Type.PUT, Type.FILL], ids=lambda t: t.name)
def test_a_connection_is_cut_at_each_step(connect, relay, shared_node, step):
    client = connect(relay)
    cache, buffer, fresh = new_cache(client), client.alloc(2 * BLOCK), new_keys(2)
    keys = store(cache, 2)
    buffer[:] = contents(fresh, BLOCK).ravel()
    relay.hold(step)
    if step == Type.LOOKUP:
        pending = cache.submit_lookup(keys)
    elif step == Type.GET:
        pending = cache.submit_get(keys, buffer)
    else:
        pending = cache.submit_put(fresh, buffer)
    relay.wait_for_a_held_frame()
    relay.cut()
    result = pending.result(WAIT_SECONDS / 2)
    assert result == 0 if step == Type.LOOKUP else statuses(result) == {"UNAVAILABLE"}
    eventually(lambda: cache.lookup(keys) == 2)
    shared_node.at_rest()
    assert not assert_exact_or_missing(cache, fresh).any()
    assert_hits(cache, keys, buffer)
