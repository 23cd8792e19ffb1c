"""Measures a block store's speed, for `ctxmem bench` and the comparisons with other stores.

One thread makes blocking calls of up to 64 MiB. Its buffer is a ring larger than a CPU's caches and
the store holds the whole working set, so both ends of a copy are cold. Making keys, filling the
ring and checking every byte that comes back are not timed. A GB is 1e9 bytes.
"""

from __future__ import annotations

import abc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

import ctxmem

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
SIZES = {"64KiB": 64 * KIB, "1MiB": MIB, "8MiB": 8 * MIB}
SMALLEST, LARGEST = min(SIZES.values()), max(SIZES.values())
RING_BYTES = 512 * MIB
BATCH_BYTES, BATCH_KEYS = 64 * MIB, 256
LOOKUP_COUNTS = (2_000, 16_000)
LOOKUP_BLOCK_BYTES = 256  # small, so that the longest lookup fits any store
PARTS = 64

Bytes = NDArray[np.uint8]
Clock = Callable[[], float]
Stats = dict[str, float]
Keys = TypeVar("Keys")


class MeasurementError(RuntimeError):
    """The store did not do what was asked, so its speed means nothing."""


class Store(abc.ABC, Generic[Keys]):
    """Moves blocks to and from consecutive slots of `ring`. Any failure raises."""

    ring: Bytes
    prefaulted = False  # whether the store's own memory is resident from the start
    server_clocks: Sequence[Clock] = ()  # the CPU time of its servers, where that can be read

    @abc.abstractmethod
    def encode(self, keys: Bytes) -> Keys:
        """Turns (n, 16) bytes into the form of keys that the store's client takes."""

    @abc.abstractmethod
    def put(self, keys: Keys, slot: int, size: int) -> None: ...

    @abc.abstractmethod
    def get(self, keys: Keys, slot: int, size: int) -> None: ...

    @abc.abstractmethod
    def lookup(self, keys: Keys, size: int) -> int:
        """How many of the keys are stored."""

    @abc.abstractmethod
    def make_room(self) -> None:
        """Called between working sets; the blocks put so far will not be read again."""

    def block(self, slot: int, size: int) -> Bytes:
        """Returns the part of the ring that holds this slot."""
        return self.ring[slot * size : (slot + 1) * size]


class ClientStore(Store[Bytes]):
    """ctxmem, in namespaces that nothing else uses."""

    prefaulted = True

    def __init__(self, client: ctxmem.Client, ring: Bytes, ttl: float | None = None) -> None:
        self.ring, self.ttl = ring, ttl
        model = f"ctxmem-bench/{os.urandom(8).hex()}"
        self.caches = {
            size: client.namespace(model=model, dtype="uint8", block_tokens=64, block_bytes=size)
            for size in (*SIZES.values(), LOOKUP_BLOCK_BYTES)
        }

    def encode(self, keys: Bytes) -> Bytes:
        return keys

    def buffer(self, slot: int, count: int, size: int) -> Bytes | ctxmem.Pages:
        return self.ring[slot * size : (slot + count) * size]

    def put(self, keys: Bytes, slot: int, size: int) -> None:
        source = self.buffer(slot, len(keys), size)
        result = self.caches[size].put(keys, source, chain=False, ttl=self.ttl)
        if not result.ok.all():
            raise MeasurementError(f"the node refused {(~result.ok).sum()} of {len(keys)} blocks")

    def get(self, keys: Bytes, slot: int, size: int) -> None:
        result = self.caches[size].get(keys, self.buffer(slot, len(keys), size))
        if not result.ok.all():
            raise MeasurementError(f"{(~result.ok).sum()} of {len(keys)} blocks just put missed")

    def lookup(self, keys: Bytes, size: int) -> int:
        return self.caches[size].lookup(keys)

    def make_room(self) -> None:
        """Does nothing, since the node evicts by itself."""


class PagedStore(ClientStore):
    """Holds blocks as an engine does: in shuffled pages of many tensors."""

    def __init__(self, client: ctxmem.Client, ring: Bytes, ttl: float | None = None) -> None:
        super().__init__(client, ring, ttl)
        sizes, shuffle = SIZES.values(), np.random.default_rng(0).permutation
        self.parts = {size: ring.reshape(PARTS, -1, size // PARTS) for size in sizes}
        self.pages = {size: ctxmem.Pages(list(self.parts[size])) for size in sizes}
        self.page_of_slot = {size: shuffle(len(ring) // size) for size in sizes}

    def buffer(self, slot: int, count: int, size: int) -> ctxmem.Pages:
        return self.pages[size].select(self.page_of_slot[size][slot : slot + count])

    def block(self, slot: int, size: int) -> Bytes:
        return self.parts[size][:, int(self.page_of_slot[size][slot])]


class Meter:
    """Adds up the wall and CPU time spent inside its `with` blocks."""

    def __init__(self, server_clocks: Sequence[Clock] = ()) -> None:
        self.cpu_clocks = (time.process_time, *server_clocks)
        self.wall = self.cpu = 0.0

    def __enter__(self) -> Meter:
        self.cpu -= sum(clock() for clock in self.cpu_clocks)
        self.wall -= time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.wall += time.perf_counter()
        self.cpu += sum(clock() for clock in self.cpu_clocks)

    def rates(self, name: str, total_bytes: int) -> Stats:
        gb = total_bytes / 1e9
        return {f"{name}_gb_per_s": gb / self.wall, f"{name}_cpu_s_per_gb": self.cpu / gb}


def percentiles(name: str, durations: Iterator[float], seconds: float = 1.0) -> Stats:
    """p50 and p99 of as many durations as arrive within `seconds`, and at least five."""
    samples, deadline = [], time.monotonic() + seconds
    for duration in durations:
        samples.append(duration * 1e6)
        if len(samples) >= 5 and time.monotonic() > deadline:
            break
    p50, p99 = np.percentile(samples, [50, 99])
    return {f"{name}_p50_us": float(p50), f"{name}_p99_us": float(p99)}


def random_keys(count: int) -> Bytes:
    return np.random.default_rng().integers(0, 256, (count, 16), np.uint8)


class Blocks(Generic[Keys]):
    """A working set. Each block is shared noise XOR its key, so misplaced bytes are detected."""

    def __init__(self, store: Store[Keys], count: int, size: int) -> None:
        self.store, self.size, self.keys = store, size, random_keys(count)
        self.noise = np.frombuffer(os.urandom(size), np.uint64)
        self.stamps = self.keys.view(np.uint64)[:, 0]

    def put(self) -> Meter:
        meter = Meter(self.store.server_clocks)
        for lap in self._laps():
            for slot, number in enumerate(lap):
                words = self._words(slot)
                np.bitwise_xor(self.noise.reshape(words.shape), self.stamps[number], out=words)
            self._move(self.store.put, lap, meter)
        return meter

    def get(self) -> Meter:
        meter = Meter(self.store.server_clocks)
        for lap in self._laps():
            self.store.ring.fill(0)  # clear the put's data, or a get that wrote nothing would pass
            self._move(self.store.get, lap, meter)
            for slot, number in enumerate(lap):
                self._verify(slot, number)
        return meter

    def single_gets(self, count: int) -> Iterator[float]:
        for number in np.random.default_rng(0).permutation(len(self.keys))[:count].tolist():
            key = self.store.encode(self.keys[number : number + 1])
            start = time.perf_counter()
            self.store.get(key, 0, self.size)
            duration = time.perf_counter() - start
            self._verify(0, number)
            yield duration

    def lookups(self, length: int, count: int) -> Iterator[float]:
        keys = self.store.encode(self.keys[:length])
        for _ in range(count):
            start = time.perf_counter()
            found = self.store.lookup(keys, self.size)
            duration = time.perf_counter() - start
            if found != length:
                raise MeasurementError(f"a lookup found {found} of {length} blocks just put")
            yield duration

    def _laps(self) -> list[range]:
        slots, numbers = len(self.store.ring) // self.size, range(len(self.keys))
        return [numbers[first : first + slots] for first in numbers[::slots]]

    def _move(self, move: Callable[[Keys, int, int], None], lap: range, meter: Meter) -> None:
        step, keys = min(BATCH_KEYS, BATCH_BYTES // self.size), self.keys[lap.start : lap.stop]
        batches = [(self.store.encode(keys[i : i + step]), i) for i in range(0, len(lap), step)]
        with meter:
            for batch, slot in batches:
                move(batch, slot, self.size)

    def _words(self, slot: int) -> NDArray[np.uint64]:
        return self.store.block(slot, self.size).view(np.uint64)

    def _verify(self, slot: int, number: int) -> None:
        words = self._words(slot)
        if not ((words ^ self.stamps[number]) == self.noise.reshape(words.shape)).all():
            raise MeasurementError("a get returned bytes other than those put")


def measure(
    store: Store[Keys],
    working_set: int,
    sizes: Sequence[str] = tuple(SIZES),
    latencies: bool = True,
    progress: Callable[[str], None] = lambda step: None,
) -> Stats:
    """Put and get rates for each of `sizes`, then the latencies of one get and of lookups.

    `working_set` and the ring's length are multiples of the largest size.
    """
    progress("warming up")  # page faults and connection setup are paid once, so not counted
    size = max(SIZES[label] for label in sizes)
    blocks = Blocks(store, (len(store.ring) if store.prefaulted else working_set) // size, size)
    blocks.put()
    blocks.get()

    figures: Stats = {}
    for label in sorted(sizes, key=SIZES.__getitem__, reverse=True):
        progress(f"{label} blocks")
        store.make_room()
        blocks = Blocks(store, working_set // SIZES[label], SIZES[label])
        figures |= blocks.put().rates(f"put_{label}", working_set)
        figures |= blocks.get().rates(f"get_{label}", working_set)
        if latencies and blocks.size == SMALLEST:
            figures |= percentiles("one_get", blocks.single_gets(3000))
    if latencies:
        progress("lookups")
        blocks = Blocks(store, max(LOOKUP_COUNTS), LOOKUP_BLOCK_BYTES)
        blocks.put()
        for length in LOOKUP_COUNTS:
            figures |= percentiles(f"lookup_{length}", blocks.lookups(length, 200))
    return figures
