"""A full arena evicts, stays full of payload, and keeps prefixes usable."""

import numpy as np
import pytest

from tests.client.common import (
    BLOCK,
    KIB,
    TINY_BYTES,
    assert_exact_or_missing,
    assert_hits,
    new_cache,
    statuses,
    store,
)
from tests.support import contents, new_keys

FITS = TINY_BYTES // BLOCK


@pytest.fixture
def client(connect, tiny_node):
    return connect(tiny_node)


def put_in_calls(cache, keys, step):
    """As a chunked prefill does. Returns each call's result."""
    parents = [None, *keys[step - 1 :: step]]
    parts = [keys[first : first + step] for first in range(0, len(keys), step)]
    return [
        cache.put(part, contents(part, BLOCK), parent=parent)
        for part, parent in zip(parts, parents, strict=False)
    ]


def whole_prefix(cache, keys):
    """How much of the chain is stored, none of it behind a gap."""
    length = cache.lookup(keys)
    assert cache.exists(keys).sum() == length
    return length


def test_the_least_recently_used_blocks_go(cache):
    used, unused = (store(cache, FITS // 4, chain=False) for _ in range(2))
    assert_hits(cache, used)
    newest = store(cache, FITS * 5 // 8, chain=False)
    assert not cache.exists(unused).all()
    assert_hits(cache, np.concatenate([used, newest]))


def test_unrelated_blocks_beyond_the_arena_are_all_taken(cache):
    keys = store(cache, 2 * FITS, chain=False)
    assert 0.95 * FITS <= assert_exact_or_missing(cache, keys).sum() <= FITS


def test_payload_fills_the_arena_after_the_block_size_changes(client, tiny_node):
    for size in (16 * KIB, 100 * KIB + 1, 9000, BLOCK):
        cache = new_cache(client, size)
        keys = store(cache, TINY_BYTES // size + 1, chain=False)
        assert tiny_node.at_rest()["dram_bytes"] >= 0.95 * TINY_BYTES
        assert cache.exists(keys).sum() * size >= 0.95 * TINY_BYTES


def test_large_blocks_fit_into_scattered_holes(client, tiny_node):
    small, large = new_cache(client, 16 * KIB), new_cache(client, 100 * KIB)
    kept = store(small, TINY_BYTES // (16 * KIB), chain=False)[::2]
    kept = kept[small.exists(kept)]
    assert_hits(large, store(large, TINY_BYTES * 2 // 5 // (100 * KIB)))
    assert_hits(small, kept)
    assert tiny_node.at_rest()["dram_bytes"] >= 0.95 * TINY_BYTES


@pytest.mark.parametrize("step", [FITS, 5], ids=["one call", "many calls"])
def test_a_chain_loses_its_tail_first(cache, step):
    chain = new_keys(FITS // 2)
    assert all(result.ok.all() for result in put_in_calls(cache, chain, step))
    store(cache, FITS * 3 // 4, chain=False)
    assert 0 < whole_prefix(cache, chain) < len(chain)


def test_a_used_branch_keeps_its_trunk(cache):
    trunk = store(cache, FITS // 4)
    idle, used = (store(cache, FITS // 4, parent=trunk[-1]) for _ in range(2))
    assert_hits(cache, used)
    store(cache, FITS * 3 // 8)
    assert whole_prefix(cache, np.concatenate([trunk, used])) == FITS // 2
    assert whole_prefix(cache, idle) < len(idle)


@pytest.mark.parametrize("step", [3 * FITS, 7], ids=["one call", "many calls"])
def test_a_chain_larger_than_the_arena_keeps_its_head(cache, tiny_node, step):
    chain = new_keys(3 * FITS)
    results = put_in_calls(cache, chain, step)
    length = whole_prefix(cache, chain)
    assert 0.95 * FITS <= length <= FITS
    assert set().union(*map(statuses, results)) == {"OK", "FULL"}
    assert np.concatenate([result.ok for result in results]).tolist() == [
        block < length for block in range(len(chain))
    ]
    assert_hits(cache, chain[:length])
    tiny_node.at_rest()
