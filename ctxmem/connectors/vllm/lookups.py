"""Looks up each waiting request's blocks on the node, without blocking the scheduler."""

import contextlib
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import ctxmem
from ctxmem.connectors.vllm.groups import Group, Kind
from ctxmem.connectors.vllm.tracked import Tracked

# The total that one step may wait for lookups. A healthy node answers within it, and a later answer
# delays its request by a step.
_MAX_WAIT_SECONDS = 0.001
# Seconds until a lookup is repeated, since the node may gain or lose blocks while a request queues.
_FRESH_FOR = 0.5
# Well below the number of pending calls at which the client blocks its caller.
_MAX_CALLS = 2048

Call = ctxmem.Pending[Any]


class _Question(NamedTuple):
    group: Group
    blocks: int
    asked: NDArray[np.intp]  # among those blocks
    calls: list[Call]  # by shard


@dataclass
class _Lookup:
    calls: list[_Question] | None = None
    started: float = -np.inf
    answered: bool = False


class Lookups:
    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = groups
        self._lookups: dict[str, _Lookup] = {}
        self._calls: deque[Call] = deque()
        self._wait_left = _MAX_WAIT_SECONDS

    def new_step(self) -> None:
        self._wait_left = _MAX_WAIT_SECONDS

    def start(self, tracked: Tracked) -> None:
        """Does nothing while a lookup runs or its answer is fresh."""
        lookup = self._lookups.setdefault(tracked.request.request_id, _Lookup())
        if lookup.calls is not None or time.monotonic() - lookup.started < _FRESH_FOR:
            return
        while self._calls and self._calls[0].done():
            self._calls.popleft()
        if len(self._calls) < _MAX_CALLS:
            lookup.calls = [self._ask(tracked, group) for group in self._groups]
            lookup.started = time.monotonic()

    def answered(self, tracked: Tracked) -> bool:
        """Brings `tracked.stored` up to date, and tells whether it holds an answer."""
        lookup = self._lookups.setdefault(tracked.request.request_id, _Lookup())
        self._collect(tracked, lookup)
        self.start(tracked)
        self._collect(tracked, lookup)
        return lookup.answered

    def forget(self, request_id: str) -> None:
        self._lookups.pop(request_id, None)

    def _ask(self, tracked: Tracked, group: Group) -> _Question:
        blocks = tracked.nameable_tokens // group.block_tokens
        asked = group.useful(0, blocks)
        keys = tracked.keys(group, blocks)[asked]
        # Peek at windows and states, so that only those that are then loaded count as used.
        calls: list[Call] = [
            shard._submit_survey(keys)
            if group.kind is Kind.FULL
            else shard.submit_exists(keys, peek=True)
            for shard in group.shards
        ]
        self._calls += calls
        return _Question(group, blocks, asked, calls)

    def _collect(self, tracked: Tracked, lookup: _Lookup) -> None:
        if lookup.calls is None:
            return
        start = time.monotonic()
        deadline = min(lookup.started + _MAX_WAIT_SECONDS, start + self._wait_left)
        with contextlib.suppress(TimeoutError):
            answers = [
                [call.result(deadline - time.monotonic()) for call in question.calls]
                for question in lookup.calls
            ]
            tracked.outcomes, tracked.is_arriving = None, False
            for question, by_shard in zip(lookup.calls, answers, strict=True):
                _note(tracked, question, by_shard)
            lookup.calls, lookup.answered = None, True
        self._wait_left -= time.monotonic() - start


def _note(tracked: Tracked, question: _Question, by_shard: list[Any]) -> None:
    if question.group.kind is Kind.FULL:
        tracked.is_arriving |= any((each.status == ctxmem.Status.BUSY).any() for each in by_shard)
        if tracked.outcomes is None:
            tracked.outcomes = np.maximum.reduce([each.sizes for each in by_shard])
        by_shard = [each.ok for each in by_shard]
    flags = tracked.stored[question.group.number] = np.zeros(question.blocks, np.bool_)
    flags[question.asked] = np.logical_and.reduce(by_shard)
