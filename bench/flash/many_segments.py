"""Puts, cold gets and idle CPU with as many segments as 120 TB have, against a few hundred.

Each of those segments has one small encrypted block, and lies on tmpfs. The two nodes take turns,
so that the machine's drift affects both alike. The one that waits is stopped, or its upkeep would
slow the other.
"""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
import time

import numpy as np

from bench import system
from bench.flash import tiny_segments
from bench.flash.rig import Chains, Rig, chain_keys, connect, flush, require
from bench.memory import private_bytes
from ctxmem.types.keys import split_keys
from ctxmem.workload.speed import MIB, Meter, Stats

FEW, DRIVES, ROUNDS = 500, 8, 5
# The object tier is never used. Its size makes new segments 4 MiB instead of 256, so that a cost
# for each new segment shows 64 times as much.
SETTINGS = 'policy = "lru"\nobject = "file://{}"\nobject_size = "256MiB"'
LEAST_DRAM = 64 * MIB
SAMPLED_BLOCKS = 400
SETTLE_SECONDS, IDLE_SECONDS = 3, 10


def measure(rig: Rig) -> Stats:
    with contextlib.ExitStack() as stack:
        counts = {"few": FEW, "many": rig.many_segments}
        subjects = {name: _Subject(stack, rig, name, count) for name, count in counts.items()}
        for number in range(ROUNDS):
            for subject in list(subjects.values())[:: 1 if number % 2 else -1]:
                subject.play_round(number)
        for subject in subjects.values():
            subject.node.process.resume()
        time.sleep(SETTLE_SECONDS)
        before = {name: subject.cpu() for name, subject in subjects.items()}
        time.sleep(IDLE_SECONDS)
        idle = {name: subject.cpu() - before[name] for name, subject in subjects.items()}
        return {
            f"{name}_{figure}": value
            for name, subject in subjects.items()
            for figure, value in (
                subject.figures() | {"idle_percent": 100 * idle[name] / IDLE_SECONDS}
            ).items()
        }


class _Subject:
    """A node that starts with `count` segments. It is stopped between its rounds."""

    def __init__(self, stack: contextlib.ExitStack, rig: Rig, name: str, count: int) -> None:
        directory = rig.directory / name
        self._rig = rig = dataclasses.replace(
            rig,
            directory=directory,
            dram=max(LEAST_DRAM, rig.dram // 4),
            flash="15TB",
            drives=DRIVES,
            settings=SETTINGS.format(directory / "object"),
        )
        tiny_segments.write(rig.drive_directories, rig.state / "master.key", count)
        start = time.perf_counter()
        self.node = stack.enter_context(rig.start())
        self._setup = {
            "segments": count,
            "index_rebuild_s": time.perf_counter() - start,
            "memory_mib": private_bytes(self.node.process.pid) / MIB,
        }
        self.cpu = system.cpu_clock(self.node.process)
        self._client = stack.enter_context(connect(self.node.address))
        self._check_segments(count)
        self._chains = Chains(self._client, rig.chains)
        self._rounds: list[Stats] = []
        self.node.process.suspend()

    def play_round(self, number: int) -> None:
        """The chains exceed DRAM, so reading them in the order of their puts finds each cold."""
        rig, chains, node = self._rig, self._chains, self.node
        keys = [chain_keys(number * rig.chains + chain) for chain in range(rig.chains)]
        node.process.resume()
        chains.fill(keys)
        with Meter([self.cpu]) as put:
            chains.put(keys)
            flush(self._client)
        chains.verify_and_clear(keys)
        before = node.counters()["get_cold_blocks_total"]
        with Meter([self.cpu]) as get:
            chains.get(keys)
        cold = node.counters()["get_cold_blocks_total"] - before
        node.process.suspend()
        chains.verify_and_clear(keys)
        require(cold >= 0.9 * sum(map(len, keys)), f"only {cold:.0f} blocks were cold")
        self._rounds.append(put.rates("put", rig.working_set) | get.rates("get", rig.working_set))

    def figures(self) -> Stats:
        names = self._rounds[0]
        return self._setup | {n: statistics.median(one[n] for one in self._rounds) for n in names}

    def _check_segments(self, count: int) -> None:
        require(self.node.counters()["flash_blocks"] == count, "the node lacks some segments")
        identity = tiny_segments.IDENTITY
        cache = self._client.namespace(
            identity.model, identity.dtype, identity.block_tokens, identity.block_bytes
        )
        keys = [tiny_segments.key_of(n) for n in range(0, count, count // SAMPLED_BLOCKS)]
        blocks = np.zeros(len(keys) * identity.block_bytes, np.uint8)
        result = cache.get(split_keys(b"".join(keys)), blocks)
        expected = b"".join(map(tiny_segments.block_of, keys))
        require(result.ok.all() and blocks.tobytes() == expected, "a segment did not read back")
