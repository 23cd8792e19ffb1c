"""A user's program: `program.py FUNCTION JSON_ARGUMENTS` prints the function's result as JSON.

It uses only what the release documents, and runs unchanged on both builds.
"""

import contextlib
import hashlib
import json
import subprocess
import sys
import time

import numpy as np

import ctxmem

TOKENS, BLOCK, BLOCKS, LAYERS = 16, 64 << 10, 24, 4
TIMEOUT = 60


def open_cache(client, dtype="bfloat16"):
    return client.namespace("org/model@1", dtype, TOKENS, BLOCK, layout="kv", shard="tp=0/1")


def conversation(cache, name):
    """Its keys, and a row of bytes for each. The values cluster as KV's do, so they compress."""
    rng = np.random.default_rng(list(hashlib.sha256(name.encode()).digest()))
    keys = cache.keys(rng.integers(50_000, size=BLOCKS * TOKENS), salt=f"salt of {name}")
    values = rng.normal(size=(BLOCKS, BLOCK // 2)).astype(np.float32).view(np.uint32) >> 16
    return keys, values.astype(np.uint16).view(np.uint8)


def connect(address, nodes=1, **options):
    client = ctxmem.connect(address, timeout=TIMEOUT, **options)
    give_up = time.monotonic() + TIMEOUT
    while len(client.nodes) < nodes:
        assert time.monotonic() < give_up, client.nodes
        time.sleep(0.01)
    return client


def store(address, names, dtype="bfloat16", ttl=None, flush=False, **options):
    with connect(address, **options) as client:
        cache = open_cache(client, dtype)
        for name in names:
            assert cache.put(*conversation(cache, name), session=name, ttl=ttl).ok.all()
        assert not flush or client.flush()


def crowd(address, clients, command):
    """Fills the node with idle clients, runs the command, and has the clients read again."""
    with contextlib.ExitStack() as stack:
        caches = []
        for _ in range(clients):
            caches.append(open_cache(stack.enter_context(connect(address))))
            keys, data = conversation(caches[-1], "crowd")
            assert caches[-1].put(keys, data).ok.all()
        time.sleep(1.5)  # A node evicts these clients' connections only after a second of idling.
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        for cache in caches:
            out = np.zeros_like(data)
            assert cache.get(keys, out).ok.all() and (out == data).all()


def whole(address, names, dtype="bfloat16", **options):
    """Those that come back in full. Each must come back exactly, or not at all."""
    found = []
    with connect(address, **options) as client:
        cache = open_cache(client, dtype)
        for name in names:
            keys, data = conversation(cache, name)
            out = np.zeros_like(data)
            held, ok = cache.lookup(keys), cache.get(keys, out).ok
            assert held == ok.sum() and held in (0, BLOCKS), (name, held, ok)
            assert (out[ok] == data[ok]).all(), name
            found += [name] * bool(held)
    return found


def every_call(address, transport):
    with connect(address, transport=transport) as client:
        assert client.transport == transport
        cache = open_cache(client)
        keys, data = conversation(cache, f"every call over {transport}")
        assert cache.lookup(keys) == 0
        assert set(cache.get(keys, np.empty_like(data)).status) == {ctxmem.Status.MISSING}

        shared = client.alloc(data.size).reshape(data.shape)
        shared[:] = data
        assert cache.put(keys[:8], shared, session="calls", ttl=3600).ok.all()
        rest = cache.submit_put(keys[8:], data[8:], parent=keys[7], session="calls")
        assert rest.result(TIMEOUT).ok.all()
        assert cache.put(keys, np.zeros_like(data)).ok.all()  # duplicates keep the first bytes
        assert cache.submit_lookup(keys).result(TIMEOUT) == BLOCKS
        assert cache.exists(keys, peek=True).all() and cache.submit_exists(keys).result().all()

        own = client.register(np.empty_like(data))
        for buffer in (shared, own, np.empty_like(data)):
            buffer[:] = 0
            result = cache.get(keys, buffer, deadline=TIMEOUT)
            assert result.ok.all() and (result.sizes == BLOCK).all() and (buffer == data).all()
        client.unregister(own)

        layers = np.zeros((LAYERS, 2 * BLOCKS, BLOCK // LAYERS), np.uint8)
        pages = np.random.default_rng(1).permutation(2 * BLOCKS)[:BLOCKS]
        assert cache.submit_get(keys, ctxmem.Pages(list(layers)).select(pages)).result().ok.all()
        assert (np.hstack(list(layers[:, pages])) == data).all()
        span = np.empty((BLOCKS, 1000), np.uint8)
        assert cache.get(keys, span, span=(24, 1024)).ok.all()
        assert (span == data[:, 24:1024]).all()

        loose, sizes = keys[:3, ::-1].copy(), [1, 100, BLOCK]
        assert cache.put(loose, data, chain=False, sizes=sizes).ok.all()
        assert cache.get(loose, np.empty_like(data)).sizes.tolist() == sizes

        session = client.session("calls")
        assert session.pin(60) and client.flush()
        session.hint("tool_call")
        for act in (session.prefetch, session.demote, session.release):
            act()
        assert cache.get(keys, shared).ok.all() and (shared == data).all()
        assert {"staged_bytes", "registrations"} <= client.counters().keys()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
