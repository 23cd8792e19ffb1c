"""What put, get, lookup and exists mean."""

import dataclasses

import numpy as np
import pytest

from ctxmem import Status
from ctxmem.types.identity import Identity
from tests.client.common import BLOCK, KINDS, assert_hits, memory, new_cache, store
from tests.support import POISON, assert_blocks, contents, eventually, new_keys


def test_another_client_gets_what_was_put(connect, shared_node):
    writer, reader = (new_cache(connect(shared_node), model="both") for _ in range(2))
    keys = store(writer, 5, session="a conversation")
    assert reader.lookup(keys) == 5
    assert_hits(reader, keys)


def test_a_gap_ends_the_prefix_but_not_the_get(cache):
    keys = np.concatenate([store(cache, 2), new_keys(1), store(cache, 1)])
    buffer = np.empty(4 * BLOCK, np.uint8)
    result = cache.get(keys, buffer)
    assert cache.lookup(keys) == 2
    assert cache.exists(keys).tolist() == result.ok.tolist() == [True, True, False, True]
    assert result.status.tolist() == [Status.OK, Status.OK, Status.MISSING, Status.OK]
    assert result.sizes.tolist() == [BLOCK, BLOCK, 0, BLOCK]
    assert_blocks(keys, buffer, BLOCK, where=result.ok)


def test_a_chain_may_start_after_a_parent_that_is_not_stored(cache):
    parent = new_keys(1)
    keys = store(cache, 3, parent=parent[0])
    assert cache.lookup(keys) == 3
    assert cache.lookup(np.concatenate([parent, keys])) == 0


def test_keys_need_not_look_random(client):
    cache = new_cache(client, 64)
    keys = np.concatenate([np.zeros((1, 16)), np.eye(16), np.full((1, 16), 255)]).astype(np.uint8)
    assert cache.put(keys, contents(keys, 64), chain=False).ok.all()
    assert_hits(cache, keys[::-1])


def test_the_first_put_wins_and_the_second_is_ok(cache):
    first = store(cache, 2)
    keys = np.stack([first[0], *new_keys(1), first[1]])
    second = contents(keys, BLOCK)
    second[[0, 2]] = POISON
    assert cache.put(keys, second, chain=False).ok.all()
    assert_hits(cache, keys)


@pytest.mark.parametrize("chain", [True, False])
def test_a_batch_may_repeat_a_key(cache, shared_node, chain):
    keys = new_keys(2)[[0, 1, 0, 0]]
    payload = contents(keys, BLOCK)
    payload[2:] = POISON
    assert cache.put(keys, payload, chain=chain).ok.all()
    assert_hits(cache, keys)
    shared_node.at_rest()


@pytest.mark.parametrize("kind", KINDS)
def test_short_blocks_keep_their_sizes(client, cache, kind):
    keys, sizes = new_keys(5), [1, BLOCK, 4097, BLOCK - 1, 100]
    payload = contents(keys, BLOCK)
    source, target = memory(client, kind, 4 * BLOCK + 100), memory(client, kind, 5 * BLOCK)
    source[:] = payload.ravel()[: len(source)]
    assert cache.put(keys, source, sizes=sizes).sizes.tolist() == sizes
    assert cache.get(keys, target).sizes.tolist() == sizes
    for got, want, size in zip(target.reshape(5, BLOCK), payload, sizes, strict=True):
        assert np.array_equal(got[:size], want[:size])
        assert (got[size:] == POISON).all()


def test_an_empty_batch_is_fine(client, cache):
    for keys in (cache.keys([1, 2, 3]), []):
        assert cache.lookup(keys) == cache.submit_lookup(keys).result() == 0
        assert cache.exists(keys).shape == (0,)
        for call in (cache.put, cache.get):
            assert call(keys, client.alloc(0)).ok.shape == (0,)


def test_a_batch_of_100_000_keys(client):
    cache, keys = new_cache(client, 64), new_keys(100_000)
    buffer = client.alloc(len(keys) * 64)
    buffer[:] = contents(keys, 64).ravel()
    assert cache.put(keys, buffer).ok.all()
    assert cache.lookup(keys) == len(keys)
    assert_hits(cache, keys, buffer)
    keys[70_000] = 0
    assert cache.lookup(keys) == 70_000
    assert np.flatnonzero(~cache.exists(keys)).tolist() == [70_000]


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(Identity)])
def test_each_field_of_a_namespace_separates(client, field):
    fields = dataclasses.asdict(Identity("m", "bfloat16", 4, 64, "l", "s", "g"))
    keys = store(client.namespace(**fields), 2)
    other = client.namespace(**(fields | {field: fields[field] * 2}))
    assert other.lookup(keys) == 0
    assert not other.get(keys, bytearray(256)).ok.any()
    assert other.put(keys, bytes(256)).ok.all()
    assert_hits(client.namespace(**fields), keys)


def test_text_cannot_slide_between_fields(client):
    keys = store(client.namespace("m", "bfloat16", 4, 64, layout="ab", shard=""), 1)
    assert client.namespace("m", "bfloat16", 4, 64, layout="a", shard="b").lookup(keys) == 0


def test_a_block_expires_after_its_ttl(cache, shared_node):
    lasting, later = store(cache, 1), store(cache, 1, ttl=3600)
    before = shared_node.counters()["expired_blocks_total"]
    keys = store(cache, 2, ttl=0.2)
    # Asking for the blocks would renew them.
    eventually(lambda: shared_node.counters()["expired_blocks_total"] == before + 2)
    assert cache.lookup(keys) == 0
    assert not cache.get(keys, bytearray(2 * BLOCK)).ok.any()
    assert_hits(cache, np.concatenate([lasting, later]))
    assert cache.put(keys, contents(keys, BLOCK)).ok.all()
    assert_hits(cache, keys)


def test_flush_is_false_without_a_persistent_tier(client, cache):
    store(cache, 1)
    assert client.flush() is False
