"""Gets that read blocks from flash a layer at a time, when DRAM cannot keep them all."""

import numpy as np
import pytest

import ctxmem
from tests.support import WAIT_SECONDS, contents, new_keys
from tests.support.kv import like_kv
from tests.tiers.support import BLOCK, MIB, namespace

LAYERS = 16
SPAN = BLOCK // LAYERS
DRAM_BLOCKS = 4 * MIB // BLOCK


@pytest.fixture
def rig(rig):
    return rig.start(flash=[f"{rig.flash}:64MiB"], compression="none")


def connect(rig, **options):
    return ctxmem.connect(rig.node.address, timeout=WAIT_SECONDS, **options)


def store(rig, *lengths, **options):
    """Returns the keys of chains that are only on flash."""
    chains = [rig.store(length, **options) for length in lengths]
    rig.store(2 * DRAM_BLOCKS)
    return chains


def get_layer(cache, keys, layer):
    buffer = np.zeros((len(keys), SPAN), np.uint8)
    return cache.get(keys, buffer, span=(layer * SPAN, (layer + 1) * SPAN)), buffer


def check_layers(cache, chains, layers):
    expected = [contents(keys, BLOCK).reshape(-1, LAYERS, SPAN) for keys in chains]
    for layer in layers:
        for keys, blocks in zip(chains, expected, strict=True):
            result, buffer = get_layer(cache, keys, layer)
            assert result.ok.all()
            assert (buffer == blocks[:, layer]).all()


@pytest.mark.parametrize("lookup", [False, True])
@pytest.mark.parametrize("lengths", [(100, 100, 100), (3 * DRAM_BLOCKS,)])
def test_blocks_are_read_from_flash_about_once(rig, transport, lengths, lookup):
    chains = store(rig, *lengths)
    before = rig["flash_read_bytes_total"]
    with connect(rig, transport=transport) as client:
        cache = namespace(client)
        for keys in chains if lookup else ():
            assert cache.lookup(keys) == len(keys)
        check_layers(cache, chains, range(LAYERS))
        assert client.counters()["read_ahead_bytes"] == 0
    assert rig.at_rest()["flash_read_bytes_total"] - before < 1.6 * sum(lengths) * BLOCK


def test_a_load_that_fits_is_not_read_ahead(rig):
    check_layers(rig.cache, store(rig, 100), [0, 1])
    assert rig.client.counters()["read_ahead_bytes"] == 0


@pytest.mark.parametrize("limit", [0, MIB])
def test_the_memory_for_reading_ahead_is_bounded(rig, limit):
    chains = store(rig, 2 * DRAM_BLOCKS)
    with connect(rig, read_ahead_bytes=limit) as client:
        check_layers(namespace(client), chains, [0, 1, 2])
        assert limit // 2 <= client.counters()["read_ahead_bytes"] <= limit


def test_layers_may_come_in_any_order(rig):
    check_layers(rig.cache, store(rig, 2 * DRAM_BLOCKS), [5, 7, 6, LAYERS - 1, 0, 9, 9])


def test_short_blocks_end_where_they_did(rig):
    count = 3 * DRAM_BLOCKS
    sizes = np.resize([BLOCK, BLOCK, SPAN + 7, 5], count)
    (keys,) = store(rig, count, sizes=sizes)
    blocks = contents(keys, BLOCK).reshape(-1, LAYERS, SPAN)
    for layer in range(3):
        result, buffer = get_layer(rig.cache, keys, layer)
        assert result.ok.all()
        assert (result.sizes == np.clip(sizes - layer * SPAN, 0, SPAN)).all()
        filled = np.arange(SPAN) < result.sizes[:, None]
        assert (buffer == blocks[:, layer])[filled].all()
        assert rig.client.counters()["read_ahead_bytes"] > 0


def test_what_was_read_ahead_is_not_served_once_it_is_purged_or_replaced(rig):
    (keys,) = store(rig, new_keys(2 * DRAM_BLOCKS), session="s")
    check_layers(rig.cache, [keys], [0])
    assert rig.client.counters()["read_ahead_bytes"] > DRAM_BLOCKS * BLOCK
    rig.purge(session="s")
    replaced = len(keys) // 2
    assert rig.cache.put(keys[:replaced], np.full(replaced * BLOCK, 7, np.uint8)).ok.all()
    assert rig.client.flush()
    result, buffer = get_layer(rig.cache, keys, 1)
    assert result.ok[:replaced].all()
    assert not result.ok[replaced:].any()
    assert (buffer[:replaced] == 7).all()


def test_packed_blocks_are_read_from_flash_about_once(rig, transport):
    count = 4 * DRAM_BLOCKS
    keys, blocks = new_keys(count), like_kv(0, (count, LAYERS, SPAN))
    with connect(rig, transport=transport) as client:
        cache = client.namespace("packed", "bfloat16", 4, BLOCK, packed=True)
        assert cache.put(keys, blocks).ok.all() and client.flush()
        before = rig["flash_read_bytes_total"]
        for layer in range(LAYERS):
            result, buffer = get_layer(cache, keys, layer)
            assert result.ok.all() and np.array_equal(buffer, blocks[:, layer])
    assert 0 < rig.at_rest()["flash_read_bytes_total"] - before < 1.6 * blocks.size / 1.3
