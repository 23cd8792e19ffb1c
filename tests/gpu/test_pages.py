"""The right bytes reach the right pages, with few launches and copies."""

import random
import sys

import numpy as np
import pytest
import torch

import ctxmem
from ctxmem.client.gpu import arenas
from tests.client.common import MIB, assert_hits, new_cache, store
from tests.gpu.conftest import is_pinned
from tests.support import POISON, contents, eventually, new_keys

WIDTHS = [4096, 10, 5000]
BLOCK = sum(WIDTHS)
PAGES = 13


def there_and_back(gpu, client, registered=True):
    cache, again = new_cache(client, BLOCK), new_cache(client, BLOCK)
    index = random.Random(0).sample(range(PAGES), 7)
    keys, parts = store(cache, len(index)), [gpu.poisoned(PAGES, width) for width in WIDTHS]
    for part in parts if registered else ():
        client.register(part)
    pages = ctxmem.Pages([part.view(torch.bfloat16) for part in parts], index)
    assert cache.get(keys, pages).ok.all()
    rows = np.hstack([gpu.read(part) for part in parts])
    assert np.array_equal(rows[index], contents(keys, BLOCK))
    assert (np.delete(rows, index, axis=0) == POISON).all()
    assert again.submit_put(keys, pages).result().ok.all()
    assert_hits(again, keys)


@pytest.mark.parametrize("registered", [False, True])
def test_pages_go_there_and_back(gpu, client, registered):
    with torch.inference_mode():
        there_and_back(gpu, client, registered)
    assert client.counters()["gpu_errors"] == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=["bf16", "fp8"])
@pytest.mark.parametrize("order", ["layer,kv,page", "layer,page,kv", "page,layer,kv"])
def test_an_engines_layouts(gpu, client, order, dtype):
    sizes, axes = {"layer": 2, "kv": 2, "page": 5}, order.split(",")
    storage = client.register(gpu.poisoned(*(sizes[axis] for axis in axes), 512))
    by_layer = storage.permute(*(axes.index(axis) for axis in sizes), 3)
    pages = ctxmem.Pages([half.view(dtype) for layer in by_layer for half in layer], [4, 0, 2])
    cache = new_cache(client, 2048)
    keys = store(cache, 3)
    assert cache.get(keys, pages).ok.all()
    rows = gpu.read(by_layer).transpose(2, 0, 1, 3).reshape(5, -1)
    assert np.array_equal(rows[[4, 0, 2]], contents(keys, 2048)) and (rows[[1, 3]] == POISON).all()


def test_a_span_lands_exactly_and_a_miss_leaves_its_page_alone(gpu, client):
    cache = new_cache(client, BLOCK)
    stored, buffer = store(cache, 4), gpu.poisoned(1 + 5 * 3000)
    assert cache.get(stored, gpu.poisoned(4, BLOCK)).ok.all()  # This fills the slot.
    result = cache.get(np.vstack([new_keys(1), stored]), buffer[1:], span=(100, 3100))
    assert result.ok.tolist() == [False] + [True] * 4
    after = gpu.read(buffer)
    assert (after[:3001] == POISON).all()
    assert np.array_equal(after[3001:].reshape(4, -1), contents(stored, BLOCK)[:, 100:3100])


def test_a_block_may_be_larger_than_a_slot(gpu, connect, shared_node):
    client = connect(shared_node)
    cache, again, buffer = (
        new_cache(client, 11 * MIB),
        new_cache(client, 11 * MIB),
        gpu.poisoned(11 * MIB),
    )
    keys = store(cache, 1)
    assert cache.get(keys, buffer).ok.all() and again.put(keys, buffer).ok.all()
    assert_hits(again, keys)


def test_a_get_on_one_host_is_one_copy(gpu, client, transport):
    cache, buffer = new_cache(client, BLOCK), client.register(gpu.poisoned(3, BLOCK))
    keys, before = store(cache, 3), client.counters()
    assert cache.get(keys, buffer).ok.all()
    mapped, staged = (client.counters()[n] - before[n] for n in ("mapped_bytes", "staged_bytes"))
    path = client.gpu_path(buffer)
    assert path in {"shm": ["mapped"], "tcp": ["staged"], "rdma": ["dma-buf", "peermem"]}[transport]
    assert (mapped, staged) == (3 * BLOCK * (path == "mapped"), 3 * BLOCK * (path == "staged"))


@pytest.mark.parametrize("parts", [1, 128])
def test_a_call_takes_one_launch_and_no_gpu_memory(stand_in, client, parts):
    cache, again = new_cache(client, 8192), new_cache(client, 8192)
    pages = ctxmem.Pages(list(stand_in.poisoned(parts, 2, 8192 // parts)))
    keys, before = store(cache, 2), (stand_in.launches, stand_in.allocations)
    assert cache.get(keys, pages).ok.all() and again.put(keys, pages).ok.all()
    assert (stand_in.launches, stand_in.allocations) == (before[0] + 2, before[1])


def test_gets_work_while_the_arena_is_only_partly_pinned(stand_in, connect, node, monkeypatch):
    pin_next = arenas._Pinned.pin_next
    monkeypatch.setattr(arenas, "PIECE_BYTES", 16384)
    monkeypatch.setattr(arenas._Pinned, "pin_next", lambda self: self.pieces or pin_next(self))
    client = connect(node)
    tensor = client.register(stand_in.poisoned(8))
    if client.transport == "shm":
        eventually(lambda: client.gpu_path(tensor) == "mapped")
    there_and_back(stand_in, client)


def test_a_gpu_that_cannot_pin_the_arena_stages(stand_in, connect, shared_node, caplog):
    stand_in.failing.add("pin read-only")
    client = connect(shared_node)
    there_and_back(stand_in, client, registered=False)
    if client.transport == "shm":
        eventually(lambda: "gets take two copies" in caplog.text)
    assert client.gpu_path(stand_in.poisoned(8)) == "staged"


def test_without_triton_pages_are_copied_one_by_one(
    stand_in, connect, shared_node, monkeypatch, caplog
):
    monkeypatch.delattr("ctxmem.client.gpu.kernels", raising=False)
    monkeypatch.setitem(sys.modules, "ctxmem.client.gpu.kernels", None)
    there_and_back(stand_in, connect(shared_node))
    assert "page by page" in caplog.text


def test_a_restarted_nodes_arena_is_pinned_in_place_of_the_old(stand_in, connect, node):
    client = connect(node)
    there_and_back(stand_in, client)
    node.kill()
    eventually(lambda: not [flags for _, flags in stand_in.pinned.copy().values() if flags & 8])
    node.start()
    eventually(lambda: client.nodes)
    there_and_back(stand_in, client)
    if client.transport == "shm":
        eventually(lambda: is_pinned(client))


def test_mistakes(gpu, client):
    cache, buffer = new_cache(client, BLOCK), gpu.poisoned(2, BLOCK)
    with pytest.raises(ctxmem.UsageError, match="contiguous bytes"):
        cache.get(new_keys(3), buffer)
    with pytest.raises(ctxmem.UsageError, match="one GPU"):
        ctxmem.Pages([buffer, np.zeros((2, 8), np.uint8)])
    with pytest.raises(ctxmem.UsageError, match="not registered"):
        client.unregister(buffer)
    assert not len(cache.get(new_keys(0), buffer).ok)
