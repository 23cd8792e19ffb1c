"""A tenant that holds too little to be evicted, and so can check what must stay or go."""

import collections
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ctxmem
from ctxmem.v1 import control_pb2 as pb
from tests.chaos.cluster import DRAM
from tests.support import PATIENCE, contents, new_keys
from tests.support.conversations import is_whole, open_cache

BLOCK, CHAIN = 4096, 4
TTL, CHECKED_FOR = 300, 120


class Witness:
    def __init__(self, cluster, rng):
        self._cluster, self._rng = cluster, rng
        self._flushed = {node: collections.deque() for node in cluster.nodes}  # of time and keys
        self._purged, self._doomed = [], None
        self.counts = collections.Counter()

    @contextlib.contextmanager
    def _cache(self, node, tenant="witness"):
        with self._cluster.connect_to(node, tenant) as client:
            yield client, open_cache(client, "witness", BLOCK)

    def store(self, session):
        """On each node, a chain to keep and a copy of one to purge, which beta has too."""
        self._doomed = session, new_keys(CHAIN, self._rng)
        chains = [new_keys(CHAIN, self._rng) for _ in self._flushed]
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._store_on, self._flushed, chains))

    def _store_on(self, node, keys):
        session, doomed = self._doomed
        with self._cache(node, "beta") as (_, cache):
            cache.put(doomed, contents(doomed, BLOCK), session=session)
        with self._cache(node) as (client, cache):
            cache.put(doomed, contents(doomed, BLOCK), session=session)
            cache.put(keys[:2], contents(keys[:2], BLOCK), ttl=TTL)  # so two are duplicates
            if cache.put(keys, contents(keys, BLOCK), ttl=TTL).ok.all() and client.flush():
                assert is_whole(cache, keys), f"promise 4: {node.name} lacks what it took"
                self._flushed[node].append((time.monotonic(), keys))

    def excuse(self, node):
        self._flushed[node].clear()

    def purge(self, node, wait_seconds):
        """Returns what has kept the session from being erased on every node."""
        selector = pb.Selector(session=self._doomed[0])
        request = pb.PurgeRequest(selector=selector, wait_seconds=wait_seconds)
        try:
            reply = self._cluster.call(node, "Purge", request, pb.PurgeResponse)
        except ctxmem.ConnectError as error:
            return [str(error)]
        return [*reply.failures, *(f"{one.node}: {one.cause}" for one in reply.missed)]

    def check(self, obstacles):
        """The faults have ended. `obstacles` is what the purge among them returned."""
        give_up = time.monotonic() + PATIENCE
        while obstacles:
            assert time.monotonic() < give_up, f"promise 5: a purge never ends: {obstacles}"
            obstacles = self.purge(self._cluster.nodes[0], wait_seconds=30)
        self._purged.append(self._doomed[1])
        self.counts["purges"] += 1
        for node, flushed in self._flushed.items():
            while flushed and flushed[0][0] < time.monotonic() - CHECKED_FOR:
                flushed.popleft()
            for tenant in ("beta", "witness"):
                with self._cache(node, tenant) as (_, cache):
                    back = cache.exists(np.concatenate(self._purged), peek=True)
                assert not back.any(), f"promise 5: {node.name} has purged blocks of {tenant}"
            with self._cache(node) as (_, cache):
                for _, keys in flushed:
                    assert is_whole(cache, keys), f"promise 5: {node.name} lost flushed blocks"
            self.counts["flushed chains found"] += len(flushed)

    def check_back_pressure(self, node):
        """A put of twice the DRAM waits for flash, and does not fail."""
        with self._cluster.connect_to(node, "beta") as client:
            cache, keys = open_cache(client, "flood", DRAM // 64), new_keys(128, self._rng)
            result = cache.put(keys, contents(keys, cache.block_bytes), chain=False)
        assert result.ok.all(), f"promise 7: {node.name} refused a large put: {result.status}"
