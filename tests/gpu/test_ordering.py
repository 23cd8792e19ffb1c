"""A call follows the work that was queued before it, and leaves none behind."""

import numpy as np
import pytest
import torch

from ctxmem import Status
from ctxmem.client.gpu.driver import Driver
from tests.client.common import assert_hits, new_cache, statuses, store
from tests.support import POISON, contents, new_keys
from tests.support.relay import Relay
from tests.support.wire import Type

BLOCK = 8192


def test_a_put_waits_for_the_current_stream(gpu, client):
    cache, keys, buffer = (
        new_cache(client, BLOCK),
        new_keys(3),
        client.register(gpu.poisoned(3, BLOCK)),
    )
    with torch.cuda.stream(torch.cuda.Stream(buffer.device.index)):
        end_kernel = gpu.later(buffer, contents(keys, BLOCK))
        put = cache.submit_put(keys, buffer)
        with pytest.raises(TimeoutError):
            put.result(0.2)
        end_kernel()
    assert put.result().ok.all()
    assert_hits(cache, keys)


def test_without_the_wait_a_put_stores_unfinished_kv(gpu, client, monkeypatch):
    """The control for the test above."""
    monkeypatch.setattr(Driver, "await_caller", lambda _: True)
    cache, keys, buffer = new_cache(client, BLOCK), new_keys(3), gpu.poisoned(3, BLOCK)
    assert cache.put(new_keys(3), buffer).ok.all()  # Pinning a slot may wait for the GPU.
    end_kernel = gpu.later(buffer, contents(keys, BLOCK))
    assert cache.put(keys, buffer).ok.all()
    end_kernel()
    stored = np.zeros((3, BLOCK), np.uint8)
    assert cache.get(keys, stored).ok.all() and (stored == POISON).all()


def test_a_get_is_not_overwritten_by_earlier_work(gpu, client):
    cache, buffer = new_cache(client, BLOCK), client.register(gpu.poisoned(3, BLOCK))
    keys, end_kernel = store(cache, 3), gpu.later(buffer, np.zeros((3, BLOCK), np.uint8))
    get = cache.submit_get(keys, buffer)
    with pytest.raises(TimeoutError):
        get.result(0.2)
    end_kernel()
    assert get.result().ok.all()
    assert np.array_equal(gpu.read(buffer), contents(keys, BLOCK))


@pytest.mark.parametrize("call", ["get", "put"])
def test_a_call_that_gives_up_leaves_nothing_queued(gpu, client, call):
    cache, buffer = new_cache(client, BLOCK), client.register(gpu.poisoned(3, BLOCK))
    keys = store(cache, 3) if call == "get" else new_keys(3)
    end_kernel = gpu.later(buffer, np.zeros((3, BLOCK), np.uint8))
    assert statuses(getattr(cache, call)(keys, buffer, deadline=0.1)) == {"DEADLINE"}
    cancelled = getattr(cache, f"submit_{call}")(keys, buffer)
    cancelled.cancel()
    end_kernel()
    assert (cancelled.result().status == Status.CANCELLED).all()
    assert cache.lookup(keys) == (3 if call == "get" else 0)
    client.close()
    assert not gpu.read(buffer).any()


def test_a_get_that_waits_for_its_node_holds_up_no_other(gpu, connect, shared_node):
    with Relay(shared_node.address) as relay:
        cache = new_cache(connect(relay), BLOCK)
        keys = store(cache, 1)
        relay.hold(Type.GET)
        slow = cache.submit_get(keys, gpu.poisoned(BLOCK))
        relay.wait_for_a_held_frame()
        relay.let_others_pass()
        assert cache.get(keys, gpu.poisoned(BLOCK)).ok.all() and not slow.done()
        relay.release()
        assert slow.result().ok.all()
