"""Putting recorded sessions on one clock."""

import heapq
import math

import numpy as np
from numpy.typing import NDArray

from ctxmem.errors import UsageError
from ctxmem.workload.traces.forest import NO_BLOCK, run_starts
from ctxmem.workload.traces.trace import Counts, Recording, Trace, Turn, to_ms

LANES = 64
MAX_GAP_SECONDS = 300.0

_LANE_STAGGER_MS = 5000
_LANE_GAP_MS = 1000
_TIME, _LEAF = Turn._fields.index("time_ms"), Turn._fields.index("leaf")


def schedule(
    recording: Recording,
    lanes: int = LANES,
    max_gap: float = MAX_GAP_SECONDS,
    sessions: int | None = None,
    most_turns: int | None = None,
) -> Trace:
    """Schedules the first `sessions` sessions, each cut to `most_turns` turns. None means all.

    Sessions with clocks of their own queue for lanes, and their gaps are capped at `max_gap`
    seconds. Sessions on a shared clock keep their times, and lanes only limit a live replay's
    concurrency.
    """
    played = [session for session in recording.sessions if session.turns][:sessions]
    turns = [
        np.array(sorted(one.turns, key=lambda turn: turn.time_ms)[:most_turns], np.int64)
        for one in played
    ]
    if recording.shared_clock:
        session_lanes = [number % lanes for number in range(len(played))]
    else:
        session_lanes = _queue_for_lanes([rows[:, _TIME] for rows in turns], lanes, max_gap)

    rows = np.concatenate(turns)
    session = np.repeat(np.arange(len(played)), [len(one) for one in turns])
    pause = np.diff(rows[:, _TIME], prepend=0)
    pause[np.diff(session, prepend=-1) != 0] = 0
    rows[:, _TIME] -= rows[:, _TIME].min()
    parent, depth, rows[:, _LEAF] = _pruned(*recording.forest.arrays(), rows[:, _LEAF])
    if not len(parent):
        raise UsageError("those sessions hold no request with a block")

    columns = dict(zip(Turn._fields, rows.T, strict=True))
    order = np.lexsort((columns.pop("order"), columns["time_ms"]))
    columns |= {"session": session, "lane": np.array(session_lanes)[session], "pause_ms": pause}
    return Trace(
        format=recording.format,
        block_tokens=recording.block_tokens,
        models=sorted(recording.models),
        session_names=[one.name for one in played],
        named_sessions=recording.named_sessions,
        lanes=lanes,
        timed=recording.timed,
        steady_ms=_steady_ms(columns["time_ms"], columns["lane"], recording.shared_clock),
        parent=parent,
        depth=depth,
        **{name: column[order] for name, column in columns.items()},
    )


def _steady_ms(time_ms: Counts, lane: Counts, shared_clock: bool) -> int:
    """When a tenth of the lanes have played their last request."""
    if shared_clock:
        return int(time_ms.max())
    ends = np.zeros(lane.max() + 1, np.int64)
    np.maximum.at(ends, lane, time_ms)
    return int(np.sort(ends)[len(ends) // 10]) or int(time_ms.max())


def _queue_for_lanes(session_times: list[Counts], lanes: int, max_gap: float) -> list[int]:
    """Gives each session the next free lane and shifts its times in place. Returns the lanes."""
    cap = to_ms(max_gap) if math.isfinite(1000 * max_gap) else math.inf
    free = [(lane * _LANE_STAGGER_MS, lane) for lane in range(lanes)]
    taken = []
    for times in session_times:
        start, lane = free[0]
        gaps = np.diff(times, prepend=times[0])
        times[:] = start + np.cumsum(np.minimum(gaps, min(cap, gaps.max())))
        heapq.heapreplace(free, (int(times[-1]) + _LANE_GAP_MS, lane))
        taken.append(lane)
    return taken


def _pruned(
    parent: NDArray[np.int32], depth: NDArray[np.int32], leaves: Counts
) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
    """Drops the blocks that lead to no leaf. Returns the renumbered parents, depths and leaves."""
    run_start = run_starts(parent)
    used = np.zeros(len(parent), np.bool_)
    for block in np.unique(leaves)[::-1].tolist():
        while block != NO_BLOCK and not used[block]:
            used[run_start[block] : block + 1] = True
            block = parent[run_start[block]]
    # NO_BLOCK is -1, so the extra last entry maps it to itself.
    renumbered = np.append(np.cumsum(used) - 1, NO_BLOCK).astype(np.int32)
    return renumbered[parent[used]], depth[used], renumbered[leaves]
