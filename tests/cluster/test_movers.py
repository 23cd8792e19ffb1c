"""Blocks go from node to node over each mover."""

import pytest

from tests.support import eventually
from tests.support.conversations import ask, converse, count_whole, held_bytes, joined, open_cache

pytestmark = pytest.mark.timeout(300)  # several nodes start in an emulated guest


def test_demotion_promotion_copying_and_draining(start_node, connect, tmp_path, transport):
    config = f'peer_transport = "{transport}"'
    backing = start_node("--flash", f"{tmp_path}:64MiB", config=config)
    pool = start_node("--dram", "1MiB", "--demote-to", backing.address, config=config)
    client = connect(pool, transport=transport)
    cache = open_cache(client)
    chains = converse(cache, 12)
    assert client.flush()
    assert count_whole(cache, chains) == 12
    assert pool.counters()["get_cold_blocks_total"] + pool.counters()["prefetched_blocks_total"] > 0
    assert backing.counters()["flash_blocks"] == 8 + 12 * 12
    assert (backing.counters().get("rdma_bytes_total", 0) > 0) == (transport == "rdma")

    pool.kill()
    other = start_node(config=config)
    ask("drain", "--node", backing.address, "--to", other.address)
    assert (other.counters().get("rdma_bytes_total", 0) > 0) == (transport == "rdma")
    assert count_whole(open_cache(connect(other, transport=transport)), chains) == 12

    ask("drain", "--node", backing.address, "--cancel")
    ask("purge", "--node", joined([backing, other]), "--tenant", "default")
    cache = open_cache(connect(backing, other, transport=transport))
    chains = converse(cache, 12)
    eventually(lambda: min(held_bytes([backing, other])) > 0)
    assert count_whole(cache, chains) == 12
