"""Plays a trace against running nodes, and verifies every byte that is read."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import ctxmem
from ctxmem.workload.replay.outcome import Advance, Outcome, Setup, intervals
from ctxmem.workload.replay.simulation import hbm_hits
from ctxmem.workload.traces.trace import Counts, Hint, Trace

WINDOW_BYTES = 8 << 20  # the most that one get or put moves, which bounds a lane's buffer

Words = NDArray[np.uint64]

_SPREAD = np.uint64(0x9E3779B97F4A7C15)  # odd, so that distinct blocks keep distinct stamps


class WrongBytesError(ctxmem.Error):
    """A get returned bytes other than those put."""


@dataclass(frozen=True)
class FlashTotals:
    """The nodes' own counters, summed."""

    hit_blocks: int
    written_bytes: int


@dataclass(frozen=True, eq=False)
class LiveOutcome(Outcome):
    load_seconds: NDArray[np.float64]
    wall_seconds: float
    failed_blocks: int  # blocks whose get or put timed out or failed


class Payload:
    """Makes keys and bytes unique to this replay. A block is shared noise XOR its own stamp."""

    def __init__(self, block_bytes: int) -> None:
        self.marker = os.urandom(8)
        self.model = f"ctxmem-replay/{self.marker.hex()}"
        self.block_bytes = block_bytes
        self._noise = np.frombuffer(os.urandom(block_bytes), np.uint64)

    def keys(self, blocks: Counts) -> NDArray[np.uint8]:
        words = np.empty((len(blocks), 2), np.uint64)
        words[:, 0] = self._stamps(blocks)
        words[:, 1] = np.frombuffer(self.marker, np.uint64)
        return words.view(np.uint8)

    def fill(self, blocks: Counts, rows: Words) -> None:
        np.bitwise_xor(self._noise, self._stamps(blocks)[:, None], out=rows)

    def verify(self, blocks: Counts, rows: Words) -> None:
        rows ^= self._stamps(blocks)[:, None]
        if not (rows == self._noise).all():
            raise WrongBytesError("a get returned bytes other than those put")

    def _stamps(self, blocks: Counts) -> Words:
        return (blocks + 1).astype(np.uint64) * _SPREAD


class _Cache:
    """Gets and puts chains, a window at a time. Thread-safe."""

    def __init__(self, client: ctxmem.Client, payload: Payload, block_tokens: int) -> None:
        self.client, self._payload = client, payload
        self._cache = client.namespace(payload.model, "uint8", block_tokens, payload.block_bytes)
        self._window_blocks = max(WINDOW_BYTES // payload.block_bytes, 1)
        self._local = threading.local()
        self._lock = threading.Lock()
        self.failed_blocks = 0

    def load(self, chain: Counts, have: int) -> tuple[int, float]:
        """Loads the blocks that follow the first `have`.

        Returns the length of the prefix that is then held, and the seconds spent in client calls.
        """
        keys = self._payload.keys(chain)
        began = time.perf_counter()
        held = self._cache.lookup(keys)
        seconds = time.perf_counter() - began
        for window, rows in self._windows(have, held):
            rows.fill(0)  # clear earlier data, or a get that wrote nothing would pass
            began = time.perf_counter()
            result = self._cache.get(keys[window], rows.view(np.uint8).ravel())
            seconds += time.perf_counter() - began
            loaded = self._leading(result)
            self._payload.verify(chain[window][:loaded], rows[:loaded])
            if loaded < len(rows):
                return window.start + loaded, seconds
        return max(have, held), seconds

    def store(self, chain: Counts, start: int, session: str | None) -> None:
        keys = self._payload.keys(chain)
        for window, rows in self._windows(start, len(chain)):
            self._payload.fill(chain[window], rows)
            parent = keys[window.start - 1] if window.start else None
            source = rows.view(np.uint8).ravel()
            result = self._cache.put(keys[window], source, parent=parent, session=session)
            if self._leading(result) < len(rows):
                return

    def _windows(self, start: int, stop: int) -> Iterator[tuple[slice, Words]]:
        if not hasattr(self._local, "rows"):
            buffer = self.client.alloc(self._window_blocks * self._payload.block_bytes)
            self._local.rows = buffer.view(np.uint64).reshape(self._window_blocks, -1)
        for first in range(start, stop, self._window_blocks):
            count = min(self._window_blocks, stop - first)
            yield slice(first, first + count), self._local.rows[:count]

    def _leading(self, result: ctxmem.Result) -> int:
        if (ok := result.ok).all():
            return len(ok)
        usual = [ctxmem.Status.OK, ctxmem.Status.MISSING, ctxmem.Status.FULL]
        with self._lock:
            self.failed_blocks += int(np.isin(result.status, usual, invert=True).sum())
        return int(ok.argmin())


@dataclass(frozen=True)
class _Turn:
    future: Future[None]
    trace_seconds: float
    started: float


def _catch_up(running: dict[int, _Turn], lane: int, trace_seconds: float) -> bool:
    """Waits for running turns before `lane` starts another. Returns whether it had to wait.

    The lane's own turn must finish. Other turns get as much real time as the trace gave them, so
    the time scale shortens only the pauses.
    """
    behind = False
    for other, turn in list(running.items()):
        if not turn.future.done():
            left = turn.started + trace_seconds - turn.trace_seconds - time.monotonic()
            behind |= other == lane or left > 0
            wait([turn.future], None if other == lane else max(left, 0))
        if turn.future.done():
            running.pop(other).future.result()
    return behind


class LiveReplay:
    """Starts turns in the trace's order. The trace's clock stops while a turn's lane is busy.

    Engines and their HBM are simulated.
    """

    def __init__(self, trace: Trace, setup: Setup, client: ctxmem.Client, payload: Payload) -> None:
        self._trace, self._setup, self._payload = trace, setup, payload
        self._cache = _Cache(client, payload, trace.block_tokens)
        self._hbm_hits = hbm_hits(trace, setup.engines)
        self._node_hits = np.zeros(len(trace), np.int64)
        self._load_seconds = np.zeros(len(trace))

    def run(
        self, time_scale: float, flash_totals: Callable[[], FlashTotals], advance: Advance
    ) -> LiveOutcome:
        trace = self._trace
        interval = intervals(trace)
        ends_interval = np.diff(interval, append=interval[-1]) > 0
        readings = {-1: flash_totals()}
        running: dict[int, _Turn] = {}
        origin = began = time.monotonic()
        with ThreadPoolExecutor(trace.lanes) as pool:
            for time_ms, request, is_hint in self._events():
                now, lane = time_ms / 1000, int(trace.lane[request])
                time.sleep(max(origin + now / time_scale - time.monotonic(), 0))
                if _catch_up(running, lane, now):
                    origin = max(origin, time.monotonic() - now / time_scale)
                future = pool.submit(self._hint if is_hint else self._turn, request)
                running[lane] = _Turn(future, now, time.monotonic())
                if not is_hint:
                    advance(1)
                    if ends_interval[request]:
                        readings[request] = flash_totals()
            for last in running.values():
                last.future.result()
        wall_seconds = time.monotonic() - began
        if self._setup.flash_blocks:
            self._cache.client.flush()
        readings[len(trace) - 1] = flash_totals()
        return self._outcome(readings, wall_seconds)

    def _events(self) -> list[tuple[int, int, bool]]:
        """Returns turns and hints in the simulator's order: by time, and then by request.

        A hint due after its session's next turn is dropped.
        """
        trace, events = self._trace, []
        next_turn_ms: dict[int, int] = {}
        for request in reversed(range(len(trace))):
            time_ms, session = int(trace.time_ms[request]), int(trace.session[request])
            events.append((time_ms, request, False))
            ended_ms = time_ms + int(trace.response_ms[request])
            hinted = self._setup.hints and trace.hint[request] != Hint.NONE
            if hinted and ended_ms < next_turn_ms.get(session, trace.time_ms[-1]):
                events.append((ended_ms, request, True))
            next_turn_ms[session] = time_ms
        return sorted(events)

    def _turn(self, request: int) -> None:
        chain, have = (
            self._trace.chain(int(self._trace.leaf[request])),
            int(self._hbm_hits[request]),
        )
        reached, self._load_seconds[request] = self._cache.load(chain, have)
        self._node_hits[request] = reached - have
        session = self._session(request) if self._trace.named_sessions else None
        self._cache.store(chain, reached, session)

    def _hint(self, request: int) -> None:
        why = Hint(self._trace.hint[request]).name.lower()
        self._cache.client.session(self._session(request)).hint(why)

    def _session(self, request: int) -> str:
        return f"{self._payload.model}/{self._trace.session[request]}"

    def _outcome(self, readings: dict[int, FlashTotals], wall_seconds: float) -> LiveOutcome:
        flash_hits, flash_writes = np.zeros((2, len(self._trace)), np.int64)
        requests, size = list(readings)[1:], self._payload.block_bytes
        flash_hits[requests] = np.diff([one.hit_blocks for one in readings.values()])
        flash_writes[requests] = np.diff([one.written_bytes // size for one in readings.values()])
        return LiveOutcome(
            self._hbm_hits,
            self._node_hits,
            flash_hits,
            flash_writes,
            self._load_seconds,
            wall_seconds,
            self._cache.failed_blocks,
        )
