"""Draining and purging a cluster."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support import eventually, new_keys, run_cli
from tests.support.conversations import (
    ask,
    converse,
    count_whole,
    held_bytes,
    is_whole,
    open_cache,
    put,
)
from tests.support.memory import tmpfs_directory


def test_a_rolling_restart_under_traffic_loses_no_block(add_node, connect):
    nodes = [add_node(flash=True) for _ in range(3)]
    client = connect(nodes[0], 3)
    cache = open_cache(client)
    chains = converse(cache, 60)
    nodes.append(add_node(flash=True))
    eventually(lambda: len(client.nodes) == 4)
    stopping = threading.Event()

    def talk():
        small = open_cache(client, block_bytes=64)
        talks = [put(small, new_keys(1))]
        while not stopping.wait(0.005):
            assert is_whole(cache, chains[len(talks) % 60])
            talks.append(put(small, new_keys(2), parent=talks[-1][-1] if len(talks) % 5 else None))
        return count_whole(small, talks), len(talks)

    with ThreadPoolExecutor(1) as pool:
        talking = pool.submit(talk)
        try:
            for node in nodes:
                assert ask("drain", "--node", node.address)["state"] == "empty"
                assert node.terminate() == 0
                assert count_whole(cache, chains) == 60
                node.start()
                eventually(lambda: len(client.nodes) == 4)
        finally:
            stopping.set()
        whole, talks = talking.result()
    assert whole == talks
    assert count_whole(open_cache(connect(nodes[3], 4)), chains) == 60


def test_a_purge_names_the_nodes_it_missed_and_reaches_them_once(add_node, connect):
    nodes = here, dead, cut = add_node(flash=True), add_node(flash=True), add_node()
    client = connect(here, 3)
    cache = open_cache(client)
    chains = converse(cache, 12)
    kept = converse(open_cache(client, "kept"), 12)
    client.flush()
    dead.kill()
    with cut.host.cut_off():
        done = run_cli("purge", "--node", here.address, "--model", "cluster")
        assert done.returncode == 1
        assert f"missed {dead.address} (" in done.stderr
        assert f"{cut.address} (" in done.stderr
        assert "each purges as it returns" in done.stderr
    dead.start()
    assert ask("ls", "--node", dead.address, "--model", "kept")["total"]
    assert (
        "applied a purge" in dead.log().partition("gRPC on port")[2].rpartition("gRPC on port")[0]
    )
    eventually(lambda: ask("ls", "--node", here.address, "--model", "cluster")["total"] == 0)
    client = connect(here, 3)
    assert not any(open_cache(client).exists(chain).any() for chain in chains)
    assert count_whole(open_cache(client, "kept"), kept) == 12

    again = converse(open_cache(client), 12)
    client.flush()
    before = held_bytes(nodes)
    for node in (here, dead):
        node.kill()
        node.start()
    assert held_bytes(nodes) == before
    assert count_whole(open_cache(connect(here, 3)), again) == 12


def test_a_purge_without_etcd_is_recorded_when_it_returns(add_node, etcd, connect):
    here, dead = add_node(), add_node(flash=True)
    client = connect(here, 2)
    converse(open_cache(client), 6)
    client.flush()
    dead.kill()
    etcd.kill()
    done = run_cli("purge", "--node", here.address, "--tenant", "default")
    assert "only once this node reaches etcd again" in done.stderr
    etcd.start()
    eventually(lambda: not here.counters()["etcd_failing"])
    assert held_bytes([dead.start()]) == [0]


def test_dram_that_survives_gets_the_purges_it_missed_and_gets_them_once(add_node, connect):
    with tmpfs_directory() as directory:
        here, away = add_node(), add_node("--dram", "64MiB", "--dram-file", directory / "dram")
        client = connect(here, 2)
        chains = converse(open_cache(client), 12)
        kept = converse(open_cache(client, "kept"), 12)
        assert all(held_bytes([here, away]))
        away.terminate()
        done = run_cli("purge", "--node", here.address, "--model", "cluster")
        assert f"missed {away.address} (" in done.stderr
        away.start()
        client = connect(here, 2)
        assert not any(open_cache(client).exists(chain).any() for chain in chains)
        assert count_whole(open_cache(client, "kept"), kept) == 12

        again = converse(open_cache(client), 12)
        before = held_bytes([away])
        away.kill()
        assert held_bytes([away.start()]) == before
        assert count_whole(open_cache(connect(here, 2)), again) == 12
