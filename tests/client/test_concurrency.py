"""One client in many threads, and in forked children."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.client.common import (
    BLOCK,
    KIB,
    KINDS,
    TINY_BYTES,
    assert_exact_or_missing,
    assert_hits,
    memory,
    new_cache,
    store,
)
from tests.support import POISON, WAIT_SECONDS, assert_blocks, contents, new_keys
from tests.support.processes import exit_status, forked
from tests.support.wire import Type

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def in_threads(count, work):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


def test_threads_use_neighbouring_slices_of_one_buffer(client):
    cache = new_cache(client, 5000)
    slices = client.alloc(8 * 3 * 5000).reshape(8, -1)

    def work(thread):
        for _ in range(10):
            assert_hits(cache, store(cache, 3), slices[thread])

    in_threads(8, work)


def test_racing_puts_leave_one_whole_copy(cache):
    keys, buffer = new_keys(8), np.empty((8, BLOCK), np.uint8)
    puts = in_threads(6, lambda n: cache.put(keys, np.full(8 * BLOCK, n + 1, np.uint8)))
    assert all(put.ok.all() for put in puts)
    assert cache.get(keys, buffer).ok.all()
    assert (buffer == buffer[:, :1]).all()
    assert set(buffer[:, 0].tolist()) <= {1, 2, 3, 4, 5, 6}


def test_reads_are_exact_while_a_tiny_arena_is_reused(connect, tiny_node, transport):
    client = connect(tiny_node)
    caches = [new_cache(client, size) for size in (96 * KIB + 1, 256 * KIB)]
    keys = new_keys(TINY_BYTES // (192 * KIB))
    payloads = [contents(keys, cache.block_bytes) for cache in caches]
    evicted = tiny_node.counters()["evicted_blocks_total"]

    def work(thread):
        rng, hits = np.random.default_rng(thread), 0
        cache, payload = caches[thread % 2], payloads[thread % 2]
        buffer = memory(client, KINDS[thread % 3], 4 * cache.block_bytes)
        for _ in range(15 if transport == "rdma" else 100):
            some = rng.choice(len(keys), 4)
            buffer[:] = payload[some].ravel()
            assert cache.put(keys[some], buffer, chain=False).ok.all()
            hits += assert_exact_or_missing(cache, keys[rng.choice(len(keys), 4)], buffer).sum()
        return hits

    assert all(in_threads(6, work))
    assert tiny_node.at_rest()["evicted_blocks_total"] > evicted + len(keys)


@pytest.mark.parametrize("kind", KINDS)
def test_forked_workers_share_a_client_but_not_a_buffer(client, cache, transport, kind):
    buffer, keys = memory(client, kind, 2 * BLOCK), store(cache, 2)
    theirs = [new_keys(2), new_keys(2)]
    both_have_read = multiprocessing.get_context("fork").Barrier(2, timeout=WAIT_SECONDS)
    assert cache.submit_get(keys, buffer).result().ok.all()

    def work(own):
        assert_blocks(keys, buffer, BLOCK)
        buffer[:] = contents(own, BLOCK).ravel()
        assert cache.submit_put(own, buffer).result().ok.all()
        assert_hits(cache, own, buffer)
        both_have_read.wait()
        assert_blocks(own, buffer, BLOCK)
        assert_hits(cache, keys, client.alloc(2 * BLOCK))
        assert client.transport == transport
        client.close()

    with forked(lambda: work(theirs[0])) as first, forked(lambda: work(theirs[1])) as second:
        assert exit_status(first) == exit_status(second) == 0
    assert_blocks(keys, buffer, BLOCK)
    for own in theirs:
        assert_hits(cache, own, buffer)


def test_a_fork_during_a_call_disturbs_neither_process(connect, relay):
    client = connect(relay)
    cache, buffer = new_cache(client), memory(client, "alloc", BLOCK)
    keys = store(cache, 1)
    relay.hold(Type.GET)
    pending = cache.submit_get(keys, buffer)
    relay.wait_for_a_held_frame()

    def work():
        assert cache.submit_lookup(keys).result() == 1
        client.close()

    with forked(work) as child:
        assert exit_status(child) == 0
    assert (buffer == POISON).all()
    relay.release()
    assert pending.result().ok.all()
    assert_blocks(keys, buffer, BLOCK)
