"""What a many-block call costs the node's RDMA device."""

from random import randbytes

import numpy as np
import pytest

import ctxmem
from tests.rdma.connection import OK, WANTED

BLOCKS = 1024


def cost(node, before):
    """The doorbells, work requests and bytes since the counters were `before`."""
    after = node.counters()
    names = ("rdma_doorbells_total", "rdma_work_requests_total", "rdma_bytes_total")
    return tuple(after[name] - before[name] for name in names)


@pytest.mark.parametrize("stride", [1, 2], ids=["whole", "apart"])
def test_many_blocks_cost_few_doorbells_and_no_staging(shared_node, client, cache, capsys, stride):
    tokens = list(range(BLOCKS * cache.block_tokens))
    keys = cache.keys(tokens)
    size = BLOCKS * cache.block_bytes
    memory = client.alloc(stride * size)
    pages = np.frombuffer(memory, np.uint8).reshape(-1, cache.block_bytes)
    buffer = memory if stride == 1 else ctxmem.Pages([pages]).select(range(0, len(pages), stride))
    data = np.frombuffer(randbytes(size), np.uint8).reshape(BLOCKS, -1)

    def measure(call):
        before = shared_node.counters()
        assert all(call(keys, buffer).ok)
        doorbells, requests, moved = cost(shared_node, before)
        staged = client.counters()["staged_bytes"]
        with capsys.disabled():
            print(
                f"\n{call.__name__} of {BLOCKS} blocks, stride {stride}: {doorbells} doorbells, "
                f"{requests} work requests, {moved} bytes, {staged} staged"
            )
        assert 1 <= doorbells <= BLOCKS // 64
        # Neighbours share a work request, at least 16 of them however the arena has scattered
        # them, and a read follows each window's writes. Blocks that lie apart cannot share.
        assert requests <= BLOCKS // 16 + doorbells if stride == 1 else requests >= BLOCKS
        assert moved == size
        assert staged == 0

    # The client opens connections as it needs them, and each one's probe rings a doorbell too.
    assert all(cache.put(cache.keys(tokens, salt="warm"), buffer).ok)

    pages[::stride] = data
    measure(cache.put)
    pages[:] = 0
    measure(cache.get)
    assert np.array_equal(pages[::stride], data)

    # The counter does see memory that is not registered.
    assert all(cache.get(keys[:1], bytearray(cache.block_bytes)).ok)
    assert client.counters()["staged_bytes"] == cache.block_bytes


@pytest.mark.parametrize(("count", "get_doorbells"), [(127, 1), (128, 2)])
def test_a_doorbell_carries_128_work_requests(shared_node, connection, space, count, get_doorbells):
    keys, region = space.keys(range(count * 4)), connection.register(bytes(2 * count * 4096))
    apart = [region.segment(2 * i * 4096, 4096) for i in range(count)]
    before = shared_node.counters()
    assert connection.put(space, keys) == [WANTED] * count
    assert connection.fill(apart) == [OK] * count
    assert cost(shared_node, before) == (1, count, count * 4096)

    before = shared_node.counters()
    assert connection.get(space, keys, apart)[0] == [OK] * count
    assert cost(shared_node, before) == (get_doorbells, count + 1, count * 4096)
