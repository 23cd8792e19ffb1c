"""The in-memory trace, which every file format and the generator produce."""

import enum
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ctxmem.errors import UsageError
from ctxmem.workload.traces.forest import NO_BLOCK, Forest, run_starts

Counts = NDArray[np.int64]
Amounts = Counts | NDArray[np.float64]


class Hint(enum.IntEnum):
    """Why a turn ended. The values match the native simulator's."""

    NONE = 0
    TOOL_CALL = 1
    PERSON = 2


class Turn(NamedTuple):
    """One request. Its prompt is the chain that ends with `leaf`."""

    time_ms: int
    leaf: int
    input_tokens: int
    output_tokens: int
    hint: int = Hint.NONE
    response_ms: int = 0
    order: int = 0  # orders turns with equal times; the order of sessions breaks further ties
    model: int = 0  # a checksum of the model's name
    # Only `ctxmem record` writes these two.
    cached_tokens: int = -1  # as the engine reported them
    preamble: int = 0  # a hash of the system prompt and the tools


def turn_rows(count: int, **columns: ArrayLike) -> Counts:
    """Returns `count` rows of Turn's fields. A field that is not given has its default."""
    rows = np.empty((count, len(Turn._fields)), np.int64)
    for name, values in (Turn._field_defaults | columns).items():
        rows[:, Turn._fields.index(name)] = values
    return rows


@dataclass
class Recording:
    """Sessions as their source has them, before they are scheduled."""

    format: str
    block_tokens: int
    forest: Forest
    session_names: list[str] = field(default_factory=list)
    models: set[str] = field(default_factory=set)
    shared_clock: bool = True  # if not, each session's time starts at its own zero
    named_sessions: bool = True  # if not, sessions are inferred, and are not passed to a node
    timed: bool = True  # if not, only the order of the requests is known
    warnings: list[str] = field(default_factory=list)
    _parts: list[tuple[Counts, Counts]] = field(default_factory=list)

    def add_session(self, name: str, turns: Sequence[Turn]) -> None:
        if turns:
            self.add_turns(np.array(turns, np.int64), np.full(len(turns), len(self.session_names)))
            self.session_names.append(name)

    def add_turns(self, rows: Counts, sessions: Counts) -> None:
        """`sessions` has each row's place in `session_names`."""
        self._parts.append((rows, sessions))

    def turns(self) -> tuple[Counts, Counts]:
        """Returns every turn as a row of Turn's fields, and its session."""
        rows, sessions = zip(*self._parts, strict=True)
        return np.concatenate(rows), np.concatenate(sessions)

    def sessions(self) -> Iterator[tuple[str, list[Turn]]]:
        """Yields what `add_session` takes, for each session."""
        rows, session = self.turns()
        by_session = np.split(
            rows[np.argsort(session, kind="stable")], np.bincount(session).cumsum()
        )
        for name, own in zip(self.session_names, by_session, strict=False):
            yield name, list(map(Turn._make, own.tolist()))


class SteadySpan(NamedTuple):
    """The time after the lanes have opened, and before they run out of sessions."""

    start_ms: int
    end_ms: int
    busy_lanes: int | None  # on average; None if the sessions keep their own times


@dataclass(frozen=True, eq=False)
class Trace:
    """Requests in time order, over a forest of blocks in which `parent[i] < i`."""

    format: str
    block_tokens: int
    models: list[str]
    session_names: list[str]
    named_sessions: bool
    lanes: int
    timed: bool
    steady: SteadySpan
    parent: NDArray[np.int32]
    depth: NDArray[np.int32]
    # One entry for each request:
    time_ms: Counts
    leaf: Counts
    input_tokens: Counts
    output_tokens: Counts
    hint: Counts
    response_ms: Counts
    model: Counts
    cached_tokens: Counts
    preamble: Counts
    session: Counts
    lane: Counts
    pause_ms: Counts  # since the session's previous request, or 0

    def __len__(self) -> int:
        return len(self.time_ms)

    @property
    def seconds(self) -> float:
        return int(self.time_ms[-1]) / 1000

    @cached_property
    def blocks(self) -> Counts:
        return np.where(self.leaf == NO_BLOCK, 0, self.depth[self.leaf]).astype(np.int64)

    @cached_property
    def _run_starts(self) -> NDArray[np.int32]:
        return run_starts(self.parent)

    def chain(self, leaf: int) -> Counts:
        """The blocks from a root to `leaf`."""
        blocks = np.empty(0 if leaf == NO_BLOCK else self.depth[leaf], np.int64)
        end = len(blocks)
        while end:
            first = int(self._run_starts[leaf])
            start = end - (leaf + 1 - first)
            blocks[start:end] = np.arange(first, leaf + 1)
            end, leaf = start, int(self.parent[first])
        return blocks

    @cached_property
    def reusable_blocks(self) -> Counts:
        """How many of each request's blocks came earlier, which an unbounded cache would hit."""
        seen, counts = np.zeros(len(self.parent), np.bool_), np.zeros(len(self), np.int64)
        for request, leaf in enumerate(self.leaf.tolist()):
            chain = self.chain(leaf)
            counts[request] = np.count_nonzero(seen[chain])
            seen[chain[counts[request] :]] = True
        return counts

    def share(self, blocks: Counts) -> float:
        """Returns the sum of `blocks` as a share of all the blocks that the trace requests."""
        return int(blocks.sum()) / int(self.blocks.sum())

    def steady_rate(self, counts: Amounts) -> float:
        """Returns the sum of `counts` for each second of the steady load."""
        start, end, _ = self.steady
        within = (start <= self.time_ms) & (self.time_ms <= end)
        return float(counts[within].sum()) / ((end - start) / 1000)

    def check_rates(self, remedy: str) -> None:
        """Raises UsageError unless `steady_rate` means something for this trace."""
        if not self.timed:
            raise UsageError(f"the trace has no times, so it has no rates; {remedy}")
        if not self.steady.end_ms:
            raise UsageError(f"the trace's requests all come at one time; {remedy}")

    @property
    def ideal_hit_rate(self) -> float:
        """With nothing ever evicted, each block misses once."""
        return 1 - len(self.parent) / int(self.blocks.sum())

    def recomputed_tokens(self, hit_blocks: Counts) -> Counts:
        return self.input_tokens - np.minimum(hit_blocks * self.block_tokens, self.input_tokens)


def to_ms(seconds: float) -> int:
    return math.floor(1000 * seconds + 0.5)
