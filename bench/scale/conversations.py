"""200 conversations that each grow to a million tokens, through DRAM that holds a tenth of them.

All are live at once. Eight clients each serve one turn at a time, without pause and with the
default timeout. A turn looks up the whole prompt, gets the stored prefix into the client's own
memory, checks every byte, and puts the rest. A conversation takes a few turns in a row and then
waits for all the others; the turn after that wait is a resumed one. Blocks are tiny, so load times
show the cost of a block and not of a byte.
"""

from __future__ import annotations

import collections
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import ctxmem
from bench import system
from bench.memory import Peak, private_bytes
from bench.stores.node import start_node
from ctxmem.workload.speed import MIB, Bytes, MeasurementError, Stats

CONVERSATIONS, TURNS, TOKENS = 200, 16, 1 << 20
BLOCK_TOKENS, BLOCK_BYTES = 16, 128
DRAM_SHARE, FLASH_OVER_PAYLOAD = 0.1, 4
ENGINES = 8
LEAST_BURST, MOST_BURST = 2, 6  # turns in a row
VOCABULARY = 100_000
TIMEOUT_SECONDS = 2  # the client's default

_TIMEOUTS = ctxmem.Status.BUSY, ctxmem.Status.UNAVAILABLE, ctxmem.Status.DEADLINE
# A block's words are the start of its key times each of these, which are odd.
_MULTIPLIERS = np.random.default_rng(0).integers(0, 2**63, BLOCK_BYTES // 8, np.uint64) * 2 + 1


def measure(tokens: int, directory: Path) -> Stats:
    turn_blocks = tokens // TURNS // BLOCK_TOKENS
    blocks = CONVERSATIONS * TURNS * turn_blocks
    dram = max(MIB, round(DRAM_SHARE * blocks * BLOCK_BYTES))
    flash = max(16 * MIB, FLASH_OVER_PAYLOAD * blocks * BLOCK_BYTES)
    flags = "--flash", f"{directory / 'flash'}:{flash}", "--state", str(directory / "state")
    queue = _Queue([_Conversation(number) for number in range(CONVERSATIONS)])
    with start_node(dram, *flags) as node, Peak(node.process.pid) as peak:
        empty, cpu = private_bytes(node.process.pid), system.cpu_clock(node.process)
        engines = [_Engine(node.address, turn_blocks) for _ in range(ENGINES)]
        start, cpu_before = time.perf_counter(), cpu()
        with ThreadPoolExecutor(ENGINES) as threads:
            for served in [threads.submit(engine.serve, queue) for engine in engines]:
                served.result()
        seconds, cpu_seconds = time.perf_counter() - start, cpu() - cpu_before
        counters, grown = node.counters(), private_bytes(node.process.pid) - empty
    turns = [turn for engine in engines for turn in engine.turns]
    asked, loaded = sum(t.asked for t in turns), sum(t.loaded for t in turns)
    # Only the blocks that are new in a turn have to be computed.
    recomputed, floor = 100 * (asked - loaded) / asked, 100 * blocks / asked
    figures: Stats = {
        "tokens_each": TURNS * turn_blocks * BLOCK_TOKENS,
        "blocks_held": counters["blocks"],
        "share_in_dram": counters["dram_blocks"] / blocks,
        "recomputed_percent": recomputed,
        "floor_percent": floor,
        "points_above_floor": recomputed - floor,
        "verified_blocks": loaded,
        "timed_out_blocks": sum(turn.timed_out for turn in turns),
        "refused_blocks": sum(turn.refused for turn in turns),
    }
    for kind, resumed in (("ordinary", False), ("resumed", True)):
        figures |= _load_times(kind, [t for t in turns if t.loaded and t.resumed == resumed])
    return figures | {
        "flash_hit_share": counters['lookup_hit_blocks_total{tier="flash"}'] / loaded,
        "seconds": seconds,
        "node_cpu_s": cpu_seconds,
        "dram_mib": counters["dram_capacity_bytes"] / MIB,
        "peak_beyond_dram_mib": peak.bytes / MIB,
        "memory_bytes_per_block": grown / counters["blocks"],
    }


def _load_times(kind: str, turns: list[_Turn]) -> Stats:
    p50, p99, most = np.percentile([turn.load_seconds * 1e3 for turn in turns], [50, 99, 100])
    tokens = sum(turn.loaded for turn in turns) * BLOCK_TOKENS
    return {
        f"{kind}_turns": len(turns),
        f"{kind}_load_p50_ms": p50,
        f"{kind}_load_p99_ms": p99,
        f"{kind}_load_max_ms": most,
        f"{kind}_ms_per_million_tokens": sum(t.load_seconds for t in turns) * 1e9 / tokens,
    }


@dataclass
class _Turn:
    resumed: bool
    asked: int
    loaded: int
    load_seconds: float  # in the lookup and the get
    timed_out: int
    refused: int


@dataclass
class _Conversation:
    number: int
    turns: int = 0
    keys: Bytes = field(default_factory=lambda: np.empty((0, 16), np.uint8))


class _Queue:
    """The conversations that wait for an engine, first in, first out. Thread-safe."""

    def __init__(self, conversations: list[_Conversation]) -> None:
        self._waiting, self._lock = collections.deque(conversations), threading.Lock()

    def exchange(self, served: _Conversation | None) -> _Conversation | None:
        with self._lock:
            if served and served.turns < TURNS:
                self._waiting.append(served)
            return self._waiting.popleft() if self._waiting else None


class _Engine:
    """A client with memory of its own for one whole conversation."""

    def __init__(self, address: str, turn_blocks: int) -> None:
        self._address, self._turn_blocks = address, turn_blocks
        self._memory = np.ones((TURNS * turn_blocks, BLOCK_BYTES // 8), np.uint64)
        self.turns: list[_Turn] = []

    def serve(self, queue: _Queue) -> None:
        with ctxmem.connect(self._address, timeout=TIMEOUT_SECONDS) as client:
            cache = client.namespace("scale", "bfloat16", BLOCK_TOKENS, BLOCK_BYTES)
            conversation = None
            while conversation := queue.exchange(conversation):
                random = np.random.default_rng([conversation.number, conversation.turns])
                burst = int(random.integers(LEAST_BURST, MOST_BURST + 1))
                for number in range(min(burst, TURNS - conversation.turns)):
                    tokens = random.integers(VOCABULARY, size=self._turn_blocks * BLOCK_TOKENS)
                    self.turns.append(self._take_turn(cache, conversation, tokens, number == 0))

    def _take_turn(
        self,
        cache: ctxmem.Namespace,
        conversation: _Conversation,
        tokens: NDArray[np.int64],
        resumed: bool,
    ) -> _Turn:
        new = cache.keys(tokens, parent=conversation.keys[-1] if conversation.turns else None)
        keys = conversation.keys = np.concatenate([conversation.keys, new])
        conversation.turns += 1
        memory = self._memory[: len(keys)]
        memory.fill(0)  # or a get that wrote nothing would pass, after the turn before

        start = time.perf_counter()
        held = cache.lookup(keys)
        looked_up = time.perf_counter()
        got = cache.get(keys[:held], memory[:held])
        seconds = time.perf_counter() - start

        expected = keys.view(np.uint64)[:, :1] * _MULTIPLIERS
        arrived = slice(held) if got.ok.all() else np.flatnonzero(got.ok)
        if not np.array_equal(memory[arrived], expected[arrived]):
            raise MeasurementError("a get returned bytes other than those put")
        loaded = int(np.logical_and.accumulate(got.ok).sum())
        parent, session = keys[loaded - 1] if loaded else None, f"session {conversation.number}"
        put = cache.put(keys[loaded:], expected[loaded:], parent=parent, session=session)
        timed_out = sum(int(np.isin(one.status, _TIMEOUTS).sum()) for one in (got, put))
        # A lookup has no status, and reports a timeout as a miss.
        if looked_up - start >= TIMEOUT_SECONDS:
            timed_out += len(keys) - held
        return _Turn(resumed, len(keys), loaded, seconds, timed_out, int((~put.ok).sum()))
