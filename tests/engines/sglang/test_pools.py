"""The zero-copy calls, on each of SGLang's host pools in each layout."""

import pytest
import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
)

import ctxmem
from tests.engines.sglang.backend import buffers, host_pool, page_hashes, slots

PAGE_FIRST = ["page_first", "page_first_direct"]
LAYOUTS = {
    "mha": ["layer_first", *PAGE_FIRST, "page_head"],
    "mla": ["layer_first", *PAGE_FIRST],
    "mamba": PAGE_FIRST,
    "asymmetric": PAGE_FIRST,
    "indexer": PAGE_FIRST,
    "keys_only": PAGE_FIRST,
}
KEYS = page_hashes(6)


def all_pages(pool):
    """Each page's bytes, cut from the pool's tensors without the pointers that the backend uses."""
    count = getattr(pool, "indexer_page_num", pool.size // pool.page_size)
    layers = pool.layer_num if pool.layout == "layer_first" else 1
    parts = [tensor.view(torch.uint8).view(layers, count, -1) for tensor in buffers(pool)]
    return torch.cat([part.transpose(0, 1).flatten(1) for part in parts], dim=1)


def transfer(name, pool, pages, keys, policy=PoolHitPolicy.ALL_PAGES):
    return PoolTransfer(name, slots(pool, pages), keys=keys, hit_policy=policy)


@pytest.mark.parametrize("calls", ["v1", "v2"])
@pytest.mark.parametrize(("kind", "layout"), [(k, one) for k in LAYOUTS for one in LAYOUTS[k]])
def test_pages_come_back_exactly_and_touch_no_others(kind, layout, calls, transport, backend):
    source, target = host_pool(kind, layout), host_pool(kind, layout)
    settings, last = {"transport": transport}, source.size // source.page_size - 1
    writer, reader = backend(source, settings=settings), backend(target, settings=settings)
    read, written, keys = [last, 0, 3], [1, last, 0], KEYS[:3]
    expected = all_pages(target)
    expected[written] = all_pages(source)[read]

    if calls == "v1":
        assert writer.batch_set_v1(keys, slots(source, read)) == [True] * 3
        assert reader.batch_get_v1(keys, slots(target, written)) == [True] * 3
    else:
        done = {PoolName.KV: [True] * 3}
        assert writer.batch_set_v2([transfer(PoolName.KV, source, read, keys)]) == done
        assert reader.batch_get_v2([transfer(PoolName.KV, target, written, keys)]) == done
    assert reader.batch_exists(KEYS) == 3
    assert torch.equal(all_pages(target), expected)


def test_each_context_parallel_rank_keeps_its_own_share_of_a_page(backend):
    def shard(rank):
        pool = host_pool("mla_shard", rank=rank)
        place = {"tp_rank": rank, "dcp_rank": rank, "dcp_size": 2, "is_mla_model": True}
        return pool, backend(pool, ranks=place | {"logical_page_size": 2 * pool.page_size})

    (source, writer), (target, reader), (_, other) = shard(1), shard(1), shard(0)
    expected = all_pages(target)
    expected[[0, 3]] = all_pages(source)[[2, 1]]
    assert writer.batch_set_v1(KEYS[:2], slots(source, [2, 1])) == [True] * 2
    assert reader.batch_get_v1(KEYS[:2], slots(target, [0, 3])) == [True] * 2
    assert torch.equal(all_pages(target), expected)
    assert other.batch_exists(KEYS) == 0


@pytest.mark.parametrize("layout", LAYOUTS["mha"])
def test_portable_pages_move_between_layouts(layout, backend):
    source, target = host_pool(layer_num=2, layout=layout), host_pool(layer_num=2)
    alone = {"settings": {"portable": True}, "ranks": {"tp_size": 1, "pp_size": 1}}
    assert backend(source, **alone).batch_set_v1(KEYS[:1], slots(source, [2])) == [True]
    assert backend(target, **alone).batch_get_v1(KEYS[:1], slots(target, [1])) == [True]
    size = source.page_size
    as_page_first = {
        "layer_first": lambda kv: kv.transpose(1, 2),
        "page_first": lambda kv: kv,
        "page_first_direct": lambda kv: kv.transpose(2, 3).flatten(1, 2),
        "page_head": lambda kv: kv.permute(0, 1, 3, 4, 2, 5).flatten(1, 2),
    }
    written = as_page_first[layout](source.kv_buffer.view(torch.int16))[:, 2 * size : 3 * size]
    assert torch.equal(target.kv_buffer.view(torch.int16)[:, size : 2 * size], written)


def test_a_get_names_exactly_the_missing_page(backend):
    pool = host_pool()
    storage = backend(pool)
    for page in (0, 2):
        before = HiCacheStorageExtraInfo(prefix_keys=KEYS[:page])
        storage.batch_set_v1([KEYS[page]], slots(pool, [page]), before)
    assert storage.batch_exists(KEYS) == 1
    assert storage.batch_get_v1(KEYS[:3], slots(pool, [3, 4, 5])) == [True, False, True]


@pytest.mark.parametrize(
    ("states", "windows", "indexed", "ends"),
    [
        ([1, 3, 4], [0, 1, 2, 3, 4], 5, [2, 4, 5]),
        ([1, 3], [0, 1, 2, 3, 4], 5, [2, 4]),
        ([1, 3, 4], [0, 1, 3, 4], 5, [2, 5]),
        ([0, 1, 3, 4], [0, 1, 2, 3, 4], 3, [1, 2]),
        ([5], [4, 5], 6, []),  # beyond the stored KV
        ([], [0, 1, 2, 3, 4], 5, []),
    ],
)
def test_a_hit_ends_only_where_every_pool_is_restorable(states, windows, indexed, ends, backend):
    kv, trailing = host_pool(), PoolHitPolicy.TRAILING_PAGES
    storage = backend(kv)
    storage.batch_set_v1(KEYS[:5], slots(kv, range(5)))
    wanted = []
    for name, kind, pages, policy, needs in [
        (PoolName.MAMBA, "mamba", states, trailing, 1),
        (PoolName.SWA, "mha", windows, trailing, 2),
        (PoolName.INDEXER, "indexer", range(indexed), PoolHitPolicy.ALL_PAGES, 0),
    ]:
        pool = host_pool(kind)
        storage.register_mem_host_pool_v2(pool, name)
        storage.batch_set_v2([transfer(name, pool, [p], [KEYS[p]], policy) for p in pages])
        wanted.append(PoolTransfer(name, keys=["placeholder"] * needs, hit_policy=policy))

    hit = storage.batch_exists_v2(KEYS, wanted)
    assert hit.restorable_prefix_pages == ends
    assert hit.kv_hit_pages == max(ends, default=0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("indexer", {"layout": "layer_first"}),
        ("mamba", {"extra_checkpoint_buffers": (torch.zeros(4, 8),)}),
    ],
)
def test_a_pool_without_zero_copy_pages_is_refused(kind, options, backend):
    with pytest.raises(ctxmem.UsageError, match="cannot store this"):
        backend(host_pool(kind, **options))


def test_an_unknown_kind_of_pool_is_refused(backend):
    pool = host_pool()
    pool.__class__ = type("PoolWithScales", (type(pool),), {})
    with pytest.raises(ctxmem.UsageError, match="PoolWithScales"):
        backend(pool)


def test_slots_that_are_not_whole_pages_are_refused(backend):
    pool = host_pool()
    with pytest.raises(ctxmem.UsageError, match="whole pages"):
        backend(pool).batch_set_v1(KEYS[:1], slots(pool, [0]) + 1)


@pytest.mark.brief
def test_packed_pages(backend):
    source, target = host_pool("mha", "layer_first"), host_pool("mha", "layer_first")
    for tensor in buffers(source):
        tensor.normal_()
    writer, reader = (backend(pool, settings={"packed": True}) for pool in (source, target))
    assert writer.batch_set_v1(KEYS[:2], slots(source, [0, 1])) == [True] * 2
    assert reader.batch_get_v1(KEYS[:2], slots(target, [0, 1])) == [True] * 2
    assert torch.equal(all_pages(target)[:2], all_pages(source)[:2])
    # The host pool is filled straight from the node's arena.
    counters = reader._client.counters()
    assert (
        counters["staged_bytes"]
        == 0
        < counters["mapped_bytes"]
        < all_pages(source)[:2].numel() / 1.3
    )
