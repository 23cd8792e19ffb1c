"""The flash tier when nothing goes wrong."""

import numpy as np
import pytest

import ctxmem
from tests.support import WAIT_SECONDS, contents, eventually, new_keys
from tests.tiers.disks import WatchedDisk
from tests.tiers.support import BLOCK, MIB, get, namespace, put, segments


@pytest.fixture
def rig(rig):
    """Without real syncs, which only cost time here."""
    start = rig.start
    rig.start = lambda **settings: start(WatchedDisk(), **settings)
    return rig


def test_a_prefix_larger_than_dram_is_stored_and_streams_back(rig, transport):
    rig.start(dram="2MiB")
    with ctxmem.connect(rig.node.address, transport=transport, timeout=WAIT_SECONDS) as client:
        cache = namespace(client)
        keys = put(cache, 8 * MIB // BLOCK)
        assert client.flush()
        assert cache.lookup(keys) == len(keys)
        assert get(cache, keys).all()
    counters = rig.at_rest()
    assert (counters["flash_blocks"], counters["flash_bytes"]) == (len(keys), 8 * MIB)
    assert counters["flash_read_bytes_total"] >= 6 * MIB
    assert counters["unwritten_blocks_total"] == 0


def test_a_block_on_flash_is_not_written_again(rig):
    keys = rig.start(dram="1MiB").store(256)
    written = rig["flash_written_bytes_total"]
    for _ in range(3):
        assert rig.get(keys).all()
    rig.store(keys)
    assert rig["flash_written_bytes_total"] == written


def test_the_last_tier_gives_up_tails_and_keeps_heads(rig):
    rig.start()
    chains = [new_keys(256) for _ in range(8)]
    for keys in chains:
        rig.store(keys)
    assert rig["cold_evicted_blocks_total"] and rig["reclaimed_segments_total"]
    # This comes first, since using the others would leave the last chain to a trim under way.
    assert rig.get(chains[-1]).all()
    for keys in chains:
        present = rig.cache.exists(keys).tolist()
        assert present == sorted(present, reverse=True)
    assert sum(rig.cache.lookup(keys) for keys in chains) * BLOCK > 8 * MIB
    rig.stop()
    assert sum(path.stat().st_size for path in segments(rig.flash)) <= 16 * MIB


def test_a_head_that_is_in_use_outlives_its_segment(rig):
    head = rig.start().store(32)
    first = segments(rig.flash)[0]
    for _ in range(24):
        rig.store(64, parent=None)
        assert rig.cache.lookup(head) == len(head)
    assert first.exists() or rig["rewritten_blocks_total"]
    assert rig.start().get(head).all()


def test_what_flash_cannot_hold_is_handed_down(rig):
    rig.start(**rig.with_object)
    keys = np.concatenate([rig.store(256) for _ in range(7)])
    assert rig["object_blocks"] >= 12 * MIB // BLOCK
    assert rig.get(keys).all()
    assert rig.start().get(keys).all()
    assert rig["object_read_bytes_total"] >= 12 * MIB


def test_every_drive_takes_a_share(rig, tmp_path):
    drives = [tmp_path / name for name in "abc"]
    keys = rig.start(flash=[f"{drive}:16MiB" for drive in drives]).store(30 * MIB // BLOCK)
    assert all(segments(drive) for drive in drives)
    assert rig.start(flash=[f"{drive}:16MiB" for drive in reversed(drives)]).get(keys).all()


def test_a_drive_that_is_no_longer_named_leaves_the_index(rig, tmp_path):
    keys = rig.start().store(64)
    rig.start(flash=[f"{tmp_path / 'other'}:16MiB"])
    assert rig.node._cold.segments.index.serials() == []
    assert rig.start(flash=[f"{rig.flash}:16MiB"]).get(keys).all()


def test_sigterm_drains_dram_and_the_next_start_is_warm(start_node, tmp_path):
    node = start_node("--flash", f"{tmp_path / 'flash'}:64MiB")
    with ctxmem.connect(node.address, timeout=WAIT_SECONDS) as client:
        keys = put(namespace(client), 1000)
    assert node.terminate() == 0
    with ctxmem.connect(node.start().address, timeout=WAIT_SECONDS) as client:
        assert namespace(client).lookup(keys) == len(keys)
        assert get(namespace(client), keys).all()


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16"])
def test_short_blocks_keep_their_sizes(rig, dtype):
    sizes = [1, 2, 15, 4095, 4096, 4097, BLOCK - 1, BLOCK]
    keys = put(namespace(rig.start().client, dtype=dtype), len(sizes), sizes=sizes)
    back = np.zeros((len(keys), BLOCK), np.uint8)
    result = namespace(rig.start().client, dtype=dtype).get(keys, back.ravel())
    assert result.sizes.tolist() == sizes
    assert np.array_equal(back, contents(keys, BLOCK) * (np.arange(BLOCK) < np.c_[sizes]))


def test_a_ttl_holds_on_flash_and_across_a_restart(rig):
    rig.start()
    brief, lasting = rig.store(8, ttl=0.05), rig.store(8, ttl=3600)
    eventually(lambda: rig["flash_blocks"] == len(lasting))  # a lookup would renew them
    assert not rig.get(brief).any()
    assert not rig.start().cache.exists(brief).any()
    assert rig.get(lasting).all()


def test_a_block_too_large_for_flash_makes_the_flush_false(rig):
    cache = namespace(rig.start(dram="8MiB").client, block_bytes=3 * MIB)
    keys = put(cache, 1)
    assert not rig.client.flush()
    assert rig["oversized_blocks_total"] == 1
    assert get(cache, keys).all()


def test_the_number_of_files_does_not_grow_with_the_number_of_blocks(rig):
    cache = namespace(rig.start(flash=[f"{rig.flash}:1GiB"]).client, block_bytes=64)
    for _ in range(20):
        put(cache, 1000)
        assert rig.client.flush()
    assert rig["flash_blocks"] == 20_000
    assert len(list(rig.flash.iterdir())) <= 4
