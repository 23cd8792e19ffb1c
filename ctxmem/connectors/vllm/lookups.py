"""Looks up each waiting request's blocks on the node, without blocking the scheduler."""

import contextlib
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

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

Call = ctxmem.Pending[NDArray[np.bool_]]


@dataclass
class _Lookup:
    calls: list[list[Call]] | None = None  # by group and shard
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

    def _ask(self, tracked: Tracked, group: Group) -> list[Call]:
        keys = tracked.keys(group, tracked.nameable_tokens // group.block_tokens)
        # Peek at windows and states, so that only those that are then loaded count as used.
        calls = [
            shard.submit_exists(keys, peek=group.kind is not Kind.FULL) for shard in group.shards
        ]
        self._calls += calls
        return calls

    def _collect(self, tracked: Tracked, lookup: _Lookup) -> None:
        if lookup.calls is None:
            return
        start = time.monotonic()
        deadline = min(lookup.started + _MAX_WAIT_SECONDS, start + self._wait_left)
        with contextlib.suppress(TimeoutError):
            tracked.stored = [
                np.logical_and.reduce([call.result(deadline - time.monotonic()) for call in calls])
                for calls in lookup.calls
            ]
            lookup.calls, lookup.answered = None, True
        self._wait_left -= time.monotonic() - start
