"""Where blocks go among the nodes of a list, and how they are found again."""

import numpy as np
import pytest

import ctxmem
from ctxmem import Status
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


def holders(connect, nodes, chain):
    """The nodes that have the whole chain."""
    return [n for n in nodes if open_cache(connect(n)).exists(chain, peek=True).all()]


@pytest.mark.parametrize(
    "shape",
    [
        {"root_blocks": 0},
        {"root_blocks": 200, "turn_blocks": 1, "turns": 8},
        {"root_blocks": 8, "turn_blocks": 20, "turns": 1},
    ],
    ids=["no root", "a long root", "one turn"],
)
def test_conversations_spread_and_each_is_whole_on_one_node(trio, cache, connect, shape):
    chains = converse(cache, 60, **shape)
    assert max(held_bytes(trio)) <= 1.5 * min(held_bytes(trio))
    caches = [open_cache(connect(node)) for node in trio]
    homes = np.array([[one.exists(chain, peek=True).all() for one in caches] for chain in chains])
    assert (homes.sum(axis=1) == 1).all()
    assert homes.sum(axis=0).min() >= 10
    assert count_whole(cache, chains) == 60


def test_a_larger_node_takes_more(start_node, connect):
    nodes = [start_node("--dram", "16MiB"), start_node("--dram", "48MiB")]
    converse(open_cache(connect(*nodes)), 60)
    small, large = held_bytes(nodes)
    assert 2.5 < large / small < 3.5


def test_full_nodes_share_new_conversations(start_node, connect):
    nodes = [start_node("--dram", "2MiB", "--policy", "lru") for _ in range(2)]
    cache = open_cache(connect(*nodes))
    for chain in new_keys(4000, np.random.default_rng(1)).reshape(-1, 8, 16):
        put(cache, chain)
    stored = [node.counters()["put_stored_blocks_total"] for node in nodes]
    assert max(stored) < 1.5 * min(stored)


def test_an_edited_turn_stays_with_its_conversation(trio, cache, connect):
    chain = put(cache, new_keys(50))
    edited = put(cache, np.concatenate([chain[:48], new_keys(4)]))
    assert holders(connect, trio, edited) == holders(connect, trio, chain)
    assert sorted(held_bytes(trio)) == [0, 0, 54 * BLOCK]


def test_a_copied_root_keeps_its_first_bytes_and_labels(trio, cache, connect):
    root = put(cache, new_keys(5), session="first", salt="pepper")
    for _ in range(9):
        chain = np.concatenate([root, new_keys(20)])
        other_bytes = contents(chain, BLOCK)
        other_bytes[:5] = 0
        assert cache.put(chain, other_bytes, session="later").ok.all()
    for node in trio:
        assert is_whole(open_cache(connect(node)), root)
    assert ask("purge", "--node", joined(trio), "--session", "first")["blocks"] == 15
    assert cache.lookup(root) == 0


def test_a_long_root_of_short_blocks_and_many_labels_is_copied(trio, connect):
    cache = open_cache(connect(*trio), block_bytes=64)
    root, sizes = new_keys(5000), np.arange(5000) % 64 + 1
    for at in range(0, 5000, 500):
        parent = root[at - 1] if at else None
        put(cache, root[at : at + 500], parent=parent, sizes=sizes[at : at + 500], session=str(at))
    for _ in range(6):
        put(cache, new_keys(3000), parent=root[-1])
    for node in trio:
        buffer = np.zeros((5000, 64), np.uint8)
        result = open_cache(connect(node), block_bytes=64).get(root, buffer)
        assert (result.sizes == sizes).all()
        assert (buffer == contents(root, 64))[np.arange(64) < sizes[:, None]].all()


def test_puts_under_way_keep_a_chain_together(trio, cache, connect):
    for _ in range(20):
        chain = new_keys(40)
        blocks = contents(chain, BLOCK)
        pending = [
            cache.submit_put(chain[at : at + 4], blocks[at:], parent=chain[at - 1] if at else None)
            for at in range(0, 40, 4)
        ]
        assert all(one.result().ok.all() for one in pending)
        assert len(holders(connect, trio, chain)) == 1


def test_a_chain_that_lies_on_two_nodes_is_found_whole(trio, cache, connect):
    chain = new_keys(10)
    put(open_cache(connect(trio[0])), chain[:4])
    put(open_cache(connect(trio[1])), chain[4:7], parent=chain[3])
    put(open_cache(connect(trio[2])), chain[8:], parent=chain[7])
    assert cache.lookup(chain) == 7
    assert cache.exists(chain).tolist() == [True] * 7 + [False, True, True]
    buffer = np.empty(10 * BLOCK, np.uint8)
    result = cache.get(chain, buffer)
    assert result.status.tolist() == [Status.OK] * 7 + [Status.MISSING, Status.OK, Status.OK]
    assert_blocks(chain, buffer, BLOCK, where=result.ok)


def test_unrelated_keys_are_stored_once_wherever_they_are(trio, cache):
    batches = [put(cache, new_keys(10), chain=False) for _ in range(6)]
    mixed = np.random.default_rng(1).permutation(np.concatenate(batches))
    assert cache.put(mixed, np.zeros(60 * BLOCK, np.uint8), chain=False).ok.all()
    assert held_bytes(trio) == [20 * BLOCK] * 3
    assert is_whole(cache, mixed)


@pytest.mark.parametrize("chain", [True, False])
def test_gets_use_both_replicas(trio, connect, chain):
    cache = open_cache(connect(*trio), replicas=2)
    keys = put(cache, new_keys(512), chain=chain)
    both = holders(connect, trio, keys)
    before = [node.counters()["get_hit_blocks_total"] for node in both]
    assert is_whole(cache, keys)
    assert [node.counters()["get_hit_blocks_total"] for node in both] == [n + 256 for n in before]


def test_the_next_turn_replaces_a_lost_replica(trio, connect):
    cache = open_cache(connect(*trio, replicas=2))
    chain = put(cache, new_keys(10))
    holders(connect, trio, chain)[0].kill()
    chain = np.concatenate([chain, put(cache, new_keys(2), parent=chain[-1])])
    alive = [node for node in trio if node.running]
    assert holders(connect, alive, chain) == alive


def test_one_node_under_two_names_is_one_node(trio):
    alias = trio[0].address.replace("127.0.0.1", "localhost")
    with ctxmem.connect(f"{trio[0].address},{alias},{trio[1].address}", replicas=2) as client:
        assert len(client.nodes) == 2
        put(open_cache(client), new_keys(4))
    assert held_bytes(trio) == [4 * BLOCK, 4 * BLOCK, 0]


@pytest.mark.parametrize("replicas", [0, 3, "2"])
def test_replicas_are_one_or_two(trio, connect, replicas):
    with pytest.raises(ctxmem.UsageError, match="replicas must be"):
        open_cache(connect(trio[0]), replicas=replicas)
