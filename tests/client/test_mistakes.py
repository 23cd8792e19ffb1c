"""A mistake raises UsageError and says what is wrong, whether or not a node is up."""

import numpy as np
import pytest

import ctxmem
from ctxmem import Pages, UsageError
from tests.client.common import TINY_BYTES, assert_hits, new_cache, store
from tests.support import new_keys

KEYS = new_keys(2)


def rows(*shape):
    return np.zeros(shape, np.uint8)


BAD_CALLS = {
    "short target": (lambda c: c.get(KEYS, rows(127)), "127 bytes"),
    "short source": (lambda c: c.put(KEYS, rows(127)), "127 bytes"),
    "short target, submitted": (lambda c: c.submit_get(KEYS, rows(127)), "127 bytes"),
    "read-only target": (lambda c: c.get(KEYS, bytes(128)), "writable"),
    "strided buffer": (lambda c: c.get(KEYS, rows(256)[::2]), "contiguous"),
    "list for a buffer": (lambda c: c.put(KEYS, [0] * 128), "not a buffer"),
    "objects for a buffer": (lambda c: c.get(KEYS, np.empty(128, object)), "not a buffer"),
    "narrow keys": (lambda c: c.lookup(KEYS[:, :15]), "keys"),
    "flat keys": (lambda c: c.exists(KEYS[0]), "keys"),
    "wide integers for keys": (lambda c: c.lookup(KEYS.astype(int)), "keys"),
    "ragged keys": (lambda c: c.lookup([[1], [1, 2]]), "keys"),
    "too few sizes": (lambda c: c.put(KEYS, rows(128), sizes=[1]), "sizes"),
    "size of zero": (lambda c: c.put(KEYS, rows(128), sizes=[0, 1]), "sizes"),
    "size beyond a block": (lambda c: c.put(KEYS, rows(256), sizes=[1, 65]), "sizes"),
    "two parents": (lambda c: c.put(KEYS, rows(128), parent=KEYS), "parent"),
    "parent of no chain": (lambda c: c.put(KEYS, rows(128), parent=KEYS[0], chain=False), "parent"),
    "negative ttl": (lambda c: c.put(KEYS, rows(128), ttl=-1), "ttl"),
    "long session": (lambda c: c.put(KEYS, rows(128), session="s" * 1025), "session"),
    "deadline of nan": (lambda c: c.lookup(KEYS, deadline=float("nan")), "deadline"),
    "negative token": (lambda c: c.keys([-1, 0, 0, 0]), "token_ids"),
    "huge token": (lambda c: c.keys([2**32, 0, 0, 0]), "token_ids"),
    "fractional token": (lambda c: c.keys([0.5, 0, 0, 0]), "token_ids"),
    "batch of prompts": (lambda c: c.keys([[1, 2, 3, 4]] * 2), "token_ids"),
    "extra beyond the prompt": (lambda c: c.keys(range(4), extra={1: b"x"}), "extra"),
    "extra without a block": (lambda c: c.keys(range(4), extra=b"x"), "extra"),
    "no parts": (lambda c: Pages([]), "parts"),
    "parts of another size": (lambda c: c.get(KEYS, Pages([rows(2, 63)])), "63 bytes"),
    "too few pages": (lambda c: c.get(KEYS, Pages([rows(2, 32), rows(1, 32)])), "pages"),
    "page out of range": (lambda c: Pages([rows(2, 64)], [0, 2]), "page numbers"),
    "negative page": (lambda c: Pages([rows(2, 64)]).select([-1]), "page numbers"),
    "one page for two": (lambda c: c.get(KEYS, Pages([rows(2, 64)], [1, 1])), "twice"),
    "page in pieces": (lambda c: Pages([rows(2, 128)[:, ::2]]), "contiguous"),
}

BAD_REQUESTS = {
    "empty blocks": (lambda c: c.namespace("m", "bfloat16", 4, 0), "block_bytes"),
    "no tokens": (lambda c: c.namespace("m", "bfloat16", 0, 64), "block_tokens"),
    "dtype object": (lambda c: c.namespace("m", np.float16, 4, 64), "dtype"),
    "long model": (lambda c: c.namespace("m" * 1025, "bfloat16", 4, 64), "model"),
    "negative alloc": (lambda c: c.alloc(-1), "size"),
    "vast alloc": (lambda c: c.alloc(2**60), "size"),
    "unregister a stranger": (lambda c: c.unregister(rows(8)), "not registered"),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call(offline, name):
    call, message = BAD_CALLS[name]
    with pytest.raises(UsageError, match=message):
        call(new_cache(offline, 64))


@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_a_bad_request_to_the_client(offline, name):
    call, message = BAD_REQUESTS[name]
    with pytest.raises(UsageError, match=message):
        call(offline)


@pytest.mark.parametrize("address", ["", "127.0.0.1", "127.0.0.1:65536", "127.0.0.1:port"])
def test_a_bad_address(address):
    with pytest.raises(UsageError, match="HOST:PORT"):
        ctxmem.connect(address, required=False)


@pytest.mark.parametrize(("option", "value"), [("transport", "udp"), ("timeout", 0)])
def test_a_bad_option(dead_address, option, value):
    with pytest.raises(UsageError, match=option):
        ctxmem.connect(dead_address, required=False, **{option: value})


def test_a_block_larger_than_the_arena(connect, tiny_node):
    client = connect(tiny_node)
    cache = new_cache(client)
    keys = store(cache, 2)
    with pytest.raises(UsageError, match="--dram"):
        new_cache(client, TINY_BYTES + 1).put(new_keys(1), rows(TINY_BYTES + 1))
    assert_hits(cache, keys)


def test_use_after_close(client):
    cache = new_cache(client, 64)
    client.close()
    client.close()
    for use in (
        lambda: cache.lookup(KEYS),
        lambda: cache.get(KEYS, rows(128)),
        lambda: cache.submit_put(KEYS, rows(128)),
        lambda: client.alloc(1),
        client.flush,
    ):
        with pytest.raises(UsageError, match="closed"):
            use()


def test_every_error_has_one_base():
    assert issubclass(UsageError, ctxmem.Error)
    assert issubclass(ctxmem.ConnectError, ctxmem.Error)
