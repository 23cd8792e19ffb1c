"""A DRAM pool node in front of a node with flash."""

import numpy as np
import pytest

from ctxmem.client.client import open_client
from ctxmem.cluster.remote import Remote
from ctxmem.credentials import Credentials
from ctxmem.v1 import control_pb2 as pb
from tests.support import WAIT_SECONDS, contents, eventually, new_keys, run_cli
from tests.support.conversations import (
    BLOCK,
    ask,
    converse,
    count_whole,
    is_whole,
    joined,
    open_cache,
    put,
)


@pytest.fixture
def backing(start_node, tmp_path):
    return start_node("--dram", "8MiB", "--flash", f"{tmp_path}:32MiB")


@pytest.fixture
def pool(start_node, backing):
    return start_node("--dram", "2MiB", "--demote-to", backing.address, config="drain_timeout = 2")


def test_clients_use_the_pool_and_its_flush_survives_both_nodes(pool, backing, connect):
    client = connect(pool)
    assert client.nodes == sorted([pool.address, backing.address])
    cache = open_cache(client)
    chains = converse(cache, 40)
    short = put(cache, new_keys(5), chain=False, sizes=[1, 2, 3, 4, BLOCK], session="short")
    assert client.flush()
    assert pool.counters()["put_stored_blocks_total"] == 8 + 40 * 12 + 5
    assert count_whole(cache, chains) == 40
    assert pool.counters()["get_hit_blocks_total"] == 40 * 20
    assert cache.get(short, np.empty(5 * BLOCK, np.uint8)).sizes.tolist() == [1, 2, 3, 4, BLOCK]
    places = ask("locate", "--node", pool.address, "--session", "s3")["places"]
    assert {(pool.address, "peer"), (backing.address, "flash")} <= {
        (place["node"], place["tier"]) for place in places
    }
    assert len(ask("status", "--node", joined([backing, pool]))["nodes"]) == 2

    for node in (pool, backing):
        node.kill()
    backing.start()
    cache = open_cache(connect(pool.start()))
    assert count_whole(cache, chains) == 40
    put(cache, new_keys(1), parent=chains[0][-1])
    assert pool.counters()["dram_blocks"] == 21


def test_a_pool_serves_from_dram_while_its_backing_is_away(pool, backing, connect):
    client = connect(pool)
    cache = open_cache(client)
    backing.kill()
    keys = put(cache, new_keys(8))
    assert not client.flush()
    assert is_whole(cache, keys)
    eventually(lambda: pool.counters()["peer_failing"])
    backing.start()
    eventually(lambda: backing.counters()["blocks"] == 8)


def test_a_pool_forgets_what_its_backing_has_evicted(pool, backing, connect):
    client = connect(pool)
    cache = open_cache(client, block_bytes=256 << 10)
    chains = [put(cache, new_keys(2)) for _ in range(100)]
    client.flush()
    eventually(lambda: pool.counters()["peer_blocks"] <= backing.counters()["blocks"] < 150)
    assert 30 < count_whole(cache, chains) < 100


def test_a_purge_takes_blocks_that_are_being_demoted(pool, backing, connect):
    cache = open_cache(connect(pool))
    for _ in range(3):
        keys = new_keys(60)
        cache.put(keys, contents(keys, BLOCK), session="secret")
        ask("purge", "--node", pool.address, "--session", "secret")
        assert not cache.exists(keys).any()


def test_either_node_can_be_drained(pool, backing, connect):
    client = connect(pool)
    chains = converse(open_cache(client), 20)
    assert client.flush()
    # The pool lists every block, and has only a few.
    done = run_cli("drain", "--node", backing.address, "--to", pool.address)
    assert done.returncode == 1, done.stdout
    ask("drain", "--node", backing.address, "--cancel")
    assert ask("drain", "--node", pool.address)["state"] == "empty"
    later = put(open_cache(client), new_keys(4))
    assert count_whole(open_cache(connect(backing)), [*chains, later]) == 21


@pytest.mark.parametrize("left_in_dram", [True, False])
def test_a_duplicate_that_the_node_behind_has_lost_is_stored_again(
    start_node, backing, left_in_dram
):
    pool = start_node("--dram", "16MiB", "--demote-to", backing.address)
    front, behind = (
        open_client(n.address, "auto", Credentials(), WAIT_SECONDS, follow=False)
        for n in (pool, backing)
    )
    with front, behind:
        cache = open_cache(front)
        for number in range(3):  # the pool node's own check, once a second, may come first in one
            keys = put(cache, new_keys(8), session=f"lost-{number}")
            assert front.flush()
            if not left_in_dram:
                front.session(f"lost-{number}").demote()
            request = pb.PurgeRequest(selector=pb.Selector(session=f"lost-{number}"))
            Remote(backing.address, Credentials()).call(
                "Purge", request, pb.PurgeResponse, WAIT_SECONDS, ["*"]
            )
            put(cache, keys)
            assert front.flush()
            assert is_whole(open_cache(behind), keys) and is_whole(cache, keys)
