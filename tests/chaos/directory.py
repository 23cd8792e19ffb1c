"""Looks up chains from clients that have not seen them, by hints that the faults make stale."""

import collections
import contextlib

import numpy as np

from tests.chaos.witness import TTL
from tests.support import contents, new_keys
from tests.support.conversations import is_whole, open_cache

# The second turn takes a chain past 256 blocks, where its hints move to another node.
BLOCK, TURN_BLOCKS, KEPT = 64, 150, 9


class Strangers:
    """Each lookup is a new client's. The nodes must be well, and the crowds at rest."""

    def __init__(self, cluster, rng):
        self._cluster, self._rng = cluster, rng
        self._chains = collections.deque(maxlen=KEPT)

    @contextlib.contextmanager
    def _cache(self, *nodes):
        with self._cluster.connect_to_all(nodes or self._cluster.nodes, "witness") as client:
            yield open_cache(client, "strangers", BLOCK)

    def check(self):
        self._chains += [self._converse(), *map(self._misplace, self._cluster.stores[:2])]
        for chain in self._chains:
            self._find(chain)

    def _converse(self):
        chain = new_keys(0)
        for _ in range(2):
            chain = np.concatenate([chain, new_keys(TURN_BLOCKS, self._rng)])
            with self._cache() as cache:
                held = cache.lookup(chain)
                assert held == len(chain) - TURN_BLOCKS, f"a second turn has found {held} blocks"
                _put(cache, chain[held:], parent=chain[held - 1] if held else None)
        return chain

    def _misplace(self, node):
        """The lookup leaves a hint that names the node which it plans for, and mostly another."""
        chain = new_keys(TURN_BLOCKS, self._rng)
        with self._cache() as cache:
            cache.lookup(chain)
        with self._cache(node) as cache:
            _put(cache, chain)
        return chain

    def _held(self, chain):
        held = {}
        for node in self._cluster.nodes:
            with self._cache(node) as cache:
                held[node] = cache.exists(chain, peek=True)
        return held

    def _searches(self):
        """Leaves out the node behind the pool, which the pool node asks all the time."""
        nodes = [node for node in self._cluster.nodes if node is not self._cluster.backing]
        return np.array([self._cluster.counters(n).get("search_requests_total", 0) for n in nodes])

    def _find(self, chain):
        before = self._searches()
        with self._cache() as cache:
            found = cache.lookup(chain) == len(chain)
            asked_all = (self._searches() > before).all()
            found = is_whole(cache, chain) and found
        if not found:
            # A hint may lead to a part of a chain that a fault has cut, and the search ends there.
            holders = [held.all() for held in self._held(chain).values() if held.any()]
            assert not (holders and all(holders)), "a new client misses a chain that a node has"
        elif any(node.released for node in self._cluster.nodes):
            self._cluster.counts["chains found by new clients, beside a released node"] += 1
        elif asked_all:
            self._cluster.counts["chains found by new clients, without a good hint"] += 1
        else:
            self._cluster.counts["chains found by new clients, by their hint"] += 1


def _put(cache, keys, **options):
    assert cache.put(keys, contents(keys, BLOCK), ttl=TTL, **options).ok.all()
