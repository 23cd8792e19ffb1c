"""Explains a session from the nodes' lookup logs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ctxmem.types.differences import are_parts_of_one_engine, differences
from ctxmem.v1.control_pb2 import Turn
from ctxmem.workload.explain.turns import Explained, divergence, growth

# Reports from different nodes are of one lookup if they have the same last key and are this close
# in time.
SAME_LOOKUP_MS = 2000
NEVER_STORED = "never_stored"

_CAUSES = {
    "corrupt": "failed its check on a cold tier",
    "tier_down": "is on a tier that is out of reach",
    "expired": "had expired",
    "evicted": "had been evicted",
    "purged": "had been purged",
    "refused": "was put and refused",
}


def explain(own: Sequence[Turn], all_views: Sequence[Turn]) -> Iterator[Explained]:
    """Explains each turn of a session.

    `own` holds the turns from nodes that received its puts, and `all_views` those from every node.
    """
    turns = _joined(own, all_views)
    for previous, turn in zip([None, *turns], turns, strict=False):
        seconds = (turn.unix_ms - turns[0].unix_ms) / 1000
        hit = max(0, turn.found_blocks - turn.late_blocks - turn.lost_blocks)
        yield Explained(seconds, turn.asked_blocks, hit, *_cause(turn, previous))


def _cause(turn: Turn, previous: Turn | None) -> tuple[str, str]:
    found = turn.found_blocks
    if turn.late_blocks:
        return "late", f"a late load: {turn.late_blocks:,} blocks were found, but not read in time"
    if turn.lost_blocks:
        return "unreadable", f"{turn.lost_blocks:,} blocks were found, but gone or unreadable"
    if turn.reason in _CAUSES:
        return turn.reason, f"block {found:,} {_CAUSES[turn.reason]}"
    if previous is None or found >= min(turn.asked_blocks, previous.asked_blocks):
        return growth(found, turn.asked_blocks, previous is None)
    changes = differences(turn.identity, previous.identity)
    if changes and not are_parts_of_one_engine(turn.identity, previous.identity):
        return "other_namespace", f"another namespace than the last turn's: {'; '.join(changes)}"
    return divergence(found, turn.identity.block_tokens, previous.asked_blocks)


def _joined(own: Sequence[Turn], all_views: Sequence[Turn]) -> list[Turn]:
    views = defaultdict(list)
    for view in all_views:
        views[view.end].append(view)
    turns: list[Turn] = []
    taken: defaultdict[int, list[Turn]] = defaultdict(list)  # each replica's node reports a turn
    for turn in sorted(own, key=lambda turn: (turn.unix_ms, turn.asked_blocks)):
        if any(_is_other_view(earlier, turn) for earlier in taken[turn.end]):
            continue
        taken[turn.end].append(turn)
        others = [view for view in views[turn.end] if _is_other_view(view, turn)]
        turns.append(_longest_prefix([turn, *others]))
        turns[-1].unix_ms = turn.unix_ms
    return turns


def _longest_prefix(views: Sequence[Turn]) -> Turn:
    """A node's segment counts only if other nodes had every block before it."""
    best = Turn()
    best.CopyFrom(views[0])
    best.found_blocks = best.late_blocks = best.lost_blocks = 0
    best.reason = NEVER_STORED
    for view in sorted(views, key=lambda view: view.first_block):
        reach, known = view.found_blocks, view.reason != NEVER_STORED
        is_better = (reach, known) > (best.found_blocks, best.reason != NEVER_STORED)
        if view.first_block <= best.found_blocks and is_better:
            best.CopyFrom(view)
    return best


def _is_other_view(view: Turn, turn: Turn) -> bool:
    return view.node != turn.node and abs(view.unix_ms - turn.unix_ms) < SAME_LOOKUP_MS
