"""Deadlines, and what a request may still do when it reaches the node after its call is over."""

import time

import pytest

from tests.client.common import (
    BLOCK,
    KINDS,
    assert_exact_or_missing,
    assert_hits,
    memory,
    new_cache,
    statuses,
    store,
)
from tests.support import POISON, WAIT_SECONDS, assert_blocks, contents, eventually, new_keys
from tests.support.wire import Type

# Memory that is reached directly meets both ways of giving up.
CASES = [("timeout", "alloc"), *(("deadline", kind) for kind in KINDS)]
STATUS = {"timeout": "UNAVAILABLE", "deadline": "DEADLINE"}


def limits(limit, seconds):
    """A client's timeout and a call's deadline."""
    return (seconds, None) if limit == "timeout" else (WAIT_SECONDS, seconds)


@pytest.mark.parametrize(("limit", "kind"), CASES)
def test_a_late_get_does_not_touch_the_buffer(connect, relay, brief, limit, kind):
    timeout, deadline = limits(limit, brief)
    client = connect(relay, timeout=timeout)
    cache, whole = new_cache(client), memory(client, kind, 4 * BLOCK)
    keys = store(cache, 4)
    assert_hits(cache, keys, whole)
    before, target, after = whole[:100], whole[100:][: 2 * BLOCK], whole[100 + 2 * BLOCK :]
    neighbours = before.tobytes(), after.tobytes()

    relay.hold(Type.GET)
    assert statuses(cache.get(keys[2:], target, deadline=deadline)) == {STATUS[limit]}
    target[:] = POISON
    relay.release_late()
    assert (target == POISON).all()
    assert (before.tobytes(), after.tobytes()) == neighbours

    eventually(lambda: cache.lookup(keys) == 4)
    assert_hits(cache, keys, whole)
    again = new_cache(client)
    assert again.put(keys, whole).ok.all()
    assert_hits(again, keys)


@pytest.mark.parametrize(("limit", "kind"), CASES)
def test_a_late_put_stores_nothing_written_afterwards(
    connect, relay, shared_node, brief, limit, kind
):
    timeout, deadline = limits(limit, brief)
    client = connect(relay, timeout=timeout)
    cache, buffer, keys = new_cache(client), memory(client, kind, 2 * BLOCK), new_keys(2)
    marker = store(cache, 1)
    buffer[:] = contents(keys, BLOCK).ravel()

    relay.hold(Type.FILL)
    assert statuses(cache.put(keys, buffer, deadline=deadline)) == {STATUS[limit]}
    assert_blocks(keys, buffer, BLOCK)
    buffer[:] = POISON
    relay.release_late()
    shared_node.at_rest()

    eventually(lambda: cache.lookup(marker) == 1)
    assert_exact_or_missing(cache, keys)


def test_a_deadline_ends_queued_calls_and_leaves_the_node_in_use(connect, relay):
    cache = new_cache(connect(relay), 64)
    keys = store(cache, 1)
    relay.hold(Type.GET)
    ahead = [cache.submit_get(keys, bytearray(64)) for _ in range(40)]
    queued = cache.submit_get(keys, bytearray(64), deadline=0.05)
    assert statuses(queued.result(WAIT_SECONDS / 2)) == {"DEADLINE"}
    relay.release()
    assert all(get.result().ok.all() for get in ahead)


def test_a_deadline_ends_a_lookup(connect, relay):
    cache = new_cache(connect(relay), 64)
    keys = store(cache, 1)
    relay.hold(Type.LOOKUP)
    began = time.monotonic()
    assert cache.lookup(keys, deadline=0.05) == 0
    assert time.monotonic() - began < WAIT_SECONDS / 2
    relay.release()
    assert cache.lookup(keys, deadline=WAIT_SECONDS) == 1


@pytest.mark.parametrize("deadline", [0, -1])
def test_a_deadline_that_has_passed_is_a_miss(cache, deadline):
    keys, buffer = store(cache, 1), bytearray(BLOCK)
    assert cache.lookup(keys, deadline=deadline) == 0
    assert statuses(cache.get(keys, buffer, deadline=deadline)) == {"DEADLINE"}
    assert statuses(cache.put(new_keys(1), buffer, deadline=deadline)) == {"DEADLINE"}
    assert_hits(cache, keys)
