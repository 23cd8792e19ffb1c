"""What a node with a DRAM file holds after a stop or a kill."""

import itertools
import threading
import time

import numpy as np
import pytest

import ctxmem
from tests.dram.support import cache_on, crash, found, purge
from tests.support import WAIT_SECONDS, contents, eventually, new_keys
from tests.support.conversations import ask
from tests.support.trial import Trial
from tests.tiers.support import BLOCK, get, namespace, put


@pytest.fixture
def node(start_node, dram_file):
    return start_node("--dram", "8MiB", "--dram-file", dram_file)


@pytest.mark.parametrize("end", ["kill", "terminate"])
def test_blocks_and_their_labels_survive(node, dram_file, transport, end):
    with cache_on(node, transport=transport) as cache:
        keys = np.concatenate([put(cache, 40, session="first"), put(cache, 7, chain=False)])
    listing = ask("ls", "--node", node.address)["groups"]
    for _ in range(2):
        getattr(node, end)()
        node.start()
        assert ask("ls", "--node", node.address)["groups"] == listing
        assert found(node, keys, transport=transport).all()
    assert "kept 47 blocks" in node.log()
    assert "level=warning" not in node.log()
    assert dram_file.stat().st_mode & 0o777 == 0o600


def test_a_client_that_stays_connected_neither_blocks_the_restart_nor_notices_it(node):
    with cache_on(node) as cache:
        keys = put(cache, 8)
        assert get(cache, keys).all()
        crash(node)
        eventually(lambda: get(cache, keys).all())


def test_a_kill_among_puts_keeps_each_that_returned_ok(start_node, dram_file, transport):
    node = start_node("--dram", "256MiB", "--dram-file", dram_file)
    offered, acknowledged = [], []

    def keep_putting(cache):
        for _ in range(300):  # All rounds together fit, so nothing is evicted.
            offered.append(keys := new_keys(4))
            ok = cache.put(keys, contents(keys, BLOCK)).ok
            acknowledged.append(keys[ok])
            if not ok.all():
                return

    for _ in range(4):
        with cache_on(node, transport=transport) as cache:
            goal = len(acknowledged) + 20
            threads = [threading.Thread(target=keep_putting, args=[cache]) for _ in range(3)]
            for thread in threads:
                thread.start()
            eventually(lambda goal=goal: len(acknowledged) >= goal)
            node.kill()
            for thread in threads:
                thread.join()
        node.start()
        assert found(node, np.concatenate(acknowledged)).all()
        found(node, np.concatenate(offered))
    assert "damaged" not in node.log()
    counters = node.at_rest()
    assert counters["dram_free_bytes"] + counters["dram_bytes"] == 256 << 20


def test_eviction_goes_on_from_the_oldest_tail(start_node, dram_file):
    node = start_node("--dram", "1MiB", "--dram-file", dram_file, "--policy", "lru")
    with cache_on(node) as cache:
        evicted, used, idle = (put(cache, 32) for _ in range(3))
        time.sleep(0.01)  # Times of use are kept in milliseconds.
        assert get(cache, used).all()
    node.terminate()
    node.start()
    with cache_on(node) as cache:
        put(cache, 8)
        assert not cache.exists(evicted).any()
        assert get(cache, idle).tolist() == [True] * 24 + [False] * 8
        assert get(cache, used).all()


def test_blocks_of_mixed_sizes_survive_a_fragmented_arena(start_node, dram_file):
    node = start_node("--dram", "1MiB", "--dram-file", dram_file)
    rng, sizes = np.random.default_rng(1), (100, 3000, 17_000, 150_000)
    offered = {size: [] for size in sizes}
    for _ in range(3):
        with ctxmem.connect(node.address, timeout=WAIT_SECONDS) as client:
            for size in itertools.islice(itertools.cycle(sizes), 200):
                offered[size].append(keys := new_keys(rng.integers(1, 2 + 20_000 // size), rng))
                namespace(client, size).put(keys, contents(keys, size), chain=False)
        before = [found(node, np.concatenate(offered[size]), size).tolist() for size in sizes]
        crash(node)
        assert [found(node, np.concatenate(offered[s]), s).tolist() for s in sizes] == before
        assert all(map(any, before))


def test_a_purge_leaves_neither_bytes_nor_names_in_the_file(node, dram_file):
    with cache_on(node) as cache:
        early, late = (put(cache, 4, session=name) for name in ("purged early", "purged late"))
        kept = put(cache, 4, session="kept")
    traces = [b"purged early", b"purged late"]
    traces += [bytes(one) for keys in (early, late) for one in (*keys, *contents(keys, 64))]
    assert all(trace in dram_file.read_bytes() for trace in traces)
    purge(node, "purged early")
    crash(node)
    purge(node, "purged late")
    held = dram_file.read_bytes()
    assert not any(trace in held for trace in traces)
    crash(node)
    assert not found(node, np.concatenate([early, late])).any()
    assert found(node, kept).all()


def test_time_to_live_runs_on_while_the_node_is_down(node):
    with cache_on(node) as cache:
        brief, lasting = put(cache, 4, ttl=1), put(cache, 4, ttl=3600)
    node.kill()
    time.sleep(1)
    node.start()
    assert node.counters()["dram_blocks"] == 4
    assert not found(node, brief).any()
    assert found(node, lasting).all()


def test_reads_before_a_kill_renew_the_time_to_live(node):
    ttl = 8
    with cache_on(node) as cache:
        keys, first_expiry = put(cache, 4, ttl=ttl), time.monotonic() + ttl
        while time.monotonic() < first_expiry:
            assert get(cache, keys).all()
            time.sleep(0.1)
    crash(node)
    assert found(node, keys).all()


def test_tenants_keep_their_own_blocks(start_node, dram_file, tmp_path):
    trial = Trial(tmp_path / "trial", "--tenants", "alpha,beta")
    node = start_node("--dram", "8MiB", "--dram-file", dram_file, config=trial.config(1))
    with trial.connect(node.address, "alpha") as client:
        keys = put(namespace(client), 4)
    crash(node)
    with trial.connect(node.address, "beta") as client:
        assert not get(namespace(client), keys).any()
    with trial.connect(node.address, "alpha") as client:
        assert get(namespace(client), keys).all()


def test_a_smaller_index_keeps_what_fits(start_node, node, dram_file):
    with cache_on(node) as cache:
        keys = put(cache, 40, chain=False)
    node.kill()
    node = start_node("--dram", "8MiB", "--dram-file", dram_file, config="max_blocks = 10")
    assert found(node, keys).sum() == 10
    assert node.at_rest()["dram_free_bytes"] == (8 << 20) - 10 * BLOCK
