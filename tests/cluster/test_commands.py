"""The commands, given a list of nodes."""

import json

import numpy as np
import pytest

import ctxmem
from ctxmem.cli.remote import call
from ctxmem.v1 import control_pb2 as pb
from tests.support import new_keys, run_cli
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
from tests.support.kv import like_kv


def test_listing_locating_and_sessions_cover_the_list(trio, cache, connect):
    chains = converse(cache, 9, root_blocks=0)
    groups = ask("ls", "--node", joined(trio))["groups"]
    assert sorted(group["session"] for group in groups) == [f"s{n}" for n in range(9)]
    assert {group["node"] for group in groups} == {node.address for node in trio}
    (home,) = (group["node"] for group in groups if group["session"] == "s4")
    for what in (["--session", "s4"], [chains[4][0].tobytes().hex()]):
        (place,) = ask("locate", "--node", joined(trio), *what)["places"]
        assert (place["node"], place["tier"]) == (home, "dram")
    assert home in run_cli("ls", "--node", joined(trio), "--model", "cluster").stdout
    assert "Pinned 12" in run_cli("session", "pin", "s4", "--for=1m", "--node", joined(trio)).stdout
    assert connect(*trio).session("s4").release() == 12


def test_ls_all_pages_through_every_nodes_sessions_once_and_largest_first(trio, connect):
    expected = set()
    for node in trio:
        cache = open_cache(connect(node), block_bytes=64)
        for number in range(400):
            put(cache, new_keys(1 + number % 3), session=f"s{number}")
            expected.add((node.address, f"s{number}"))
    printed = run_cli("ls", "--node", joined(trio), "--all", "--json").stdout
    pages = [json.loads(line) for line in printed.splitlines()]
    assert [(len(page["groups"]), page["total"]) for page in pages] == [
        (500, 1200),
        (500, 1200),
        (200, 1200),
    ]
    groups = [group for page in pages for group in page["groups"]]
    assert {(group["node"], group["session"]) for group in groups} == expected
    sizes = [group["bytes"] for group in groups]
    assert sizes == sorted(sizes, reverse=True)
    assert "and 700 more; see them with --all" in run_cli("ls", "--node", joined(trio)).stdout
    with pytest.raises(ctxmem.UsageError, match="page_token"):
        call(
            trio[0].address,
            "ListBlocks",
            pb.ListBlocksRequest(page_token="x"),
            pb.ListBlocksResponse,
        )


def test_grpc_and_the_client_agree_on_a_chain_that_lies_on_two_nodes(trio, cache, connect):
    chain = new_keys(30)
    put(open_cache(connect(trio[0])), chain[:9])
    put(open_cache(connect(trio[1])), chain[9:20], parent=chain[8])
    put(open_cache(connect(trio[2])), chain[21:], parent=chain[20])
    identity = pb.Identity(model="cluster", dtype="uint8", block_tokens=4, block_bytes=BLOCK)
    request = pb.LookupRequest(identity=identity, keys=chain.tobytes())
    assert call(joined(trio), "Lookup", request, pb.LookupResponse).blocks == 20
    assert cache.lookup(chain) == 20


def test_a_node_that_does_not_answer_is_named(trio, cache):
    chains = converse(cache, 6, root_blocks=0)
    trio[2].kill()
    status = run_cli("status", "--node", joined(trio))
    assert (status.returncode, status.stdout.count("Lookups found")) == (1, 2)
    assert f"{trio[2].address} has not answered" in status.stderr
    purge = run_cli("purge", "--node", joined(trio), "--model", "cluster")
    assert purge.returncode == 1
    assert f"missed {trio[2].address} (Connection refused); purge again" in purge.stderr
    assert count_whole(cache, chains) == 0


def test_a_drain_moves_chains_and_loose_blocks_with_their_labels(trio, cache, connect):
    first = open_cache(connect(trio[0]))
    chains = converse(first, 20)
    loose = put(first, new_keys(1500), chain=False, session="loose")
    report = ask("drain", "--node", trio[0].address, "--to", joined(trio[1:]))
    assert (report["state"], report["blocks"]) == ("empty", 8 + 20 * 12 + 1500)
    assert held_bytes(trio)[0] == 0 < min(held_bytes(trio)[1:])
    assert count_whole(cache, [*chains, loose]) == 21
    assert ask("purge", "--node", joined(trio), "--session", "s7")["blocks"] == 12

    converse(cache, 6, seed=2)
    assert held_bytes(trio)[0] == 0
    assert not first.put(new_keys(1), np.zeros(BLOCK, np.uint8)).ok.any()
    assert "closed by a drain" in run_cli("status", "--node", trio[0].address).stdout
    assert ask("drain", "--node", trio[0].address, "--cancel")["state"] == "serving"
    assert is_whole(first, put(first, new_keys(1)))


def test_a_drain_keeps_two_replicas(trio, connect):
    cache = open_cache(connect(*trio), replicas=2)
    chains = converse(cache, 12)
    ask("drain", "--node", trio[0].address, "--to", joined(trio))
    for node in trio[1:]:
        assert count_whole(open_cache(connect(node)), chains) == 12


def test_a_drain_that_does_not_fit_erases_nothing(trio, start_node, connect):
    cache = open_cache(connect(trio[0]))
    chains = converse(cache, 20)
    done = run_cli("drain", "--node", trio[0].address, "--to", start_node("--dram=1MiB").address)
    assert done.returncode == 1
    assert "are on no other node" in done.stderr
    assert count_whole(cache, chains) == 20


def test_flushed_blocks_are_not_traded_for_copies_in_dram(trio, start_node, connect, tmp_path):
    node = start_node("--flash", f"{tmp_path}:64MiB")
    chains = converse(open_cache(connect(node)), 3)
    assert ask("drain", "--node", node.address, "--to", trio[0].address)["state"] == "copied"
    for holder in (node, trio[0]):
        assert count_whole(open_cache(connect(holder)), chains) == 3


def test_a_drain_with_nowhere_to_go_leaves_the_node_open(trio, connect):
    done = run_cli("drain", "--node", trio[0].address)
    assert done.returncode == 1
    assert "name them with --to" in done.stderr
    put(open_cache(connect(trio[0])), new_keys(1))


def test_packed_blocks_survive_replicas_and_a_drain(trio, connect):
    cache = connect(*trio, replicas=2, packed=True).namespace("m", "bfloat16", 4, BLOCK)
    chains, blocks = [new_keys(5) for _ in range(6)], like_kv(0, (6, 5, BLOCK))
    for keys, data in zip(chains, blocks, strict=True):
        assert cache.put(keys, data).ok.all()
    assert sum(held_bytes(trio)) < 2 * blocks.size / 1.3
    ask("drain", "--node", trio[0].address, "--to", joined(trio[1:]))
    survivor, got = (
        connect(trio[1], packed=True).namespace("m", "bfloat16", 4, BLOCK),
        np.zeros_like(blocks),
    )
    assert all(survivor.get(keys, out).ok.all() for keys, out in zip(chains, got, strict=True))
    assert np.array_equal(got, blocks)


def test_ls_shows_what_differs_between_identities_of_one_model(trio, connect):
    client = connect(*trio)
    for backend in ("A", "B"):
        put(open_cache(client, layout=f"vllm/{backend},backend={backend},gpu=G"), new_keys(1))
    text = run_cli("ls", "--node", joined(trio)).stdout
    assert "layout.backend=A" in text and "layout.backend=B" in text and "gpu" not in text
