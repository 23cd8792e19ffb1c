"""What a cluster in etcd does by itself, or for a router, as members come and go."""

import time
from pathlib import Path

import numpy as np

from ctxmem.cli import top
from ctxmem.cli.remote import call
from ctxmem.v1 import control_pb2 as pb
from tests.support import eventually, new_keys
from tests.support.conversations import BLOCK, converse, count_whole, open_cache, put


def test_lost_replicas_are_replaced_at_a_bounded_rate(add_node, connect):
    nodes = [add_node(config='repair_rate = "2MiB/s"') for _ in range(4)]
    client = connect(nodes[0], 4)
    chains = converse(open_cache(client, replicas=2), 24, root_blocks=0, turns=1, turn_blocks=40)
    converse(open_cache(client, "single"), 8)
    before = sum(node.counters()["bytes"] for node in nodes[:3])
    nodes[3].kill()
    killed = time.monotonic()

    def copies():
        request = pb.ListBlocksRequest(selectors=[pb.Selector(model="cluster")])
        groups = call(nodes[0].address, "ListBlocks", request, pb.ListBlocksResponse).groups
        return sum(group.blocks for group in groups) / (24 * 40)

    eventually(lambda: copies() == 2)
    grown = sum(node.counters()["bytes"] for node in nodes[:3]) - before
    eventually(lambda: sum(n.counters()["repaired_bytes_total"] for n in nodes[:3]) == grown > 0)
    most = max(node.counters()["repaired_bytes_total"] for node in nodes[:3])
    assert time.monotonic() - killed > (most - 40 * BLOCK) / (2 << 20)
    nodes[2].kill()
    assert count_whole(open_cache(client), chains) == 24


def test_any_node_answers_a_router_for_the_whole_cluster(add_node, connect):
    nodes = [add_node() for _ in range(4)]
    cache, tokens = open_cache(connect(nodes[0], 4)), np.arange(400)
    put(cache, cache.keys(tokens)[:60])
    (holder,) = (node.address for node in nodes if node.counters()["blocks"])
    for node in nodes:
        request = pb.FindPrefixRequest(model="cluster", token_ids=tokens.tolist())
        reply = call(node.address, "FindPrefix", request, pb.FindPrefixResponse)
        assert [(one.node, dict(one.tokens)) for one in reply.holders] == [(holder, {"dram": 240})]


def test_calls_between_nodes_reuse_their_channel_and_outlast_a_restart(add_node, connect):
    first, second = add_node(), add_node()
    put(open_cache(connect(first, 2)), new_keys(2), session="s")

    def hint():
        request = pb.HintRequest(session="s", reason="PERSON")
        return not call(first.address, "Hint", request, pb.HintResponse).missed

    def connections():
        """The second node's accepted TCP connections so far."""
        lines = Path(f"/proc/{second.process.pid}/net/snmp").read_text().splitlines()
        names, values = (line.split() for line in lines if line.startswith("Tcp:"))
        return int(values[names.index("PassiveOpens")])

    assert hint()
    before = connections()
    assert all(hint() for _ in range(20))
    assert connections() - before < 5
    second.kill()
    second.start()
    eventually(hint)


def test_top_goes_on_when_the_node_that_it_was_given_dies(add_node, connect):
    first, second = add_node(), add_node()
    connect(second, 2)
    views = top._views(first.address, 0, lambda _: None)
    eventually(lambda: len(next(views)["nodes"]) == 2)
    first.kill()
    assert [node["address"] for node in next(views)["nodes"]] == [second.address]
