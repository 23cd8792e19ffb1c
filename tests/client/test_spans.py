"""Reading part of each block, and asking without using."""

import numpy as np
import pytest

import ctxmem
from tests.client.common import KINDS, TINY_BYTES, memory, new_cache, store
from tests.support import POISON, contents, new_keys

BLOCK = 600_000


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("span", [(0, 1), (0, BLOCK), (4096, 8192), (77, BLOCK - 1)])
def test_a_span_is_packed_in_the_buffer(client, kind, span):
    cache, width = new_cache(client, BLOCK), span[1] - span[0]
    stored = store(cache, 4)
    keys = np.vstack([stored[:2], new_keys(1), stored[2:]])
    buffer = memory(client, kind, len(keys) * width + 1)
    result = cache.get(keys, buffer, span=span)
    assert result.sizes.tolist() == [width, width, 0, width, width]
    rows = buffer[:-1].reshape(len(keys), width)[result.ok]
    assert np.array_equal(rows, contents(stored, BLOCK)[:, slice(*span)])
    assert buffer[-1] == POISON


def test_a_short_block_gives_what_it_has_of_the_span(client):
    cache, keys = new_cache(client, 100), new_keys(3)
    data = contents(keys, 100)
    assert cache.put(keys, data, sizes=[10, 50, 100]).ok.all()
    buffer = np.zeros((3, 20), np.uint8)
    result = cache.submit_get(keys, buffer, span=(40, 60)).result()
    assert result.ok.all() and result.sizes.tolist() == [0, 10, 20]
    assert np.array_equal(buffer[1, :10], data[1, 40:50])
    assert np.array_equal(buffer[2], data[2, 40:60])


@pytest.mark.parametrize("span", [(5, 5), (-1, 5), (0, 101), 7, (1, 2, 3), (0.0, 1.0)])
def test_a_bad_span_is_a_mistake(offline, span):
    with pytest.raises(ctxmem.UsageError, match="span"):
        new_cache(offline, 100).get(new_keys(1), bytearray(200), span=span)


def test_a_peek_keeps_nothing_alive(connect, start_node):
    node = start_node("--dram", TINY_BYTES)
    cache = new_cache(connect(node), TINY_BYTES // 3)
    peeked, used = store(cache, 1), store(cache, 1)
    assert cache.exists(used).all()
    assert cache.submit_exists(np.vstack([peeked, new_keys(1)]), peek=True).result().tolist() == [
        1,
        0,
    ]
    store(cache, 1), store(cache, 1)
    assert not cache.exists(peeked, peek=True).any()
    assert node.counters()["lookup_blocks_total"] == 1
