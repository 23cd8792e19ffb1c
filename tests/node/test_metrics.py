"""The scraped counts of a known trace, and of each fault."""

import numpy as np
import pytest

import ctxmem
from ctxmem.cli.remote import call
from ctxmem.v1 import control_pb2 as pb
from tests.support import contents, eventually, new_keys, run_cli
from tests.tiers.support import BLOCK, flip_bit, get, namespace, put, segments

HIT, MISSED = "lookup_hit_blocks_total", "lookup_missed_blocks_total"


def lookup_outcomes(*nodes):
    """The hits by tier and the misses by reason, which must add up to the blocks asked for."""
    counts, asked = {}, 0
    for counters in (node.counters() for node in nodes):
        asked += counters["lookup_blocks_total"]
        for name, value in counters.items():
            whole, _, part = name.partition(".")
            if whole in (HIT, MISSED) and part and value:
                counts[part] = counts.get(part, 0) + value
    assert sum(counts.values()) == asked
    return counts


def turn(cache, keys):
    """As an engine: loads the stored prefix, and saves the rest."""
    held = cache.lookup(keys)
    assert get(cache, keys[:held]).all()
    put(cache, keys[held:], parent=keys[held - 1] if held else None)


def test_a_known_trace_gives_the_counts_worked_out_by_hand(node, transport):
    system, first, second = new_keys(4), new_keys(10), new_keys(3)
    trace = [(system, first[:2]), (system, first[:6]), (system, second), (system, first)]
    with ctxmem.connect(node.address, transport) as client:
        for parts in trace:
            turn(namespace(client), np.concatenate(parts))
    hits, new = 0 + 6 + 4 + 10, 6 + 4 + 3 + 4
    assert lookup_outcomes(node) == {"dram": hits, "never_stored": new}
    counters = node.counters()
    assert counters["saved_tokens_total"] == hits * 16
    assert (counters["get_bytes_total"], counters["put_bytes_total"]) == (hits * BLOCK, new * BLOCK)
    page = node.fetch("/metrics")[1]
    assert 'ctxmem_request_duration_seconds_count{call="lookup"} 4.0' in page
    assert 'ctxmem_request_duration_seconds_bucket{call="lookup",le="+Inf"} 4.0' in page


def test_a_replayed_trace_is_counted_as_the_replay_saw_it(node, tmp_path):
    requests = [[1, 2, 3], [1, 2, 3, 4, 5], [1, 6], [7]]
    (tmp_path / "trace.jsonl").write_text(
        "".join(
            f'{{"timestamp": {i}, "input_length": {512 * len(ids)}, "output_length": 1, '
            f'"hash_ids": {ids}}}\n'
            for i, ids in enumerate(requests)
        )
    )
    done = run_cli("replay", tmp_path / "trace.jsonl", "--node", node.address, "--lanes", 1)
    assert done.returncode == 0, done.stderr
    assert lookup_outcomes(node) == {"dram": 4, "never_stored": 7}


def test_a_token_spread_over_ranks_is_saved_once(node):
    keys = new_keys(5)
    with ctxmem.connect(node.address) as client:
        for rank in range(2):
            cache = client.namespace("m", "uint8", 16, BLOCK, shard=f"tp={rank}/2")
            assert get(cache, put(cache, keys)).all()
    assert node.counters()["saved_tokens_total"] == 5 * 16


def test_a_miss_is_counted_by_why_the_block_left(start_node):
    node = start_node("--dram", "1MiB", "--policy", "lru")
    with ctxmem.connect(node.address) as client:
        cache = namespace(client)
        expired, purged = put(cache, 2, ttl=0.01), put(cache, 3, session="gone")
        eventually(lambda: node.counters()["expired_blocks_total"] == 2)
        request = pb.PurgeRequest(selector={"session": "gone"})
        assert call(node.address, "Purge", request, pb.PurgeResponse).blocks == 3
        evicted, too_long = put(cache, 5), new_keys(70)
        stored = cache.put(too_long, contents(too_long, BLOCK)).ok.sum()
        assert [cache.lookup(keys) for keys in (expired, purged, evicted)] == [0, 0, 0]
        assert cache.lookup(too_long) == stored < 70
    refused = 70 - stored
    assert lookup_outcomes(node) == {
        "dram": stored, "expired": 2, "purged": 3, "evicted": 5, "refused": refused
    }  # fmt: skip
    assert node.counters()["put_refused_blocks_total.full"] == refused


@pytest.mark.parametrize("tier", ["flash", "object"])
def test_cold_hits_prefetches_and_damage_are_counted(start_node, tmp_path, tier):
    place = {"flash": f"{tmp_path}:16MiB", "object": f"file://{tmp_path}"}[tier]
    node = start_node(f"--{tier}", place, "--dram", "8MiB")
    with ctxmem.connect(node.address) as client:
        read, unread = put(namespace(client), 4), put(namespace(client), 2, session="unread")
        assert client.flush()
    assert node.terminate() == 0
    with ctxmem.connect(node.start().address) as client:
        cache = namespace(client)
        assert (cache.lookup(read), cache.lookup(unread)) == (4, 2)
        eventually(lambda: node.counters()["dram_blocks"] == 6)
        assert get(cache, read).all()
        client.session("unread").demote()
        eventually(lambda: node.counters()["prefetch_wasted_blocks_total"] == 2)
    assert lookup_outcomes(node) == {tier: 6}
    assert node.counters()["prefetch_used_blocks_total"] == 4
    assert f"ctxmem_{tier}_compression_ratio " in node.fetch("/metrics")[1]

    assert node.terminate() == 0
    for segment in segments(tmp_path):
        flip_bit(segment, 10_000)
    with ctxmem.connect(node.start().address) as client:
        cache = namespace(client)
        lost = sum(int((~get(cache, keys)).sum()) for keys in (read, unread))
        assert sum(int(cache.exists(keys).sum()) for keys in (read, unread)) == 6 - lost < 6
    assert lookup_outcomes(node)["corrupt"] == lost


def test_a_cluster_counts_each_block_once_and_blames_the_node_that_is_down(start_node):
    nodes = [start_node() for _ in range(3)]
    with ctxmem.connect(",".join(node.address for node in nodes)) as client:
        cache = namespace(client)
        keys = put(cache, 6)
        assert cache.lookup(np.concatenate([keys, new_keys(2)])) == 6
        eventually(lambda: lookup_outcomes(*nodes) == {"dram": 6, "never_stored": 2})
        holder = next(node for node in nodes if node.counters()["blocks"])
        holder.kill()
        nodes.remove(holder)
        assert cache.lookup(keys) == 0
    assert lookup_outcomes(*nodes) == {"node_down": 6}


def test_lookups_during_an_outage_are_counted_when_the_node_is_back(node):
    with ctxmem.connect(node.address) as client:
        node.kill()
        assert namespace(client).lookup(new_keys(7)) == 0
        node.start()
        eventually(lambda: lookup_outcomes(node) == {"node_down": 7})
