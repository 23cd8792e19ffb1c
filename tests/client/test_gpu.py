"""The GPU paths. Without a GPU, host tensors and late, asynchronous streams stand in for one."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ctxmem
from ctxmem.client import cuda, ring
from tests.client.common import assert_hits, new_cache, store
from tests.support import POISON, contents, new_keys

WIDTHS = [4096, 10, 5000]
BLOCK = sum(WIDTHS)
PAGES = 23


class LateStream:
    def __init__(self):
        self._thread, self._random = ThreadPoolExecutor(1), random.Random(1)

    def enqueue(self, work):
        self._thread.submit(time.sleep, self._random.choice([0, 0.005]))
        return SimpleNamespace(synchronize=self._thread.submit(work).result)


class StandIn:
    def __init__(self):
        self.compute = LateStream()
        self.storages = {}

    def own(self, tensor):
        self.storages[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    def gpu_of(self, memory):
        ours = torch.is_tensor(memory) and memory.untyped_storage().data_ptr() in self.storages
        return self if ours else None

    def mark(self):
        return self.compute.enqueue(lambda: None)

    def new_stream(self):
        return LateStream()

    def pinned(self, size):
        return torch.empty(size, dtype=torch.uint8)

    def export(self, address, size):
        """Not a dma-buf, so a NIC refuses it and takes the address."""
        return os.memfd_create("not-a-dma-buf"), address


@pytest.fixture(autouse=True)
def small_slots(monkeypatch):
    monkeypatch.setattr(ring, "SLOT_BYTES", 3 * BLOCK)


@pytest.fixture
def stand_in(monkeypatch):
    gpu = StandIn()
    monkeypatch.setattr(cuda, "gpu_of", gpu.gpu_of)
    return gpu


@pytest.fixture
def on_gpu(request):
    return (
        torch.Tensor.cuda if torch.cuda.is_available() else request.getfixturevalue("stand_in").own
    )


def poisoned(on_gpu, *shape):
    return on_gpu(torch.full(shape, POISON, dtype=torch.uint8))


@pytest.mark.parametrize("registered", [False, True])
def test_pages_go_there_and_back(client, on_gpu, registered):
    cache, again = new_cache(client, BLOCK), new_cache(client, BLOCK)
    index = random.Random(0).sample(range(PAGES), 17)
    keys, parts = store(cache, len(index)), [poisoned(on_gpu, PAGES, w) for w in WIDTHS]
    pages = ctxmem.Pages([part.view(torch.bfloat16) for part in parts], index)
    if registered:
        for part in parts:
            client.register(part)
    if not torch.cuda.is_available():
        direct = registered and client.transport == "rdma"
        assert client.gpu_path(parts[0]) == ("peermem" if direct else "staged")
    assert cache.get(keys, pages).ok.all()
    rows = torch.hstack(parts).cpu().numpy()
    assert np.array_equal(rows[index], contents(keys, BLOCK))
    assert (np.delete(rows, index, axis=0) == POISON).all()
    assert again.submit_put(keys, pages).result().ok.all()
    assert_hits(again, keys)


def test_a_flat_tensor_a_span_and_a_miss(client, on_gpu):
    cache = new_cache(client, BLOCK)
    stored = store(cache, 40)
    keys, buffer = np.vstack([stored, new_keys(1)]), poisoned(on_gpu, 1 + 41 * 3000)
    result = cache.get(keys, buffer[1:], span=(100, 3100))
    assert result.ok.tolist() == [True] * 40 + [False] and buffer[0] == POISON
    assert np.array_equal(buffer[1:].view(41, -1)[:40].cpu(), contents(stored, BLOCK)[:, 100:3100])


def test_a_block_may_be_larger_than_a_slot(client, on_gpu):
    cache = new_cache(client, 5 * BLOCK)
    keys, buffer = store(cache, 3), poisoned(on_gpu, 3, 5 * BLOCK)
    assert cache.get(keys, buffer).ok.all()
    assert np.array_equal(buffer.cpu(), contents(keys, 5 * BLOCK))


def test_a_put_waits_for_the_compute_stream(client, stand_in):
    cache, keys, kernel = new_cache(client, BLOCK), new_keys(7), threading.Event()
    buffer = poisoned(stand_in.own, 7, BLOCK)
    stand_in.compute.enqueue(kernel.wait)
    stand_in.compute.enqueue(lambda: buffer.copy_(torch.tensor(contents(keys, BLOCK))))
    put = cache.submit_put(keys, buffer)
    cancelled = cache.submit_put(new_keys(7), buffer)
    cancelled.cancel()
    assert (cancelled.result().status == ctxmem.Status.CANCELLED).all()
    assert (cache.put(new_keys(7), buffer, deadline=0.05).status == ctxmem.Status.DEADLINE).all()
    assert not put.done()
    kernel.set()
    assert put.result().ok.all()
    assert_hits(cache, keys)


def test_an_outage_is_a_miss(offline, on_gpu):
    cache, buffer = new_cache(offline, BLOCK), offline.register(poisoned(on_gpu, 9, BLOCK))
    for call in (cache.get, cache.put):
        assert (call(new_keys(9), buffer).status == ctxmem.Status.UNAVAILABLE).all()
        assert not len(call(new_keys(0), buffer).ok)


def test_the_cpu_never_touches_gpu_addresses(client, stand_in, monkeypatch):
    """As when the route changes between the choice of a path and the transfer."""
    cache = new_cache(client, BLOCK)
    keys, buffer = store(cache, 2), poisoned(stand_in.own, 2, BLOCK)
    monkeypatch.setattr("ctxmem.client.gpu.GpuTransfers.path", lambda *_: "peermem")
    assert not cache.get(keys, buffer).ok.any()
    assert (buffer == POISON).all()


def test_mistakes(offline, on_gpu):
    cache, buffer = new_cache(offline, BLOCK), poisoned(on_gpu, 2, BLOCK)
    with pytest.raises(ctxmem.UsageError, match="contiguous bytes"):
        cache.get(new_keys(3), buffer)
    with pytest.raises(ctxmem.UsageError, match="one GPU"):
        ctxmem.Pages([buffer, np.zeros((2, 8), np.uint8)])
    with pytest.raises(ctxmem.UsageError, match="not registered"):
        offline.unregister(buffer)
