"""A replay's figures. `dataclasses.asdict` of a Summary is what `--json` prints."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ctxmem.types.capacity import LIVE_SHARE
from ctxmem.workload.costs import MonthlyCost, Prices
from ctxmem.workload.replay.outcome import INTERVALS, Outcome, Setup, intervals, token_rates
from ctxmem.workload.replay.simulation import Bandwidths
from ctxmem.workload.traces.trace import Counts, Trace

RESUMED_AFTER_SECONDS = 60
COSTLIEST_SESSIONS = 5


@dataclass(frozen=True)
class TraceFacts:
    source: str
    format: str
    models: list[str]
    sessions: int
    requests: int
    seconds: float
    block_tokens: int
    unique_blocks: int
    sessions_at_once: int | None  # None if the sessions keep their own times


@dataclass(frozen=True)
class LiveFacts:
    nodes: list[str]
    transport: str
    time_scale: float
    wall_seconds: float
    failed_blocks: int


@dataclass(frozen=True)
class Tiers:
    hbm: int
    dram: int
    flash: int


@dataclass(frozen=True)
class LoadTimes:
    """Load-time percentiles over the turns that loaded something from a node."""

    turns: int
    p50_ms: float | None = None
    p90_ms: float | None = None
    p99_ms: float | None = None


@dataclass(frozen=True)
class SessionCost:
    name: str
    requests: int
    recomputed_tokens: int


@dataclass(frozen=True)
class Interval:
    start_seconds: float
    blocks: int
    hits: Tiers


@dataclass(frozen=True)
class Savings:
    """At the trace's steady rate."""

    prices: Prices
    engines_freed: float
    monthly_cost: MonthlyCost


@dataclass(frozen=True)
class Summary:
    blocks: int
    hit_blocks: int
    hit_rate: float
    ideal_hit_rate: float
    hbm_alone_hit_rate: float
    gain_over_hbm: float
    hits: Tiers
    input_tokens: int
    recomputed_tokens: int
    ordinary_loads: LoadTimes
    resumed_loads: LoadTimes
    flash_written_blocks: int
    flash_written_bytes: int
    block_bytes: int
    trace: TraceFacts
    setup: Setup
    modelled: Bandwidths | None  # for a simulation
    live: LiveFacts | None
    costliest_sessions: list[SessionCost]
    gain_from_packing: float | None = None
    model: str | None = None  # how a model was understood, if one gave the blocks' size
    savings: Savings | None = None


def facts_of(trace: Trace, source: str) -> TraceFacts:
    return TraceFacts(
        source=source,
        format=trace.format,
        models=trace.models,
        sessions=len(trace.session_names),
        requests=len(trace),
        seconds=trace.seconds,
        block_tokens=trace.block_tokens,
        unique_blocks=len(trace.parent),
        sessions_at_once=trace.steady.busy_lanes,
    )


def summarise(
    trace: Trace,
    source: str,
    setup: Setup,
    outcome: Outcome,
    load_seconds: NDArray[np.float64],
    block_bytes: int,
    how: Bandwidths | LiveFacts,
) -> Summary:
    recomputed = trace.recomputed_tokens(outcome.hits)
    resumed = trace.pause_ms >= 1000 * RESUMED_AFTER_SECONDS
    loaded = outcome.node_hits > 0
    written = int(outcome.flash_writes.sum())
    return Summary(
        blocks=int(trace.blocks.sum()),
        hit_blocks=int(outcome.hits.sum()),
        hit_rate=trace.share(outcome.hits),
        ideal_hit_rate=trace.ideal_hit_rate,
        hbm_alone_hit_rate=trace.share(outcome.hbm_hits),
        gain_over_hbm=trace.share(outcome.node_hits),
        hits=_tiers(outcome, slice(None)),
        input_tokens=int(trace.input_tokens.sum()),
        recomputed_tokens=int(recomputed.sum()),
        ordinary_loads=_load_times(load_seconds[loaded & ~resumed]),
        resumed_loads=_load_times(load_seconds[loaded & resumed]),
        flash_written_blocks=written,
        flash_written_bytes=written * block_bytes,
        block_bytes=block_bytes,
        trace=facts_of(trace, source),
        setup=setup,
        modelled=how if isinstance(how, Bandwidths) else None,
        live=how if isinstance(how, LiveFacts) else None,
        costliest_sessions=_costliest(trace, recomputed),
    )


def savings_of(
    trace: Trace, setup: Setup, outcome: Outcome, block_bytes: int, prices: Prices
) -> Savings | None:
    """Returns None unless a price is known."""
    if not prices.any_known:
        return None
    freed = prices.engines_freed(*token_rates(trace, outcome))
    flash_bytes = setup.flash_blocks * block_bytes / LIVE_SHARE
    cost = prices.monthly_cost(setup.dram_blocks * block_bytes, flash_bytes, freed)
    return Savings(prices, freed, cost)


def timeline(trace: Trace, outcome: Outcome) -> list[Interval]:
    edges = np.searchsorted(intervals(trace), np.arange(INTERVALS + 1))
    return [
        Interval(
            number * trace.seconds / INTERVALS,
            int(trace.blocks[requests].sum()),
            _tiers(outcome, requests),
        )
        for number, requests in enumerate(map(slice, edges, edges[1:]))
    ]


def _tiers(outcome: Outcome, requests: slice) -> Tiers:
    node = int(outcome.node_hits[requests].sum())
    # A live node's count includes its other clients, and lookups whose get then missed.
    flash = min(int(outcome.flash_hits[requests].sum()), node)
    return Tiers(int(outcome.hbm_hits[requests].sum()), node - flash, flash)


def _load_times(seconds: NDArray[np.float64]) -> LoadTimes:
    if not len(seconds):
        return LoadTimes(0)
    return LoadTimes(len(seconds), *np.percentile(1000 * seconds, [50, 90, 99]).tolist())


def _costliest(trace: Trace, recomputed: Counts) -> list[SessionCost]:
    tokens, requests = np.bincount(trace.session, recomputed), np.bincount(trace.session)
    return [
        SessionCost(trace.session_names[session], int(requests[session]), int(tokens[session]))
        for session in np.argsort(-tokens, kind="stable")[:COSTLIEST_SESSIONS]
    ]
