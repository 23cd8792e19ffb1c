"""Gathering a block's parts from the caller's pages, and scattering them back."""

import numpy as np
import pytest

from ctxmem import Pages
from tests.client.common import KINDS, assert_hits, memory, new_cache, store
from tests.support import POISON, contents, new_keys

PAGES = 7
INDEX = [5, 0, 3, 4]


def make_parts(client, kind, widths):
    whole = memory(client, kind, PAGES * sum(widths))
    return [part.reshape(PAGES, -1) for part in np.split(whole, PAGES * np.cumsum(widths[:-1]))]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("widths", [[8192] * 2, [1, 5000, 12288, 77], [256] * 64], ids=len)
def test_a_block_is_its_parts_in_order(client, kind, widths):
    cache, again = (new_cache(client, sum(widths)) for _ in range(2))
    keys, parts = store(cache, len(INDEX)), make_parts(client, kind, widths)
    assert cache.get(keys, Pages(parts, INDEX)).ok.all()
    rows = np.hstack(parts)
    assert np.array_equal(rows[INDEX], contents(keys, sum(widths)))
    assert (np.delete(rows, INDEX, axis=0) == POISON).all()
    assert again.put(keys, Pages(parts, INDEX)).ok.all()
    assert_hits(again, keys)


def test_select_leaves_the_original_as_it_was(client):
    cache, parts = new_cache(client, 300), make_parts(client, "plain", [100, 200])
    keys, pages = store(cache, 2), Pages(parts)
    assert cache.get(keys, pages.select([6, 4])).ok.all()
    assert cache.get(keys, pages).ok.all()
    assert np.array_equal(np.hstack(parts)[[6, 4, 0, 1]], contents(keys[[0, 1, 0, 1]], 300))


@pytest.mark.parametrize("kind", KINDS)
def test_parts_may_be_strided_views_of_any_dtype(client, kind):
    cache = new_cache(client, 8192)
    pool = memory(client, kind, PAGES * 3 * 4096).reshape(PAGES, 3, 4096)
    typed = pool.view(np.float16).reshape(PAGES, 3, 16, 128)
    keys = store(cache, PAGES)
    assert cache.get(keys, Pages([typed[:, 2], typed[::-1, 0]])).ok.all()
    assert np.array_equal(np.hstack([pool[:, 2], pool[::-1, 0]]), contents(keys, 8192))
    assert (pool[:, 1] == POISON).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_short_block_ends_inside_a_part(client, kind):
    cache, keys, sizes = new_cache(client, 8192), new_keys(3), [5000, 10, 8192]
    payload, parts = contents(keys, 8192), make_parts(client, kind, [4096, 4096])
    assert cache.put(keys, Pages(np.hsplit(payload, 2)), sizes=sizes).ok.all()
    assert cache.get(keys, Pages(parts)).sizes.tolist() == sizes
    for row, size in zip(payload, sizes, strict=True):
        row[size:] = POISON
    assert np.array_equal(np.hstack(parts)[:3], payload)
