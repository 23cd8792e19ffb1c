"""What a router learns from `find_prefix`."""

import numpy as np
import pytest

import ctxmem
from ctxmem.cli.remote import call
from ctxmem.types.portable_keys import PortableChain
from ctxmem.v1 import control_pb2 as pb
from tests.support import eventually
from tests.support.conversations import ask, joined, open_cache, put
from tests.support.routed import local_share

MODEL = "org/Model@1234"
TOKENS = np.arange(400)


def holder_of(nodes):
    return max(nodes, key=lambda node: node.counters()["blocks"]).address


@pytest.mark.parametrize("name", [MODEL, "org/Model", "Model"])
def test_it_needs_only_the_models_name(pool, connect, name):
    client = connect(*pool)
    for rank in range(2):
        shard = open_cache(client, MODEL, shard=f"tp={rank}/2", group="full/abc")
        put(shard, shard.keys(TOKENS[:200], salt="s"))
    router, expected = connect(*pool), ctxmem.Prefix(200, {holder_of(pool): {"dram": 200}})
    assert router.find_prefix(name, TOKENS, salt="s") == expected
    assert router.find_prefix(name, keys=shard.keys(TOKENS, salt="s")) == expected
    for other in (router.find_prefix(name, TOKENS), router.find_prefix("Mod", TOKENS, salt="s")):
        assert other == ctxmem.Prefix(0, {})


def test_it_derives_the_keys_of_sglang_and_of_portable_blocks(trio, connect):
    client = connect(*trio)
    put(open_cache(client, MODEL, layout="portable/1/x"), PortableChain(4).extend(TOKENS[:40]))
    assert client.find_prefix("Model", TOKENS).tokens == 40


def test_it_leaves_no_trace(pool, connect):
    client = connect(*pool)
    cache = open_cache(client, "untraced")
    put(cache, cache.keys(TOKENS[:200]))
    assert client.find_prefix("untraced", TOKENS, prefetch=True).tokens == 200
    put(cache, cache.keys(TOKENS), session="s")
    listed = call(
        joined(pool), "ListNamespaces", pb.ListNamespacesRequest(), pb.ListNamespacesResponse
    )
    assert [n.asked_blocks for n in listed.namespaces if n.identity.model == "untraced"] == [0]
    turns = call(joined(pool), "ListTurns", pb.ListTurnsRequest(session="s"), pb.ListTurnsResponse)
    assert not [turn for turn in turns.turns if turn.identity.model == "untraced"]


def test_over_grpc_it_takes_a_million_tokens_names_tiers_and_prefetches(start_node, tmp_path):
    node, tokens = start_node("--flash", f"{tmp_path}/flash:64MiB"), np.arange(1_000_000) % 200_000

    def find(**more):
        request = pb.FindPrefixRequest(model="Model", token_ids=tokens.tolist(), **more)
        reply = call(node.address, "FindPrefix", request, pb.FindPrefixResponse)
        return reply.tokens, [(one.node, dict(one.tokens)) for one in reply.holders]

    with ctxmem.connect(node.address) as client:
        cache = client.namespace(MODEL, "uint8", 1000, 64)
        put(cache, cache.keys(tokens)[:900])
        assert client.flush()
    node.terminate()
    node.start()
    cold = 900_000, [(node.address, {"flash": 900_000})]
    assert find() == cold == find(prefetch=True)
    eventually(
        lambda: ask("status", "--node", node.address)["nodes"][0]["tiers"]["dram"]["blocks"] == 900
    )
    assert find() == (900_000, [(node.address, {"dram": 900_000})])


@pytest.mark.parametrize(
    "arguments", [{}, {"token_ids": [1], "keys": []}, {"keys": [], "salt": "s"}]
)
def test_it_takes_tokens_or_keys(trio, connect, arguments):
    with pytest.raises(ctxmem.UsageError):
        connect(*trio).find_prefix("Model", **arguments)


def test_the_example_router_keeps_turns_beside_their_blocks(trio):
    assert local_share(trio) == 1
    assert local_share(trio, "--round-robin", seed=2) < 0.5
