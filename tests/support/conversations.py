"""Conversations that grow from one root, and where a cluster keeps them."""

import json

import numpy as np

from tests.support.blocks import POISON, assert_blocks, contents, new_keys
from tests.support.processes import run_cli

BLOCK = 16 << 10


def open_cache(client, model="cluster", block_bytes=BLOCK, **options):
    return client.namespace(model, "uint8", 4, block_bytes, **options)


def put(cache, keys, **options):
    assert cache.put(keys, contents(keys, cache.block_bytes), **options).ok.all()
    return keys


def converse(cache, count, root_blocks=8, turns=3, turn_blocks=4, seed=1):
    """Grows conversations turn by turn. Like an engine, it puts only what a lookup missed."""
    rng = np.random.default_rng(seed)
    chains = [new_keys(root_blocks, rng)] * count
    for _ in range(turns):
        for number in range(count):
            chain = chains[number] = np.concatenate([chains[number], new_keys(turn_blocks, rng)])
            held = cache.lookup(chain)
            put(cache, chain[held:], parent=chain[held - 1] if held else None, session=f"s{number}")
    return chains


def is_whole(cache, chain):
    """Whether the whole chain hits. It also asserts that every block that hits is exact."""
    buffer = np.full(len(chain) * cache.block_bytes, POISON, np.uint8)
    held, ok = cache.lookup(chain), cache.get(chain, buffer).ok
    assert_blocks(chain, buffer, cache.block_bytes, where=ok)
    return held == len(chain) and bool(ok.all())


def count_whole(cache, chains):
    return sum(is_whole(cache, chain) for chain in chains)


def joined(nodes):
    return ",".join(node.address for node in nodes)


def held_bytes(nodes):
    return [node.counters()["bytes"] for node in nodes]


def ask(*args, env=None):
    """Runs a command that must succeed, and returns its parsed JSON."""
    done = run_cli(*args, "--json", env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
