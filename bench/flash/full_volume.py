"""Puts into a volume that has to reclaim, while part of it holds conversations that go on.

Each conversation takes one turn in every round, and is then sometimes replaced by a new one, so
every segment holds blocks that last long. The timed turns come after three times the volume's size
has been written. They get nothing, and prefetch is off, since reads would hide slower puts. The
empty rate is the mean of the same turns on a new volume before and on one after. Write
amplification is all that the node writes, over the new blocks' size as stored.
"""

from __future__ import annotations

import dataclasses
import os
import shutil
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

import ctxmem
from bench.flash.rig import Rig, connect, flush, namespace, real_blocks, require, verify
from ctxmem.workload.speed import KIB, Bytes, Stats

BLOCK_BYTES, TURN_BLOCKS = 256 * KIB, 16
# The mean number of turns of a live conversation.
MEAN_TURNS = 8
# In the other turns the engine still has the prefix, and only looks it up.
TURNS_PER_LOAD = 4
VOLUME_OVER_DRAM = 8
# The share of the volume that the live conversations fill.
CASES = {"full-volume": 0.5, "full-volume-light": 0.25}
# These are amounts to write, in multiples of the volume's size.
EMPTY_VOLUMES, AGEING_VOLUMES, FULL_VOLUMES = 0.75, 3, 1
# This only sizes the load. The figures use the ratio that the node reports.
ASSUMED_RATIO = 1.41


def measure(rig: Rig, live_share: float) -> Stats:
    size = VOLUME_OVER_DRAM * rig.dram
    directory = rig.directory / "node"
    rig = dataclasses.replace(
        rig, directory=directory, flash=str(size), settings="prefetch = false"
    )
    empty_before = _empty_rate(rig, size, live_share)
    with rig.start() as node, connect(node.address) as client:
        load = _Load(client, size, live_share)
        load.play(AGEING_VOLUMES, loading=True)
        while node.counters()["flash_written_bytes_total"] < AGEING_VOLUMES * size:
            load.play(0.1, loading=True)
        before, disk_before = node.counters(), node.process.io_counters().write_bytes
        rate = load.play(FULL_VOLUMES, loading=False)
        after, disk_after = node.counters(), node.process.io_counters().write_bytes
        load.read_all()
    grown = {name: after[name] - before[name] for name in before}
    require(grown["reclaimed_segments_total"], "the volume has not reclaimed anything")
    ratio = after["flash_bytes"] / after["flash_stored_bytes"]
    written = max(grown["flash_written_bytes_total"], disk_after - disk_before)
    _delete(rig)
    return {
        "empty_put_gb_per_s": statistics.mean([empty_before, _empty_rate(rig, size, live_share)]),
        "full_put_gb_per_s": rate,
        "write_amplification": written / (grown["put_bytes_total"] / ratio),
        "working_set_of_volume_percent": 100 * load.live_bytes / ratio / size,
        "live_of_volume_percent": 100 * after["flash_stored_bytes"] / size,
        "working_set_hits_percent": 100 * load.found / load.expected,
    }


def _empty_rate(rig: Rig, size: int, live_share: float) -> float:
    with rig.start() as node, connect(node.address) as client:
        rate = _Load(client, size, live_share).play(EMPTY_VOLUMES, loading=False)
        require(not node.counters()["reclaimed_segments_total"], "the empty volume has reclaimed")
    _delete(rig)
    return rate


def _delete(rig: Rig) -> None:
    shutil.rmtree(rig.directory)
    os.sync()  # so that deleting the files does not slow the next puts


@dataclass
class _Conversation:
    session: str
    keys: Bytes = field(default_factory=lambda: np.empty((0, 16), np.uint8))


class _Load:
    """Conversations that take one turn each in every round, in a new order each time."""

    def __init__(self, client: ctxmem.Client, volume_bytes: int, live_share: float) -> None:
        self._client, self._cache = client, namespace(client, BLOCK_BYTES)
        self._volume_blocks = volume_bytes * ASSUMED_RATIO / BLOCK_BYTES
        self._random = np.random.default_rng(1)
        # The block at depth d is real[d % len(real)], with its key at the start.
        self._real = real_blocks(BLOCK_BYTES)
        self._sent, self._received = self._real.copy(), self._real.copy()
        count = round(live_share * self._volume_blocks / (MEAN_TURNS * TURN_BLOCKS))
        self._live = [self._begin() for _ in range(count)]
        self._turns = self._schedule()
        self.expected = self.found = 0

    @property
    def live_bytes(self) -> int:
        return sum(len(one.keys) for one in self._live) * BLOCK_BYTES

    def play(self, volumes: float, loading: bool) -> float:
        """Returns the rate of new blocks through the flush, in GB/s."""
        turns, start = round(volumes * self._volume_blocks / TURN_BLOCKS), time.perf_counter()
        for _ in range(turns):
            loads = self._random.integers(TURNS_PER_LOAD) == 0
            self._take_turn(next(self._turns), loading and bool(loads))
        flush(self._client)
        return turns * TURN_BLOCKS * BLOCK_BYTES / (time.perf_counter() - start) / 1e9

    def read_all(self) -> None:
        for conversation in self._live:
            self._find(conversation.keys, loads=True)

    def _begin(self) -> _Conversation:
        return _Conversation(self._random.bytes(8).hex())

    def _schedule(self) -> Iterator[_Conversation]:
        while True:
            for number in self._random.permutation(len(self._live)):
                if self._random.integers(MEAN_TURNS) == 0:
                    self._live[number] = self._begin()
                yield self._live[number]

    def _take_turn(self, conversation: _Conversation, loads: bool) -> None:
        """As an engine does, it puts again whatever the node has lost."""
        held = self._find(conversation.keys, loads)
        new = self._random.integers(0, 256, (TURN_BLOCKS, 16), np.uint8)
        keys = conversation.keys = np.concatenate([conversation.keys, new])
        for depth, rows in self._runs(held, len(keys)):
            blocks = self._sent[rows]
            blocks[:, :16] = run = keys[depth : depth + len(blocks)]
            parent = keys[depth - 1] if depth else None
            result = self._cache.put(run, blocks, parent=parent, session=conversation.session)
            require(result.ok.all(), "a put was refused")

    def _find(self, keys: Bytes, loads: bool) -> int:
        """Returns how many of the keys, from the first on, the node has."""
        held = self._cache.lookup(keys) if len(keys) else 0
        for depth, rows in self._runs(0, held if loads else 0):
            blocks = self._received[rows]
            run = keys[depth : depth + len(blocks)]
            blocks.fill(0)
            got = int(np.cumprod(self._cache.get(run, blocks).ok).sum())
            verify(blocks[:got], run[:got], self._real[rows][:got])
            if got < len(run):
                held = depth + got
                break
        self.expected, self.found = self.expected + len(keys), self.found + held
        return held

    def _runs(self, start: int, stop: int) -> Iterator[tuple[int, slice]]:
        """Splits the depths where the real blocks begin again. Yields each first depth and rows."""
        while start < stop:
            row = start % len(self._real)
            count = min(stop - start, len(self._real) - row)
            yield start, slice(row, row + count)
            start += count
