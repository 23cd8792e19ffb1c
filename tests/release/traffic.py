"""`traffic.py ADDRESS NAME`: a client that puts, flushes and gets until its input ends.

It prints a line of JSON for each round, and at the end one that names the flushed conversations
that are gone. A call that raises, or a wrong byte, ends it with a traceback. It uses only what the
release documents, and runs unchanged on both builds.
"""

import itertools
import json
import random
import select
import sys
import time

import numpy as np

import ctxmem

TOKENS, BLOCK, BLOCKS = 16, 16 << 10, 4
# Every client stores and reads these conversations, with two replicas, so that the builds read
# each other's blocks.
SHARED = [f"shared-{number}" for number in range(12)]
# Keeps the flushed blocks well within the drives, so that none is evicted.
PAUSE_SECONDS = 0.02


def conversation(cache: ctxmem.Namespace, name: str) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(list(name.encode()))
    keys = cache.keys(rng.integers(50_000, size=BLOCKS * TOKENS))
    return keys, rng.integers(256, size=(BLOCKS, BLOCK), dtype=np.uint8)


def store(client: ctxmem.Client, cache: ctxmem.Namespace, name: str) -> bool:
    """Returns whether the conversation is flushed."""
    stored = cache.put(*conversation(cache, name), session=name).ok.all()
    return client.flush() and bool(stored)


def hits(cache: ctxmem.Namespace, name: str) -> bool:
    keys, data = conversation(cache, name)
    out = np.zeros_like(data)
    held, ok = cache.lookup(keys), cache.get(keys, out).ok
    assert (out[ok] == data[ok]).all(), f"wrong bytes in {name}"
    return held == BLOCKS and bool(ok.all())


def main(address: str, own_name: str) -> None:
    with ctxmem.connect(address) as client:
        single, double = (
            client.namespace("org/model@1", "uint8", TOKENS, BLOCK, replicas=count)
            for count in (1, 2)
        )
        assert all(store(client, double, name) for name in SHARED)
        flushed = list(SHARED)
        for number in itertools.count():
            if select.select([sys.stdin], [], [], PAUSE_SECONDS)[0]:
                break
            started, name = time.monotonic(), f"{own_name}-{number}"
            if store(client, single, name):
                flushed.append(name)
            outcome = {
                "flushed": flushed[-1] == name,
                "hit": hits(single, random.choice(flushed)),
                "replica_hit": hits(double, SHARED[number % len(SHARED)]),
                "nodes": len(client.nodes),
                "seconds": time.monotonic() - started,
            }
            print(json.dumps(outcome), flush=True)
        print(json.dumps([name for name in flushed if not hits(single, name)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
