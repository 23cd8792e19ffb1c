"""Seeded random calls, checked against a dictionary."""

import numpy as np
import pytest

from tests.client.common import KIB, KINDS, memory, new_cache, statuses
from tests.support import POISON, contents, new_keys

DEPTH = 8


class Walk:
    """Puts and reads prompts that share prefixes. Each put offers new bytes for its keys."""

    def __init__(self, client, block_bytes, seed, evicts):
        self.rng, self.evicts = np.random.default_rng(seed), evicts
        self.cache = new_cache(client, block_bytes)
        self.buffers = [memory(client, kind, (DEPTH + 1) * block_bytes) for kind in KINDS]
        self.model = {}
        self.hits = self.evictions = 0

    def run(self, steps):
        for _ in range(steps):
            blocks = self.rng.integers(2, size=self.rng.integers(DEPTH + 1))
            keys = self.cache.keys(np.repeat(blocks, self.cache.block_tokens))
            self.look(keys)
            (self.put if self.rng.random() < 0.5 else self.get)(keys)

    def buffer(self, blocks):
        size = self.cache.block_bytes
        offset = self.rng.choice([0, self.rng.integers(size)])
        whole = self.buffers[self.rng.integers(len(KINDS))]
        return whole[offset : offset + blocks * size].reshape(blocks, size)

    def stored(self, keys):
        return [key.tobytes() in self.model for key in keys]

    def look(self, keys):
        """Learns of evictions, which may take only the end of a chain."""
        length = self.cache.lookup(keys)
        for key in keys[length:] if self.evicts else ():
            self.evictions += self.model.pop(key.tobytes(), None) is not None
        expected = [block < length for block in range(len(keys))]
        assert self.cache.exists(keys).tolist() == self.stored(keys) == expected

    def put(self, keys):
        """From somewhere in the stored prefix on."""
        first = self.rng.integers(sum(self.stored(keys)) + 1)
        parent, keys = keys[first - 1] if first else None, keys[first:]
        size, buffer = self.cache.block_bytes, self.buffer(len(keys))
        buffer[:] = contents(new_keys(len(keys), self.rng), size)
        sizes = np.minimum(size, self.rng.integers(1, 2 * size, len(keys)))
        assert self.cache.put(keys, buffer, parent=parent, sizes=sizes).ok.all()
        for key, row, length in zip(keys, buffer, sizes, strict=True):
            self.model.setdefault(key.tobytes(), row[:length].tobytes())

    def get(self, keys):
        keys, buffer = self.rng.permutation(keys), self.buffer(len(keys))
        buffer[:] = POISON
        if self.rng.random() < 0.5:
            result = self.cache.get(keys, buffer)
        else:
            result = self.cache.submit_get(keys, buffer).result()
        assert statuses(result) <= {"OK", "MISSING"}
        assert result.ok.tolist() == self.stored(keys)
        for key, row, size in zip(keys, buffer, result.sizes, strict=True):
            same = row[:size].tobytes() == self.model.get(key.tobytes(), b"")
            assert same, f"block {key.tobytes().hex()} is not what was first put"
        self.hits += result.ok.sum()


@pytest.mark.parametrize("seed", [1, 2])
def test_with_room_the_node_is_a_dictionary(client, shared_node, seed):
    walk = Walk(client, 6000, seed, evicts=False)
    walk.run(200)
    assert walk.hits
    shared_node.at_rest()


@pytest.mark.parametrize("seed", [3, 4])
def test_without_room_chains_only_get_shorter(connect, tiny_node, seed):
    walk = Walk(connect(tiny_node), 200 * KIB, seed, evicts=True)
    walk.run(200)
    assert walk.hits
    assert walk.evictions
    counters = tiny_node.at_rest()
    # Blocks are padded to 64 bytes.
    padding = counters["dram_capacity_bytes"] - counters["dram_free_bytes"] - counters["dram_bytes"]
    assert 0 <= padding < 64 * counters["dram_blocks"]
