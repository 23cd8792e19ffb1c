"""A pool that is too large to ask everyone: which nodes a turn reaches, and what it finds."""

import numpy as np
import pytest

from ctxmem.client import locations
from tests.support import assert_blocks, contents, new_keys
from tests.support.conversations import (
    BLOCK,
    ask,
    converse,
    count_whole,
    held_bytes,
    is_whole,
    joined,
    open_cache,
    put,
)

REQUESTS = ("search_requests_total", "get_hit_blocks_total", "put_stored_blocks_total")


class Watch:
    def __init__(self, nodes):
        self._nodes = nodes
        self._last = self._read()

    def _read(self):
        counters = [node.counters() for node in self._nodes]
        return np.array([[one[name] for name in REQUESTS] for one in counters])

    def since(self):
        """How many nodes were reached since the last call, and how many searches they answered."""
        before, self._last = self._last, self._read()
        growth = self._last - before
        return int(growth.any(axis=1).sum()), int(growth[:, 0].sum())


def turn(cache, chain, **options):
    held = cache.lookup(chain)
    buffer = np.empty(held * cache.block_bytes, np.uint8)
    assert cache.get(chain[:held], buffer).ok.all()
    assert_blocks(chain[:held], buffer, cache.block_bytes)
    put(cache, chain[held:], parent=chain[held - 1] if held else None, **options)
    return held


def test_a_returning_conversation_reaches_three_nodes_from_any_client(pool, connect):
    chains = converse(open_cache(connect(*pool), block_bytes=256), 8, 20, turns=1, turn_blocks=230)
    assert np.count_nonzero(held_bytes(pool)) > 3
    watch = Watch(pool)
    for number, chain in enumerate(chains[:4]):
        # The odd ones have had their last block edited. All grow past the first anchor.
        kept = len(chain) - number % 2
        longer = np.concatenate([chain[:kept], new_keys(20)])
        assert turn(open_cache(connect(*reversed(pool)), block_bytes=256), longer) == kept
        assert watch.since()[0] <= 3


def test_nothing_is_asked_again_after_a_lookup(pool, connect):
    client = connect(*pool)
    shards = [open_cache(client, shard=f"{rank}/2") for rank in range(2)]
    chain = new_keys(30)
    for shard in shards:
        turn(shard, chain[:10])
    assert shards[0].lookup(chain[:20]) == 10
    watch = Watch(pool)
    for shard in shards:
        for start in range(0, BLOCK, BLOCK // 4):
            layer = np.empty(10 * BLOCK // 4, np.uint8)
            assert shard.get(chain[:10], layer, span=(start, start + BLOCK // 4)).ok.all()
        put(shard, chain[10:20], parent=chain[9])
        put(shard, chain[20:], parent=chain[19])
    assert watch.since() == (1, 0)


def test_a_worker_follows_its_schedulers_lookup(pool, connect):
    scheduler, worker = (open_cache(connect(*pool)) for _ in range(2))
    chain = converse(open_cache(connect(*pool)), 1)[0]
    more, buffer = new_keys(4), np.empty(len(chain) * BLOCK, np.uint8)
    assert scheduler.lookup(np.concatenate([chain, more[:2]])) == len(chain)
    watch = Watch(pool)
    locations.adopt([worker], chain[3:], locations.for_get([scheduler], chain[3:]))
    assert worker.get(chain[3:], buffer).ok.all()
    locations.adopt([worker], more, locations.for_put([scheduler], more, chain[-1], "s"))
    put(worker, more, parent=chain[-1])
    assert watch.since() == (1, 0)


def test_chains_without_hints_are_found_and_then_get_them(pool, connect):
    root = new_keys(100)
    chains = [np.concatenate([root, new_keys(3)]) for _ in pool]
    for node, chain in zip(pool, chains, strict=True):
        put(open_cache(connect(node), block_bytes=64), chain)
    cache, watch = open_cache(connect(*pool), block_bytes=64), Watch(pool)
    for chain in chains:
        longer = np.concatenate([chain, new_keys(900)])
        assert turn(cache, longer) == 103
        watch.since()
        assert cache.lookup(longer) == len(longer) and watch.since()[0] <= 2


def test_a_get_finds_blocks_that_have_moved_since_the_lookup(pool, connect):
    cache, chain = open_cache(connect(*pool)), new_keys(8)
    assert cache.lookup(chain) == 0
    for node, key in zip(pool, chain, strict=False):
        put(open_cache(connect(node)), key[None], chain=False)
    assert cache.get(chain, np.empty(8 * BLOCK, np.uint8)).ok.sum() == len(pool)


def test_a_node_that_dies_costs_only_its_own_conversations(pool, connect):
    cache = open_cache(connect(*pool))
    chains = converse(cache, 30, turns=2)
    victim = pool[-1]
    its_own = count_whole(open_cache(connect(victim)), chains)
    victim.kill()
    assert count_whole(cache, chains) == 30 - its_own < 30
    assert count_whole(open_cache(connect(*pool)), chains) == 30 - its_own


def test_a_very_long_prefix_lies_on_several_nodes_and_a_purge_by_salt_finds_it_all(pool, connect):
    def open_long():
        return connect(*pool).namespace("long", "uint8", 1024, BLOCK)

    chain = new_keys(1000)
    put(open_long(), chain[:10], salt="pepper")
    for end in (300, 520, 1000):
        turn(open_long(), chain[:end], session="s")
    assert sorted(held_bytes(pool))[-4:] == [232 * BLOCK, *[256 * BLOCK] * 3]
    turns = ask("explain", "--node", joined(pool), "--session", "s")["turns"]
    assert [one["hit_blocks"] for one in turns] == [10, 300, 520]
    assert is_whole(open_long(), chain)
    assert ask("purge", "--node", joined(pool), "--salt", "pepper")["blocks"] == 1000


@pytest.mark.parametrize("looks_up", [True, False])
def test_a_conversation_may_be_larger_than_a_node(pool, connect, looks_up):
    size, chain = 1 << 20, new_keys(100)
    cache = open_cache(connect(*pool), block_bytes=size)
    for end in range(20, 101, 20):
        assert not looks_up or cache.lookup(chain[:end]) == end - 20
        blocks = np.zeros((20, size), np.uint8)
        blocks[:, :64] = contents(chain[end - 20 : end], 64)
        parent = chain[end - 21] if end > 20 else None
        assert cache.put(chain[end - 20 : end], blocks, parent=parent).ok.all()
    reader, heads = open_cache(connect(*pool), block_bytes=size), np.empty(6400, np.uint8)
    assert reader.lookup(chain) == 100
    assert reader.get(chain, heads, span=(0, 64)).ok.all()
    assert_blocks(chain, heads, 64)
