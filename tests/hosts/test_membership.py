"""Nodes join, fail and return, and so does etcd."""

import contextlib
import shutil

import pytest

from ctxmem import Status
from ctxmem.cli.remote import call
from ctxmem.v1 import control_pb2 as pb
from tests.hosts.etcd import PORT
from tests.support import contents, eventually, new_keys, run_cli
from tests.support.conversations import (
    BLOCK,
    ask,
    converse,
    count_whole,
    held_bytes,
    is_whole,
    open_cache,
    put,
)


@pytest.mark.parametrize(("replicas", "survivors"), [(1, 30), (2, 60)])
def test_three_nodes_share_the_load_and_outlive_one(add_node, connect, replicas, survivors):
    nodes = [add_node() for _ in range(3)]
    client = connect(nodes[0], 3)
    assert client.transport == "tcp"
    cache = open_cache(client, replicas=replicas)
    chains = converse(cache, 60)
    assert max(held_bytes(nodes)) <= 1.5 * min(held_bytes(nodes))
    nodes[0].kill()  # the only one that the client was given
    assert count_whole(cache, chains) >= survivors
    assert count_whole(cache, converse(cache, 60)) == 60


def test_any_node_answers_for_the_cluster(add_node, connect):
    nodes = [add_node() for _ in range(3)]
    chains = converse(open_cache(connect(nodes[0], 3)), 9, root_blocks=0)
    identity = {"model": "cluster", "dtype": "uint8", "block_tokens": 4, "block_bytes": BLOCK}
    for node in nodes:
        eventually(lambda: node.counters()["cluster_members"] == 3)  # noqa: B023
        listed = ask("status", "--node", node.address)["nodes"]
        assert sorted(one["address"] for one in listed) == [one.address for one in nodes]
        assert sum(one["tiers"]["dram"]["blocks"] for one in listed) == 9 * 12
        request = pb.LookupRequest(identity=identity, keys=chains[5].tobytes())
        assert call(node.address, "Lookup", request, pb.LookupResponse).blocks == 12
    assert ask("ls", "--node", f"{nodes[0].address},{nodes[1].address}")["total"] == 9
    places = ask("locate", "--node", nodes[2].address, "--model", "cluster")["places"]
    assert sorted((p["node"], p["blocks"]) for p in places) == [(n.address, 36) for n in nodes]


@contextlib.contextmanager
def frozen(node):
    node.freeze()
    yield
    node.thaw()


@pytest.mark.parametrize("fault", [frozen, lambda node: node.host.cut_off()], ids=["frozen", "cut"])
def test_silent_nodes_cost_one_timeout_and_rejoin(add_node, connect, fault):
    nodes = [add_node() for _ in range(3)]
    client = connect(nodes[0], 3, timeout=1)
    cache = open_cache(client)
    chains = converse(cache, 30)
    with fault(nodes[0]), fault(nodes[1]):
        cache.lookup(chains[0])
        # A call that waited for either again would run into this deadline.
        for _ in range(20):
            keys = new_keys(4)
            assert set(cache.put(keys, contents(keys, BLOCK), deadline=0.9).status) == {Status.OK}
        assert 0 < count_whole(cache, chains) < 30
        eventually(lambda: nodes[2].counters()["cluster_absent"] == 2)
    eventually(lambda: len(client.nodes) == 3)
    assert count_whole(cache, chains) == 30
    eventually(lambda: [node.counters()["cluster_members"] for node in nodes] == [3] * 3)


def test_serving_goes_on_without_etcd_and_members_return_to_a_new_one(add_node, etcd, connect):
    nodes = [add_node() for _ in range(2)]
    client = connect(nodes[0], 2)
    chains = converse(open_cache(client), 10)
    etcd.kill()
    eventually(lambda: all(node.counters()["etcd_failing"] for node in nodes))
    assert count_whole(open_cache(connect(nodes[1], 2)), chains) == 10
    assert len(ask("status", "--node", nodes[1].address)["nodes"]) == 2
    late = add_node()
    assert nodes[0].log().count("etcd is out of reach") == 1

    shutil.rmtree(etcd.data)
    etcd.start()
    eventually(lambda: late.address in client.nodes and len(client.nodes) == 3)
    assert count_whole(open_cache(client), chains) == 10


def test_a_node_that_has_lost_only_etcd_stays_with_its_clients(add_node, connect):
    nodes = [add_node() for _ in range(2)]
    cache = open_cache(connect(nodes[0], 2))
    chains = converse(cache, 10)
    with nodes[1].host.cut_off(PORT):
        eventually(lambda: nodes[0].counters()["cluster_absent"])
        assert count_whole(cache, chains) == 10
        assert ask("purge", "--node", nodes[0].address, "--model", "cluster")["missed"] == []
        assert held_bytes(nodes) == [0, 0]


def test_clusters_share_an_etcd_and_a_wildcard_listener_advertises(
    add_node, network, etcd, start_node, connect
):
    host = network.add_host()
    flags = "--insecure", "--etcd", etcd.url, "--advertise", host.ip
    start_node(*flags, address="0.0.0.0:7420", wrapper=host.wrapper)
    ours, theirs = add_node(), add_node(config='cluster = "other"')
    assert f"{host.ip}:7420" in connect(ours, 2).nodes
    listed = ask("status", "--node", ours.address)["nodes"]
    assert f"{host.ip}:7421" in [one["control_address"] for one in listed]
    assert connect(theirs, 1).nodes == [theirs.address]


def test_a_node_that_stops_leaves_and_one_that_dies_is_missed_until_forgotten(add_node, connect):
    stays, stops, dies = (add_node() for _ in range(3))
    client = connect(stays, 3)
    stops.terminate()
    dies.kill()
    eventually(lambda: stays.counters()["cluster_absent"])
    assert [one["node"] for one in ask("status", "--node", stays.address)["missed"]] == [
        dies.address
    ]
    refused = run_cli("forget", stays.address, "--node", stays.address)
    assert f"not an absent node; those are: {dies.address}" in refused.stderr
    assert run_cli("forget", dies.address, "--node", stays.address).returncode == 0
    assert ask("status", "--node", stays.address)["missed"] == []
    assert is_whole(open_cache(client), put(open_cache(client), new_keys(3)))
