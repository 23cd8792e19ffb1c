"""Any of the caller's memory will do, and only the bytes named are touched."""

import array
import gc
import mmap

import numpy as np
import pytest

from tests.client.common import BLOCK, KINDS, MIB, assert_hits, memory, new_cache, store
from tests.support import POISON, assert_blocks, contents, new_keys


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("block_bytes", "count", "offset"),
    [
        (1, 3, 5),
        (1000, 33, 4095),
        (4096, 8, 4096),
        (BLOCK, 40, 0),  # several windows
        (BLOCK + 1, 40, 3),
        (2 * MIB + 7, 1, 1),  # larger than a staged window
    ],
)
def test_a_round_trip_through_a_slice(client, kind, block_bytes, count, offset):
    cache, keys = new_cache(client, block_bytes), new_keys(count)
    end = offset + count * block_bytes
    whole = memory(client, kind, end + 5000)
    whole[offset:end] = contents(keys, block_bytes).ravel()
    assert cache.put(keys, whole[offset:end]).ok.all()
    assert_blocks(keys, whole[offset:end], block_bytes)
    assert_hits(cache, keys, whole[offset:])
    assert (whole[:offset] == POISON).all()
    assert (whole[end:] == POISON).all()


def test_a_block_larger_than_any_window(client):
    cache = new_cache(client, 9 * MIB)
    assert_hits(cache, store(cache, 1), client.alloc(9 * MIB))


OWN_BUFFERS = {
    "bytearray": bytearray,
    "memoryview": lambda size: memoryview(bytearray(size + 1))[1:],
    "array": lambda size: array.array("H", bytes(size)),
    "mmap": lambda size: mmap.mmap(-1, size),
    "float16 matrix": lambda size: np.zeros((size // 256, 128), np.float16),
}


@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize("kind", OWN_BUFFERS)
def test_any_buffer_of_the_callers(client, cache, kind, registered):
    buffer, keys, again = OWN_BUFFERS[kind](2 * BLOCK), store(cache, 2), new_cache(client)
    if registered:
        client.register(buffer)
    assert cache.get(keys, buffer).ok.all()
    assert_blocks(keys, buffer, BLOCK)
    assert again.put(keys, buffer).ok.all()
    assert_hits(again, keys)


@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize("kind", ["bytes", "file"])
def test_a_source_may_be_read_only(client, cache, tmp_path, kind, registered):
    keys = new_keys(2)
    source = contents(keys, BLOCK).tobytes()
    if kind == "file":
        (tmp_path / "blocks").write_bytes(source)
        source = np.memmap(tmp_path / "blocks", mode="r")
    if registered:
        client.register(source)
    assert cache.put(keys, source).ok.all()
    assert_hits(cache, keys)


def test_a_buffer_that_is_registered_in_part_or_no_longer(client, cache):
    keys, buffer = store(cache, 4), np.empty(4 * BLOCK, np.uint8)
    middle = client.register(buffer[BLOCK + 10 : 3 * BLOCK - 10])
    assert_hits(cache, keys, buffer)
    client.unregister(middle)
    assert_hits(cache, keys, buffer)


def test_a_slice_outlives_its_allocation_and_its_client(connect, shared_node, cache):
    keys, first = store(cache, 1), connect(shared_node)
    part = first.alloc(3 * BLOCK)[BLOCK : 2 * BLOCK]
    first.close()
    gc.collect()
    assert not part.any()
    assert_hits(cache, keys, part)


@pytest.mark.parametrize("kind", KINDS)
def test_only_memory_that_the_node_cannot_reach_is_staged(client, cache, transport, kind):
    keys, buffer = new_keys(20), memory(client, kind, 20 * BLOCK)
    buffer[:] = contents(keys, BLOCK).ravel()
    assert cache.put(keys, buffer).ok.all()
    assert_hits(cache, keys, buffer)
    direct = {"shm": ["alloc"], "rdma": ["alloc", "registered"], "tcp": KINDS}[transport]
    staged_calls = 0 if kind in direct else 1 if transport == "shm" else 2  # over shm, only the put
    assert client.counters()["staged_bytes"] == staged_calls * len(buffer)


def test_blocks_larger_than_the_staging_buffer(client):
    cache = new_cache(client, 2 * MIB + 77)
    keys, buffer = new_keys(3), memory(client, "plain", 3 * cache.block_bytes)
    assert cache.put(keys[::2], contents(keys[::2], cache.block_bytes)).ok.all()
    ok = cache.get(keys, buffer).ok
    assert ok.tolist() == [True, False, True]
    assert_blocks(keys, buffer, cache.block_bytes, where=ok)


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_registered_per_call(client, cache, kind):
    keys, buffer = store(cache, 2), memory(client, kind, 12 * BLOCK)
    assert_hits(cache, keys, buffer)
    before = client.counters()["registrations"]
    for block in range(10):
        assert_hits(cache, keys, buffer[block * BLOCK :])
        assert cache.put(new_keys(2), buffer[block * BLOCK :]).ok.all()
    assert client.counters()["registrations"] == before
