"""Putting recorded sessions on one clock."""

import heapq

import numpy as np
from numpy.typing import NDArray

from ctxmem.errors import UsageError
from ctxmem.workload.traces.forest import NO_BLOCK, run_starts
from ctxmem.workload.traces.trace import Counts, Recording, SteadySpan, Trace, Turn, to_ms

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
    names = recording.session_names[:sessions]
    rows, session = recording.turns()
    all_turns = len(rows)
    order = np.lexsort((rows[:, _TIME], session))
    session = session[order]
    place = np.arange(all_turns) - np.searchsorted(session, session)
    played = (session < len(names)) & (place < (most_turns or all_turns))
    rows, session = rows[order[played]], session[played]
    if recording.shared_clock:
        session_lanes = np.arange(len(names)) % lanes
    else:
        rows[:, _TIME], session_lanes = _queue_for_lanes(rows[:, _TIME], session, lanes, max_gap)

    pause = np.diff(rows[:, _TIME], prepend=0)
    pause[np.diff(session, prepend=-1) != 0] = 0
    rows[:, _TIME] -= rows[:, _TIME].min()
    parent, depth = recording.forest.arrays()
    if len(rows) < all_turns:
        parent, depth, rows[:, _LEAF] = _pruned(parent, depth, rows[:, _LEAF])
    if not len(parent):
        raise UsageError("those sessions hold no request with a block")

    columns = dict(zip(Turn._fields, rows.T, strict=True))
    order = np.lexsort((columns.pop("order"), columns["time_ms"]))
    columns |= {"session": session, "lane": session_lanes[session], "pause_ms": pause}
    return Trace(
        format=recording.format,
        block_tokens=recording.block_tokens,
        models=sorted(recording.models),
        session_names=names,
        named_sessions=recording.named_sessions,
        lanes=lanes,
        timed=recording.timed,
        steady=_steady_span(columns["time_ms"], columns["lane"], recording.shared_clock),
        parent=parent,
        depth=depth,
        **{name: column[order] for name, column in columns.items()},
    )


def _steady_span(time_ms: Counts, lane: Counts, shared_clock: bool) -> SteadySpan:
    """Ends when a tenth of the lanes have played their last request.

    It starts when the last lane has opened, or at the latest three quarters of the way.
    """
    if shared_clock:
        return SteadySpan(0, int(time_ms.max()), None)
    opens, closes = np.full(lane.max() + 1, time_ms.max()), np.zeros(lane.max() + 1, np.int64)
    np.minimum.at(opens, lane, time_ms)
    np.maximum.at(closes, lane, time_ms)
    end = int(np.sort(closes)[len(closes) // 10]) or int(time_ms.max())
    start = min(int(opens.max()), end * 3 // 4)
    busy_ms = int((closes.clip(start, end) - opens.clip(start, end)).sum())
    return SteadySpan(start, end, max(1, round(busy_ms / max(1, end - start))))


def _queue_for_lanes(
    times: Counts, session: Counts, lanes: int, max_gap: float
) -> tuple[Counts, Counts]:
    """Gives each session the next free lane. Returns the turns' new times and the sessions' lanes.

    The turns are sorted by session, and then by time.
    """
    firsts = np.flatnonzero(np.diff(session, prepend=-1))
    gaps = np.diff(times, prepend=0)
    gaps[firsts] = 0
    if 1000 * max_gap < gaps.max():
        gaps = np.minimum(gaps, to_ms(max_gap))
    elapsed = np.cumsum(gaps)
    free = [(lane * _LANE_STAGGER_MS, lane) for lane in range(lanes)]
    taken = []
    for length in np.add.reduceat(gaps, firsts).tolist():
        start, lane = free[0]
        taken.append(heapq.heapreplace(free, (start + length + _LANE_GAP_MS, lane)))
    starts, session_lanes = np.array(taken, np.int64).T
    return elapsed + (starts - elapsed[firsts])[session], session_lanes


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
