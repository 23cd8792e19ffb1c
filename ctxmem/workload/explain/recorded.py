"""Explains a session of a trace.

Hits come from a simulation if there is one, or else the engine's own count, or else an ideal cache.
"""

from collections.abc import Iterator

import numpy as np

from ctxmem.workload.explain.turns import Explained, divergence, growth
from ctxmem.workload.traces.trace import Counts, Trace

# An engine caches only whole pages and always computes a prompt's last token, so a shortfall this
# small is not an eviction.
_SLACK_TOKENS = 64


def worst_session(trace: Trace, simulated: Counts | None) -> int:
    """Returns the session that missed the most blocks which its previous turns had covered."""
    order = np.argsort(trace.session, kind="stable")
    session, blocks, hits = (
        trace.session[order],
        trace.blocks[order],
        _hits(trace, simulated)[order],
    )
    lost = np.maximum(0, np.minimum(blocks[:-1], blocks[1:]) - hits[1:]) * (np.diff(session) == 0)
    return int(np.bincount(session[1:], lost, minlength=1).argmax())


def explain(
    trace: Trace, session: int, simulated: Counts | None, ttl: float | None
) -> Iterator[Explained]:
    requests = np.flatnonzero(trace.session == session).tolist()
    hits, ends = _hits(trace, simulated), set()
    for previous, request in zip([None, *requests], requests, strict=False):
        blocks, reusable = int(trace.blocks[request]), int(trace.reusable_blocks[request])
        hit, pause = int(hits[request]), int(trace.pause_ms[request]) / 1000
        chain = trace.chain(int(trace.leaf[request]))
        # A subagent's turns are interleaved with its parent's, so a turn may continue any earlier
        # one, not only the last.
        goes_on = reusable == blocks or (reusable and int(chain[reusable - 1]) in ends)
        ends.add(int(trace.leaf[request]))
        if previous is not None and not reusable and trace.model[request] != trace.model[previous]:
            reason, why = "other_namespace", "another namespace: the model has changed"
        elif ttl is not None and pause >= ttl and reusable:
            hit, reason, why = 0, "expired", f"expired in a pause of {pause:,.0f} s"
        elif (reusable - hit) * trace.block_tokens > (_SLACK_TOKENS if simulated is None else 0):
            reason, why = "evicted", f"evicted: {reusable - hit:,} more blocks had come before"
        elif previous is not None and not goes_on and reusable < trace.blocks[previous]:
            reason, why = divergence(reusable, trace.block_tokens, int(trace.blocks[previous]))
            if trace.preamble[request] != trace.preamble[previous]:
                why += ": the system prompt or the tools changed"
        else:
            reason, why = growth(hit, blocks, previous is None)
        seconds = int(trace.time_ms[request] - trace.time_ms[requests[0]]) / 1000
        yield Explained(seconds, blocks, hit, reason, why)


def _hits(trace: Trace, simulated: Counts | None) -> Counts:
    if simulated is not None:
        return simulated
    reported = np.minimum(trace.cached_tokens // trace.block_tokens, trace.blocks)
    return np.where(trace.cached_tokens < 0, trace.reusable_blocks, reported)
