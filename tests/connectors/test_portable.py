"""Portable blocks have the documented bytes, whatever the pages' layout and the split of ranks."""

import numpy as np
import pytest
import torch

import ctxmem
from ctxmem.connectors.portable.model import Model
from ctxmem.connectors.portable.pieces import Layer, Pieces
from tests.support import WAIT_SECONDS, new_keys

LAYERS, PAGES, TOKENS, WIDTH = 3, 5, 32, 48
# The order in memory of the axes: keys or values, page, head, token and element.
LAYOUTS = {"in-place": "phtke", "token-major": "kpthe", "transposed": "phket"}


@pytest.fixture
def client(shared_node, transport):
    with ctxmem.connect(shared_node.address, transport, timeout=WAIT_SECONDS) as client:
        yield client


def new_model(heads, weights):
    return Model("test", weights, "any", {}, LAYERS, heads, {})


def laid_out(kv, layout):
    """Returns a copy of (layer, keys or values, page, head, token, element) in that layout."""
    order = [0, *(1 + "kphte".index(axis) for axis in LAYOUTS[layout])]
    return kv.permute(order).contiguous().permute(np.argsort(order).tolist())


def pieces(client, model, kv, layers=range(LAYERS), first_head=0):
    return Pieces(client, model, [Layer(n, tuple(kv[n])) for n in layers], first_head)


def random_kv(heads, dtype):
    shape = LAYERS, 2, PAGES, heads, TOKENS, WIDTH
    return torch.randint(1, 100, shape, dtype=dtype, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_block_is_layer_head_token_and_then_key_and_value(client, layout, dtype):
    kv, keys, model = random_kv(3, dtype), new_keys(2), new_model(3, "bytes")
    writer = pieces(client, model, laid_out(kv, layout))
    assert writer.submit_put(keys, [4, 1]).result().ok.all()
    for cache, layers in zip(writer.namespaces, [slice(2), slice(2, 3)], strict=True):
        expected = kv[layers][:, :, [4, 1]].permute(2, 0, 3, 4, 1, 5).contiguous()
        blocks = torch.zeros_like(expected)
        assert cache.get(keys, blocks).ok.all()
        assert torch.equal(blocks, expected)

    target, expected = laid_out(kv * 0, layout), kv * 0
    expected[:, :, [0, 3]] = kv[:, :, [4, 1]]
    result = pieces(client, model, target).submit_get(np.vstack([keys, new_keys(1)]), [0, 3, 2])
    assert result.result().ok.tolist() == [True, True, False]
    assert torch.equal(target, expected)


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
@pytest.mark.parametrize("layout", ["token-major", "transposed"])
def test_long_pages_are_converted_from_a_fragmented_arena(start_node, transport, layout, packed):
    node = start_node("--dram", "4MiB", config='policy = "lru"')
    kv = torch.randn(LAYERS, 2, PAGES, 1, 304, 128).bfloat16()
    model, keys = Model("test", "long", "bfloat16", {}, LAYERS, 1, {}), new_keys(PAGES)
    with ctxmem.connect(node.address, transport, timeout=WAIT_SECONDS, packed=packed) as client:
        # Every third small block is used again, so the portable ones get the gaps between them.
        filler, small = client.namespace("filler", "uint8", 1, 4096), new_keys(1024)
        filler.put(small, np.zeros(4 << 20, np.uint8), chain=False)
        filler.get(small[::3], np.zeros(4 << 20, np.uint8))
        writer, target = pieces(client, model, laid_out(kv, layout)), laid_out(kv * 0, layout)
        assert writer.submit_put(keys[:2], [3, 1]).result().ok.all()
        assert writer.submit_put(keys, [3, 1, 0, 4, 2]).result().ok.all()
        result = pieces(client, model, target).submit_get(keys, [3, 1, 0, 4, 2]).result()
    assert result.ok.all()
    assert torch.equal(target, kv)


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
def test_a_short_block_is_not_converted(shared_node, transport, packed):
    kv, keys = laid_out(random_kv(1, torch.int16), "transposed"), new_keys(1)
    model, before = Model("test", "short", "bfloat16", {}, LAYERS, 1, {}), kv.clone()
    with ctxmem.connect(shared_node.address, transport, packed=packed) as client:
        reader = pieces(client, model, kv)
        for cache in reader.namespaces:
            assert cache.put(keys, bytes(64), sizes=[64]).ok.all()
        assert not reader.submit_get(keys, [0]).result().ok.any()
    assert torch.equal(kv, before)


@pytest.mark.parametrize(("heads", "ranks"), [(2, 2), (8, 4), (32, 8), (12, 4), (2, 4)])
def test_ranks_and_stages_together_store_what_one_engine_loads(client, heads, ranks):
    kv, keys, model = random_kv(heads, torch.int16), new_keys(PAGES), new_model(heads, "split")
    target = kv * 0
    whole, own = pieces(client, model, target), max(1, heads // ranks)
    for stage in (range(2), range(2, 3)):
        assert whole.lookup(keys) == 0
        for rank in range(ranks):
            first = model.first_head(own, rank, ranks)
            part = pieces(client, model, kv[:, :, :, first : first + own], stage, first)
            assert part.submit_put(keys, range(PAGES)).result().ok.all()
    assert whole.submit_get(keys, range(PAGES)).result().ok.all()
    assert torch.equal(target, kv)


def test_pages_that_cannot_be_converted_are_refused(client):
    with pytest.raises(ctxmem.UsageError, match="cannot convert"):
        pieces(client, new_model(1, "odd"), random_kv(1, torch.int16)[..., ::2])


def test_a_head_is_not_taken_for_a_replica_where_layers_differ_in_their_heads():
    config = {"text_config": {"num_key_value_heads": 8, "num_global_key_value_heads": 2}}
    with pytest.raises(ctxmem.UsageError, match="cannot place 1 of 2 KV heads"):
        Model("test", "any", "any", config, LAYERS, 2, {}).first_head(1, rank=3, ranks=8)
