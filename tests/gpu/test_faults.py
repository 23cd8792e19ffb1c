"""Whatever fails, blocks miss and nothing is raised."""

import numpy as np
import pytest
import torch

from ctxmem.client.gpu.transfers import error_log
from tests.client.common import assert_hits, new_cache, statuses, store
from tests.support import POISON, contents, eventually, new_keys
from tests.support.relay import Relay
from tests.support.wire import Type

BLOCK = 8192


@pytest.mark.parametrize("failing", ["launch", "pin"])
def test_a_cuda_error_is_a_counted_miss(
    stand_in, connect, shared_node, failing, caplog, monkeypatch
):
    monkeypatch.setattr(error_log, "filters", [])  # An earlier test may have logged the same line.
    client = connect(shared_node)
    cache, buffer = new_cache(client, BLOCK), stand_in.poisoned(2, BLOCK)
    keys, more = store(cache, 2), new_keys(2)
    stand_in.failing.add("pin")  # No slot is pinned before the calls below.
    if failing == "launch":
        stand_in.failing.clear()
        client.gpu_path(buffer)
        stand_in.failing.add("launch")
    assert statuses(cache.get(keys, buffer)) == statuses(cache.put(more, buffer)) == {"UNAVAILABLE"}
    assert client.counters()["gpu_errors"] == 2 and "the GPU has failed" in caplog.text
    assert (stand_in.read(buffer) == POISON).all() and cache.lookup(more) == 0
    shared_node.at_rest()
    stand_in.failing.clear()
    assert cache.get(keys, buffer).ok.all()
    assert "lost the node" not in caplog.text


def test_a_full_gpu_costs_nothing_after_register(stand_in, connect, shared_node):
    client = connect(shared_node)
    cache, buffer = new_cache(client, BLOCK), stand_in.poisoned(2, BLOCK)
    keys = store(cache, 2)
    stand_in.failing.add("allocate")
    assert not cache.get(keys, buffer).ok.any() and client.counters()["gpu_errors"] == 1
    stand_in.failing.clear()
    client.register(buffer)
    stand_in.failing.add("allocate")
    assert cache.get(keys, buffer).ok.all() and cache.put(new_keys(2), buffer).ok.all()


def test_a_frozen_or_killed_node_is_a_miss(gpu, connect, node):
    client = connect(node, timeout=1)
    cache, buffer = new_cache(client, BLOCK), client.register(gpu.poisoned(2, BLOCK))
    keys = store(cache, 2)
    node.freeze()
    assert statuses(cache.get(keys, buffer)) == {"UNAVAILABLE"}
    node.thaw()
    eventually(lambda: cache.get(keys, buffer).ok.all())
    assert np.array_equal(gpu.read(buffer), contents(keys, BLOCK))
    node.freeze()
    get = cache.submit_get(keys, buffer)
    node.kill()
    assert not get.result().ok.any() and not cache.put(new_keys(2), buffer).ok.any()


def test_a_node_that_reads_a_slot_late_stores_nothing_else(gpu, connect, shared_node, transport):
    with Relay(shared_node.address) as relay:
        cache, first, second = new_cache(connect(relay, timeout=1), BLOCK), new_keys(1), new_keys(1)
        relay.hold(Type.FILL)
        assert not cache.put(first, gpu.poisoned(BLOCK)).ok.any()
        relay.let_others_pass()
        other = gpu.tensor(torch.from_numpy(contents(second, BLOCK)))
        eventually(lambda: cache.put(second, other).ok.all())
        relay.release_late()
        stored = np.full(BLOCK, POISON, np.uint8)
        cache.get(first, stored)
        assert (stored == POISON).all()
        assert_hits(cache, second)
