"""What only a real GPU shows: a storage of engine size, CUDA graphs, and memory that is full."""

import mmap

import numpy as np
import pytest
import torch

import ctxmem
from tests.client.common import assert_hits, new_cache, store
from tests.support import contents, new_keys

BLOCK = 8192
MAP_NORESERVE = 0x4000
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")


def test_pages_far_apart_in_a_large_storage(gpu, client):
    if gpu.real:
        size = min(60 << 30, torch.cuda.mem_get_info()[0] * 3 // 4) // (2 * BLOCK) * 2 * BLOCK
        storage = client.register(torch.empty(size, dtype=torch.uint8, device="cuda"))
    else:  # Only the pages that are touched take memory.
        sparse = mmap.mmap(-1, 9 << 30, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
        storage = gpu.tensor(torch.frombuffer(sparse, dtype=torch.uint8))
    parts = storage.view(2, -1, BLOCK // 2)
    index = [parts.shape[1] - 1, 0, parts.shape[1] // 2]
    cache, again, pages = (
        new_cache(client, BLOCK),
        new_cache(client, BLOCK),
        ctxmem.Pages(list(parts), index),
    )
    keys = store(cache, 3)
    assert cache.get(keys, pages).ok.all() and again.put(keys, pages).ok.all()
    rows = [np.hstack([gpu.read(part[page]) for part in parts]) for page in index]
    assert np.array_equal(rows, contents(keys, BLOCK))
    assert_hits(again, keys)


@needs_gpu
def test_a_put_follows_a_graph_that_was_captured_while_the_arena_was_pinned(
    gpu, connect, start_node
):
    client, keys = connect(start_node("--dram", "8GiB")), new_keys(3)
    cache, source = new_cache(client, BLOCK), gpu.tensor(torch.from_numpy(contents(keys, BLOCK)))
    buffer, graph = client.register(gpu.poisoned(3, BLOCK)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(20_000):
            torch.cuda._sleep(100_000)
        buffer.copy_(source)
    graph.replay()
    assert cache.put(keys, buffer).ok.all()
    assert_hits(cache, keys)


@needs_gpu
def test_calls_need_no_free_gpu_memory(gpu, client):
    cache, buffer, ballast = new_cache(client, BLOCK), client.register(gpu.poisoned(3, BLOCK)), []
    keys = store(cache, 3)
    for size in (1 << 30, 64 << 20, 2 << 20, 512):
        with pytest.raises(torch.OutOfMemoryError):
            while True:
                ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    moved = cache.get(keys, buffer).ok.all() and cache.put(new_keys(3), buffer).ok.all()
    ballast.clear()
    torch.cuda.empty_cache()
    assert moved and np.array_equal(gpu.read(buffer), contents(keys, BLOCK))
