"""A tenant that holds too little to be evicted, and so can check what must stay or go."""

import collections
import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ctxmem
from ctxmem.v1 import control_pb2 as pb
from tests.chaos import volumes
from tests.chaos.cluster import DRAM
from tests.chaos.traffic import blocks_of
from tests.support import WAIT_SECONDS, contents, eventually, new_keys
from tests.support.conversations import is_whole, open_cache

BLOCK, CHAIN = 4096, 4
TTL, CHECKED_FOR = 300, 120
INTERLEAVED = 16  # pairs of chains, which fill more than a segment
KEPT = "kept"  # the session of the flushed chains


class Witness:
    def __init__(self, cluster, rng):
        self._cluster, self._rng = cluster, rng
        self._flushed = {node: collections.deque() for node in cluster.stores}  # of time and keys
        self._purged, self._doomed = [], None
        self.counts = cluster.counts

    @contextlib.contextmanager
    def _cache(self, node, tenant="witness"):
        with self._cluster.connect_to(node, tenant) as client:
            yield client, open_cache(client, "witness", BLOCK)

    def _holder(self, node):
        """The node whose cold tiers take that node's blocks."""
        return self._cluster.backing if node is self._cluster.pool else node

    def _expect_cold_copy(self, node, keys):
        self._flushed[self._holder(node)].append((time.monotonic(), keys))

    def store(self, session):
        """On each node, a chain to keep and a copy of one to purge, which beta has too."""
        self._doomed = session, new_keys(CHAIN, self._rng)
        chains = [new_keys(CHAIN, self._rng) for _ in self._cluster.nodes]
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._store_on, self._cluster.nodes, chains))

    def _store_on(self, node, keys):
        session, doomed = self._doomed
        with self._cache(node, "beta") as (_, cache):
            cache.put(doomed, contents(doomed, BLOCK), session=session)
        with self._cache(node) as (client, cache):
            cache.put(doomed, contents(doomed, BLOCK), session=session)
            labels = {"session": KEPT, "ttl": TTL}
            cache.put(keys[:2], contents(keys[:2], BLOCK), **labels)  # so two are duplicates
            if cache.put(keys, contents(keys, BLOCK), **labels).ok.all() and client.flush():
                assert is_whole(cache, keys), f"promise 4: {node.name} lacks what it took"
                self._expect_cold_copy(node, keys)

    def checking_dram(self, fault, node, rng):
        """Puts a chain just before the fault ends a node with a DRAM file, and does not flush."""
        if not (fault.ends_process and getattr(node, "dram_file", None)):
            return contextlib.nullcontext()
        check = self._checking_damaged_dram if fault.may_lose_blocks else self._checking_kept_dram
        return check(node, np.random.default_rng(rng.getrandbits(64)))

    @contextlib.contextmanager
    def _checking_damaged_dram(self, node, rng):
        """The chain takes a quarter of the arena, so that some of the damage falls on it."""
        keys, block_bytes = new_keys(32, rng), DRAM // 128
        with self._cluster.connect_to(node, "beta") as client:
            open_cache(client, "damaged", block_bytes).put(keys, contents(keys, block_bytes))
        yield
        with self._cluster.connect_to(node, "beta") as client:
            is_whole(open_cache(client, "damaged", block_bytes), keys)  # asserts the bytes of hits
        damaged = self._cluster.counters(node).get("damaged_blocks_total")
        self.counts["damaged DRAM files read"] += bool(damaged)

    @contextlib.contextmanager
    def _checking_kept_dram(self, node, rng):
        keys = new_keys(CHAIN, rng)
        with self._cache(node) as (_, cache):
            stored = cache.put(keys, contents(keys, BLOCK), ttl=TTL).ok.all()
        yield
        if stored:
            eventually(lambda: self._cluster.counters(node))  # It may be slow to greet at first.
            request = pb.LocateRequest(keys=keys.tobytes())
            places = self._cluster.call(
                node, "Locate", request, pb.LocateResponse, alone=True
            ).places
            if sum(place.tier == "dram" for place in places) < CHAIN:
                # While the other tenants' blocks are all pinned, even the witness's leave DRAM if
                # they have a cold copy. That copy is looked for when the faults have ended.
                self._expect_cold_copy(node, keys)
                return
            with self._cache(node) as (_, cache):
                assert is_whole(cache, keys), f"{node.name} does not serve what its file has kept"
            self.counts["unflushed chains found in DRAM"] += 1

    def check_phantoms(self):
        """The node behind the pool loses a chain without a word, as it does when it evicts one."""
        cluster, keys = self._cluster, new_keys(CHAIN, self._rng)
        session = keys[0].tobytes().hex()
        request = pb.PurgeRequest(selector=pb.Selector(session=session), wait_seconds=1)
        with self._cache(cluster.pool) as (client, cache):
            cache.put(keys, contents(keys, BLOCK), session=session, ttl=TTL)
            client.flush()
            if self._rng.random() < 0.5:
                client.session(session).demote()
            cluster.call(cluster.backing, "Purge", request, pb.PurgeResponse, alone=True)
            if cache.put(keys, contents(keys, BLOCK), ttl=TTL).ok.all() and client.flush():
                with self._cache(cluster.backing) as (_, behind):
                    assert is_whole(behind, keys), "promise 4: the pool flushed what is nowhere"
                self.counts["chains put again"] += 1

    def check_packed(self, node):
        """A node that is well serves a packed span. A crowd would take a refusal for a miss."""
        keys, block_bytes = new_keys(CHAIN, self._rng), 3 * BLOCK
        keys[0, 0] = 0  # for a block of noise
        blocks = blocks_of(keys, block_bytes, "beta")
        start, stop = sorted(self._rng.choice(block_bytes, 2, replace=False).tolist())
        spans = np.empty((CHAIN, stop - start), np.uint8)
        with self._cluster.connect_to(node, "witness") as client:
            cache = client.namespace("witness", "bfloat16", 4, block_bytes, packed=True)
            result = cache.put(keys, blocks, ttl=TTL)
            assert result.ok.all(), f"promise 7: {node.name} refused a put: {result.status}"
            result = cache.get(keys, spans, span=(start, stop))
        assert result.ok.all(), f"{node.name} does not serve packed spans: {result.status}"
        assert (spans == blocks[:, start:stop]).all(), "promise 1: a packed span has wrong bytes"
        self.counts["packed spans read from the released node"] += node.released

    def excuse(self, node):
        self._flushed[node].clear()

    def purge(self, node):
        """Whether the node has answered. The purge must then take effect with no further help."""
        request = pb.PurgeRequest(selector=pb.Selector(session=self._doomed[0]), wait_seconds=2)
        try:
            self._cluster.call(node, "Purge", request, pb.PurgeResponse)
        except ctxmem.ConnectError:
            return False
        return True

    def _holders(self, keys):
        holders = []
        for node, tenant in itertools.product(self._cluster.nodes, ("beta", "witness")):
            with self._cache(node, tenant) as (_, cache):
                holders += [(node.name, tenant)] * bool(cache.exists(keys, peek=True).any())
        return holders

    def check(self, answered):
        """The faults have ended. `answered` is what the purge among them returned."""
        assert answered or self.purge(self._cluster.nodes[0]), "a node that is well did not purge"
        self.counts["purges that were not repeated"] += answered
        give_up = time.monotonic() + WAIT_SECONDS
        while holders := self._holders(self._doomed[1]):
            assert time.monotonic() < give_up, f"promise 5: a purge has not reached {holders}"
        self._purged.append(self._doomed[1])
        holders = self._holders(np.concatenate(self._purged))
        assert not holders, f"promise 5: purged blocks are back on {holders}"
        self.counts["flushed chains found"] += self.count_all_flushed()

    def count_all_flushed(self):
        return sum(map(self.count_flushed, self._cluster.stores))

    def count_flushed(self, node):
        """Asserts that the node has its flushed chains, and returns their number."""
        flushed = self._flushed[node]
        while flushed and flushed[0][0] < time.monotonic() - CHECKED_FOR:
            flushed.popleft()
        with self._cache(node) as (client, cache):
            # A copy in DRAM would hide the loss of the flushed one.
            client.session(KEPT).demote()
            for _, keys in flushed:
                assert is_whole(cache, keys), f"promise 5: {node.name} lost flushed blocks"
        return len(flushed)

    def check_reclaim(self, node):
        """A flushed chain outlasts its segments, although nobody reads it meanwhile."""
        keys = new_keys(CHAIN, self._rng)
        with self._cache(node) as (client, cache):
            stored = cache.put(keys, contents(keys, BLOCK), session=KEPT, ttl=TTL).ok.all()
            if stored and client.flush():
                self._expect_cold_copy(node, keys)
            # A copy in DRAM would hide a loss, since the node would write it again.
            client.session(KEPT).demote()
        volumes.turn_over(node, self._rng)
        self.counts["flushed chains found after reclaim"] += self.count_flushed(node)

    def check_rewrite(self, node):
        """Fills segments with two sessions and purges one, so that the other is rewritten.

        A loss from any other segment would seldom show, since most of its blocks are a crowd's,
        and a crowd cannot tell a loss from an eviction.
        """
        chains = [new_keys(CHAIN, self._rng) for _ in range(2 * INTERLEAVED)]
        sessions = kept, doomed = [keys[0].tobytes().hex() for keys in chains[:2]]

        def purge(session):
            request = pb.PurgeRequest(selector=pb.Selector(session=session))
            reply = self._cluster.call(node, "Purge", request, pb.PurgeResponse, alone=True)
            assert not reply.failures, f"{node.name} is well, but cannot purge: {reply.failures}"

        with self._cache(node) as (client, cache):
            for keys, session in zip(chains, itertools.cycle(sessions)):
                stored = cache.put(keys, contents(keys, BLOCK), session=session, ttl=TTL).ok.all()
                assert stored and client.flush(), f"{node.name} is well, but does not store"
            client.session(kept).demote()
            purge(doomed)
            for keys in chains[::2]:
                assert is_whole(cache, keys), f"promise 5: a rewrite on {node.name} lost blocks"
        purge(kept)
        self.counts["flushed chains found after a rewrite"] += INTERLEAVED

    def check_back_pressure(self, node):
        """A put of twice the DRAM waits for flash, and does not fail."""
        with self._cluster.connect_to(node, "beta") as client:
            cache, keys = open_cache(client, "flood", DRAM // 64), new_keys(128, self._rng)
            result = cache.put(keys, contents(keys, cache.block_bytes), chain=False)
        assert result.ok.all(), f"promise 7: {node.name} refused a large put: {result.status}"
        self.counts["flushed chains found after a flood"] += self.count_flushed(self._holder(node))
