"""Calls that run in the background."""

import gc
import mmap

import numpy as np
import pytest

from ctxmem import Pages
from tests.client.common import BLOCK, MIB, assert_hits, new_cache, statuses, store
from tests.support import POISON, WAIT_SECONDS, assert_blocks, contents, eventually, new_keys
from tests.support.wire import Type

# Blocks that fill more windows than a client has connections. Only SHORT bytes of each are stored.
MANY, SHORT = 256, 64


def sparse_buffer():
    """Costs only the pages that are touched, where NumPy would ask for huge ones."""
    return np.frombuffer(mmap.mmap(-1, MANY * MIB), np.uint8).reshape(MANY, MIB)


def put_short_blocks(cache, keys):
    buffer = sparse_buffer()
    buffer[:, :SHORT] = contents(keys, SHORT)
    return cache.submit_put(keys, buffer, sizes=[SHORT] * len(keys))


def test_submitted_calls_give_what_blocking_ones_do(client, cache):
    keys, buffer = new_keys(3), client.alloc(3 * BLOCK)
    assert cache.submit_put(keys[:2], contents(keys, BLOCK)).result().ok.all()
    assert cache.submit_lookup(keys).result() == 2
    pending = cache.submit_get(keys, buffer)
    eventually(pending.done)
    pending.cancel()
    assert pending.result(timeout=0).ok.tolist() == [True, True, False]
    assert_blocks(keys[:2], buffer, BLOCK)


def test_waiting_for_a_result_can_time_out_and_be_tried_again(connect, relay):
    cache, buffer = new_cache(connect(relay)), bytearray(BLOCK)
    keys = store(cache, 1)
    relay.hold(Type.GET)
    pending = cache.submit_get(keys, buffer)
    with pytest.raises(TimeoutError):
        pending.result(timeout=0.01)
    assert not pending.done()
    relay.release()
    assert pending.result().ok.all()
    assert_blocks(keys, buffer, BLOCK)


def test_a_lookup_does_not_wait_behind_transfers(connect, relay):
    cache = new_cache(connect(relay), 64)
    keys = store(cache, 2)
    relay.hold(Type.GET)
    gets = [cache.submit_get(keys, bytearray(128)) for _ in range(40)]
    relay.wait_for_a_held_frame()
    assert cache.lookup(keys) == cache.submit_lookup(keys).result(WAIT_SECONDS / 2) == 2
    assert not any(get.done() for get in gets)
    relay.release()
    assert all(get.result().ok.all() for get in gets)


def test_a_cancelled_get_stops_between_windows(connect, relay, shared_node):
    cache, keys = new_cache(connect(relay), MIB), new_keys(MANY)
    assert put_short_blocks(cache, keys).result().ok.all()
    buffer = sparse_buffer()
    relay.hold(Type.GET)
    pending = cache.submit_get(keys, buffer)
    relay.wait_for_a_held_frame()
    pending.cancel()
    relay.release()
    result = pending.result()
    assert statuses(result) == {"OK", "CANCELLED"}
    assert_blocks(keys, buffer[:, :SHORT].copy(), SHORT, where=result.ok)
    buffer[:, :SHORT] = POISON
    shared_node.at_rest()
    assert (buffer[:, :SHORT] == POISON).all()


def test_a_cancelled_put_stores_what_it_reports(connect, relay, shared_node):
    cache, keys = new_cache(connect(relay), MIB), new_keys(MANY)
    relay.hold(Type.FILL)
    pending = put_short_blocks(cache, keys)
    relay.wait_for_a_held_frame()
    pending.cancel()
    relay.release()
    result = pending.result()
    assert statuses(result) == {"OK", "CANCELLED"}
    shared_node.at_rest()
    assert np.array_equal(cache.exists(keys), result.ok)


def test_a_put_goes_on_when_its_handle_and_buffer_are_dropped(connect, relay):
    cache, keys = new_cache(connect(relay)), new_keys(8)
    relay.hold(Type.PUT)
    cache.submit_put(keys, Pages([contents(keys, BLOCK)]))
    gc.collect()
    reused = np.full(8 * BLOCK, POISON, np.uint8)
    relay.release()
    eventually(lambda: cache.lookup(keys) == 8)
    assert_hits(cache, keys, reused)


def test_more_calls_than_any_queue_holds_get_back_pressure(client):
    cache = new_cache(client, 64)
    keys = store(cache, 1)
    lookups = [cache.submit_lookup(keys) for _ in range(5000)]
    assert all(lookup.result() == 1 for lookup in lookups)


def test_close_ends_submitted_calls(connect, relay, brief):
    client = connect(relay, timeout=brief)
    cache = new_cache(client, 64)
    relay.hold(Type.GET)
    gets = [cache.submit_get(new_keys(1), bytearray(64)) for _ in range(40)]
    client.close()
    assert all(get.done() for get in gets)
    assert statuses(gets[-1].result()) == {"CANCELLED"}
