"""Packed namespaces, whose blocks the client compresses."""

import uuid

import numpy as np
import pytest

import ctxmem
from ctxmem.types.packing import packed_identity
from tests.client.common import BLOCK, KINDS, MIB, memory, statuses
from tests.support import POISON, new_keys
from tests.support.kv import like_kv


def packed_cache(client, block_bytes=BLOCK, dtype="bfloat16", model=None):
    return client.namespace(model or uuid.uuid4().hex, dtype, 4, block_bytes, packed=True)


def raw_view(client, cache):
    """The same namespace as a client that does not unpack would have to name it."""
    return client.namespace(**vars(packed_identity(cache._identity)))


def stored_sizes(client, cache, keys):
    view = raw_view(client, cache)
    return view.get(keys, np.empty(len(keys) * view.block_bytes, np.uint8)).sizes


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("size", "count"), [(1, 3), (5001, 40), (MIB, 20)])
def test_blocks_come_back_exactly(client, kind, size, count):
    cache, keys, blocks = packed_cache(client, size), new_keys(count), like_kv(0, (count, size))
    source, buffer = memory(client, kind, blocks.size), memory(client, kind, blocks.size + size)
    source[:] = blocks.ravel()
    assert (cache.put(keys, source).sizes == size).all()
    result = cache.get(np.vstack([keys, new_keys(1)]), buffer)
    assert result.sizes.tolist() == [size] * count + [0] and cache.block_bytes == size
    assert np.array_equal(buffer[:-size], blocks.ravel()) and (buffer[-size:] == POISON).all()


@pytest.mark.parametrize(("dtype", "ratio"), [("bfloat16", 1.3), ("torch.float16", 1.08)])
def test_the_node_holds_less_and_noise_costs_a_header(client, dtype, ratio):
    cache, keys = packed_cache(client, dtype=dtype), new_keys(2)
    blocks = like_kv(1, (2, BLOCK), dtype.removeprefix("torch."))
    blocks[1] = np.random.default_rng(0).integers(256, size=BLOCK)
    assert cache.put(keys, blocks).ok.all()
    sizes = stored_sizes(client, cache, keys)
    assert sizes[0] < BLOCK / ratio and sizes[1] == BLOCK + 16


def test_spans_pages_and_short_blocks(client):
    random, widths = np.random.default_rng(2), [10_000, 1, 4096, 20_003]
    size, sizes = sum(widths), [sum(widths), 4097, 1, 30_000, 9000]
    cache, keys, blocks = packed_cache(client, size), new_keys(5), like_kv(2, (5, size))
    blocks[4] = random.integers(256, size=size)
    parts = [part.copy() for part in np.split(blocks, np.cumsum(widths)[:-1], axis=1)]
    assert cache.put(keys, ctxmem.Pages(parts), sizes=sizes).ok.all()
    targets = [np.full_like(part, POISON) for part in parts]
    assert cache.get(keys, ctxmem.Pages(targets)).sizes.tolist() == sizes
    for block, length in enumerate(sizes):
        blocks[block, length:] = POISON
    assert np.array_equal(np.hstack(targets), blocks)
    for _ in range(40):
        start, stop = sorted(random.choice(size + 1, 2, replace=False).tolist())
        buffer = np.full((5, stop - start), POISON, np.uint8)
        result = cache.get(keys, buffer, span=(start, stop))
        assert result.ok.all() and np.array_equal(buffer, blocks[:, start:stop])
        assert np.array_equal(result.sizes, np.clip(sizes, start, stop) - start)


def test_a_span_moves_only_its_part(client):
    cache, keys = packed_cache(client, MIB), new_keys(2)
    assert cache.put(keys, like_kv(3, (2, MIB))).ok.all()
    before = client.counters()
    assert cache.get(keys, np.empty(2 * BLOCK, np.uint8), span=(BLOCK, 2 * BLOCK)).ok.all()
    moved = sum(client.counters()[n] - before[n] for n in ("mapped_bytes", "staged_bytes"))
    assert BLOCK < moved < 2 * BLOCK / 1.3


def test_packed_and_plain_blocks_are_never_confused(connect, shared_node):
    client, model, keys = connect(shared_node, packed=True), uuid.uuid4().hex, new_keys(1)
    for dtype, shared in (("bfloat16", 0), ("float8_e4m3fn", 1)):
        assert client.namespace(model, dtype, 4, BLOCK).put(keys, like_kv(4, BLOCK)).ok.all()
        assert packed_cache(client, dtype=dtype, model=model).lookup(keys) == 1
        assert client.namespace(model, dtype, 4, BLOCK, packed=False).lookup(keys) == shared
    with pytest.raises(ctxmem.UsageError, match="True or False"):
        client.namespace(model, "bfloat16", 4, BLOCK, packed="no")


@pytest.mark.parametrize("span", [None, (5000, 9000)])
def test_a_malformed_block_is_unreadable(client, span):
    cache, good, bad = packed_cache(client), new_keys(1), new_keys(5)
    assert cache.put(good, like_kv(5, BLOCK)).ok.all()
    view = raw_view(client, cache)
    damaged = np.zeros((5, view.block_bytes), np.uint8)
    size = int(view.get(good, damaged[0]).sizes[0])
    damaged[1:] = damaged[0]
    second_unit = 16 + 17 * 4 + int(damaged[0, 20:24].view(np.uint32)[0])
    for block, place in enumerate([0, 4, 26, second_unit + 1]):  # magic, format, table, patches
        damaged[block, place] ^= 0x40
    assert view.put(bad, damaged, sizes=[size] * 4 + [3000]).ok.all()
    assert statuses(cache.get(bad, np.empty(5 * BLOCK, np.uint8), span=span)) == {"UNREADABLE"}
    assert cache.get(good, np.empty(BLOCK, np.uint8)).ok.all()
