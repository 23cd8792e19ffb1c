"""One process of clients, which checks every call: python -m tests.chaos.traffic SETTINGS

It takes the lines `rest` and `go`, and answers `rest` with its counts once no call is running.
A broken promise ends it with a traceback. It also runs on the released build.
"""

import collections
import contextlib
import faulthandler
import inspect
import json
import os
import random
import sys
import threading
import time
import traceback

import numpy as np

import ctxmem
from tests.support import POISON, contents, new_keys

TIMEOUT = 0.5
HUNG_SECONDS = 60
# Longer than any fault lasts, so that a node that was frozen has woken.
WATCHED_SECONDS = 8
BUFFERS, BUFFER_BYTES = 6, 2 << 20
# A turn's mean. With more, the clients would do little but wait for the tiers.
PUT_BYTES = 6 << 10
CONVERSATIONS, ROOT_BLOCKS = 200, 4
# dtype, block_bytes and replicas
MODELS = [("bfloat16", 4096, 2), ("bfloat16", 25_600, 1), ("uint8", 256 << 10, 1)]
PACKED_MODELS = [("bfloat16", 25_600, 2), ("bfloat16", 128 << 10, 1)]
TENANTS = ("alpha", "beta")
IS_RELEASED = "packed" not in inspect.signature(ctxmem.connect).parameters


def blocks_of(keys, block_bytes, tenant):
    """Tenants share keys, but not bytes. Most exponents are alike, so bfloat16 compresses.

    The codec has other paths for outliers and for noise, so it gets some of each.
    """
    rows = contents(keys ^ np.uint8(TENANTS.index(tenant) * 0x55), block_bytes)
    outliers, is_noise = rows[:, 1::202].copy(), keys[:, 0] < 16
    noise = rows[is_noise]
    rows[:, 1::2] = rows[:, 1::2] & 0x81 | 0x3E
    rows[:, 1::202], rows[is_noise] = outliers, noise
    return rows


def chain_of(conversation, blocks, private_to=None):
    root = new_keys(ROOT_BLOCKS, np.random.default_rng(0))
    owner = 0 if private_to is None else 1 + TENANTS.index(private_to)
    own = new_keys(blocks, np.random.default_rng([owner, conversation + 1]))
    return own if owner else np.concatenate([root, own])[:blocks]


class Talker:
    """One client, on one thread."""

    def __init__(self, client, tenant, rng):
        self._client, self._tenant, self._rng = client, tenant, rng
        self._packed = [
            client.namespace("chaos", dtype, 4, size, replicas=replicas, packed=True)
            for dtype, size, replicas in ([] if IS_RELEASED else PACKED_MODELS)
        ]
        self._caches = self._packed + [
            client.namespace("chaos", dtype, 4, size, replicas=replicas)
            for dtype, size, replicas in MODELS
        ]
        self._free = collections.deque()
        self._watched = collections.deque()  # of a time, and a buffer whose call failed then
        self.counts = collections.Counter()
        self.busy = threading.Lock()
        self.began = None
        for count in range(BUFFERS):
            buffer = client.alloc(BUFFER_BYTES) if count % 3 else np.empty(BUFFER_BYTES, np.uint8)
            buffer[:] = POISON
            self._free.append(buffer)

    def step(self):
        while self._watched and time.monotonic() - self._watched[0][0] > WATCHED_SECONDS:
            self._free.append(self._watched.popleft()[1])
        act = self._rng.choices([self._turn, self._pry, self._session_call], [20, 1, 1])[0]
        with self.busy:
            self.began = time.monotonic()
            act(self._rng.choice(self._caches), int(CONVERSATIONS * self._rng.random() ** 4))
            self.counts["turns of over 5 s"] += time.monotonic() - self.began > 5
            self.began = None

    def _turn(self, cache, conversation):
        rng = self._rng
        length = rng.randint(1, min(64, BUFFER_BYTES // cache.block_bytes))
        keys = chain_of(conversation, length, self._tenant if rng.random() < 0.1 else None)
        held = cache.lookup(keys)
        self.counts["calls"] += 1
        if self._free and (wanted := keys if rng.random() < 0.2 else keys[:held]).size:
            self._get(cache, wanted)
        if self._free and held < length and rng.random() < PUT_BYTES / cache.block_bytes / length:
            self._put(cache, keys[held:], keys[held - 1] if held else None, f"s{conversation}")

    def _get(self, cache, keys):
        start, stop = 0, cache.block_bytes
        if self._rng.random() < 0.2:
            start, stop = sorted(self._rng.sample(range(stop + 1), 2))
        before = collections.Counter(self._client.counters())
        with self._buffer(len(keys), stop - start) as rows:
            result = self._call(cache.get, cache.submit_get, keys, rows, span=(start, stop))
            expected = blocks_of(keys, cache.block_bytes, self._tenant)[:, start:stop]
            assert (rows == expected)[result.ok].all(), "promise 1 or 6: a get gave wrong bytes"
        moved = collections.Counter(self._client.counters()) - before
        blocks, size = int(result.ok.sum()), int(result.sizes.sum())
        self.counts["blocks read"] += blocks
        self.counts["blocks read by released clients"] += blocks * IS_RELEASED
        self.counts["bytes read"] += size
        self.counts["bytes read from a mapped arena"] += moved["mapped_bytes"]
        if cache in self._packed and 0 < moved["mapped_bytes"] + moved["staged_bytes"] < size:
            self.counts["packed gets that moved fewer bytes"] += 1
            is_span = stop - start < cache.block_bytes
            self.counts["packed gets that moved fewer bytes, of spans"] += is_span

    def _put(self, cache, keys, parent, session):
        ttl = self._rng.choice([None, None, None, 1])
        with self._buffer(len(keys), cache.block_bytes) as rows:
            rows[:] = blocks_of(keys, cache.block_bytes, self._tenant)
            result = self._call(
                cache.put, cache.submit_put, keys, rows, parent=parent, session=session, ttl=ttl
            )
        self.counts["blocks put"] += int(result.ok.sum())

    @contextlib.contextmanager
    def _buffer(self, rows, row_bytes):
        """Between calls it holds poison: a late write shows here, and a late read in some get."""
        buffer = self._free.popleft()
        assert (buffer == POISON).all(), "promise 3: a buffer was written after its call"
        self._gave_up = False
        yield buffer[: rows * row_bytes].reshape(rows, row_bytes)
        buffer[:] = POISON
        if self._gave_up:
            self._watched.append((time.monotonic(), buffer))
        else:
            self._free.append(buffer)

    def _call(self, direct, submit, *args, **options):
        chance = self._rng.random()
        if chance < 0.02:
            options["deadline"] = self._rng.uniform(0, 0.005)
        if chance < 0.8:
            result = direct(*args, **options)
        else:
            pending = submit(*args, **options)
            if chance > 0.99:
                pending.cancel()
            result = pending.result()
        ended_early = (ctxmem.Status.UNAVAILABLE, ctxmem.Status.DEADLINE)
        self._gave_up = bool(np.isin(result.status, ended_early).any())
        self.counts["calls"] += 1
        self.counts["calls that gave up"] += self._gave_up
        return result

    def _pry(self, cache, conversation):
        (other,) = set(TENANTS) - {self._tenant}
        found = cache.exists(chain_of(conversation, 8, other))
        assert not found.any(), "promise 6: a tenant found another's block"

    def _session_call(self, _cache, conversation):
        session = self._client.session(f"s{conversation}")
        pin = lambda: session.pin(1)  # noqa: E731
        self._rng.choice([pin, session.prefetch, session.demote, session.release])()


def in_background(work):
    def run():
        try:
            work()
        except BaseException:  # noqa: BLE001 - promise 2: no call raises
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=run, daemon=True).start()


def main(address, credentials, clients, seed):
    going, talkers = threading.Event(), []

    def talk(talker):
        while going.wait():
            talker.step()
            time.sleep(0.03)

    def watch():
        while not time.sleep(1):
            if any((t.began or float("inf")) < time.monotonic() - HUNG_SECONDS for t in talkers):
                faulthandler.dump_traceback()
                raise AssertionError("promise 2: a call hangs")

    for number in range(clients):
        tenant = TENANTS[number % len(TENANTS)]
        client = ctxmem.connect(address, timeout=TIMEOUT, required=False, **credentials[tenant])
        talkers.append(Talker(client, tenant, random.Random(f"{seed} {number}")))
        in_background(lambda talker=talkers[-1]: talk(talker))
    in_background(watch)

    for line in sys.stdin:
        if line == "go\n":
            going.set()
            continue
        going.clear()
        counts = collections.Counter()
        for talker in talkers:
            with talker.busy:
                counts += talker.counts
                talker.counts.clear()
        print(json.dumps(counts), flush=True)
    os._exit(0)


if __name__ == "__main__":
    faulthandler.enable()
    main(**json.loads(sys.argv[1]))
