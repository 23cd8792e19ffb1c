"""What a load asks of a node: from a steady token rate, or from simulating a trace."""

from dataclasses import dataclass, field

import numpy as np

from ctxmem.workload.plan.search import SizeTried
from ctxmem.workload.plan.shape import Shape
from ctxmem.workload.replay.outcome import Advance, Outcome, Setup, token_rates
from ctxmem.workload.replay.simulation import gain_from_packing, simulate
from ctxmem.workload.replay.summary import TraceFacts, facts_of
from ctxmem.workload.traces.trace import Amounts, Counts, Trace

RATIO_EDGES = (1, 10, 100, 1000)
PEAK_SECONDS = 60


@dataclass(frozen=True)
class Traffic:
    """A node's load. Sizes are in bytes of block data, and rates are per second."""

    dram_bytes: float
    flash_bytes: float
    hit_tokens_per_s: float  # tokens that the node serves, not counting HBM's hits
    computed_tokens_per_s: float  # that the engines still prefill
    read_bytes_per_s: float
    write_bytes_per_s: float
    flash_read_bytes_per_s: float | None = None
    peak_read_bytes_per_s: float | None = None
    peak_write_bytes_per_s: float | None = None


@dataclass(frozen=True)
class Ratios:
    """Input tokens for each output token, over the requests that have output."""

    overall: float
    p10: float
    p50: float
    p90: float
    p99: float
    shares: list[float]  # the share of requests in each range between RATIO_EDGES


@dataclass(frozen=True)
class TraceFindings:
    facts: TraceFacts
    setup: Setup
    hit_rate: float
    hbm_alone_hit_rate: float
    gain_over_hbm: float
    ideal_hit_rate: float
    ratio_before: Ratios | None
    ratio_after_hbm: Ratios | None
    ratio_after: Ratios | None
    gain_from_packing: float | None
    sizes_tried: list[SizeTried] = field(default_factory=list)
    sampling_step: int = 1  # of the sizes tried


def steady_traffic(
    token_bytes: float,
    token_rate: float,
    ttl: float,
    dram_ttl: float,
    hit_rate: float,
    packing: float,
) -> Traffic:
    """Models a steady `token_rate` of new tokens, each written to flash and kept for `ttl`."""
    written = token_bytes * token_rate
    hits = token_rate * hit_rate / (1 - hit_rate)
    dram, read = written * min(dram_ttl, ttl) / packing, hits * token_bytes / packing
    return Traffic(dram, written * ttl, hits, token_rate, read, written)


def trace_traffic(
    trace: Trace, source: str, shape: Shape, checkpoint_tokens: int, setup: Setup, advance: Advance
) -> tuple[Traffic, TraceFindings]:
    """Simulates the trace on a node whose sizes are known."""
    block_bytes = shape.stored_token_bytes(checkpoint_tokens) * trace.block_tokens
    outcome = simulate(trace, setup, advance)
    needed = shape.loaded_share(outcome.node_hits * trace.block_tokens, checkpoint_tokens)

    def mean_rate(blocks: Amounts) -> float:
        return trace.steady_rate(blocks) * block_bytes

    def peak_rate(blocks: Amounts) -> float:
        minute = np.unique(trace.time_ms // (1000 * PEAK_SECONDS), return_inverse=True)[1]
        busiest = float(np.bincount(minute, blocks).max())
        return max(busiest * block_bytes / PEAK_SECONDS, mean_rate(blocks))

    written = outcome.flash_writes if setup.flash_blocks else trace.blocks - outcome.hits
    sent = outcome.node_hits * needed / setup.packing
    served, computed = token_rates(trace, outcome)
    traffic = Traffic(
        dram_bytes=setup.dram_blocks * block_bytes,
        flash_bytes=setup.flash_blocks * block_bytes,
        hit_tokens_per_s=served,
        computed_tokens_per_s=computed,
        read_bytes_per_s=mean_rate(sent),
        write_bytes_per_s=mean_rate(written),
        flash_read_bytes_per_s=mean_rate(outcome.flash_hits * needed),
        peak_read_bytes_per_s=peak_rate(sent),
        peak_write_bytes_per_s=peak_rate(written),
    )
    return traffic, _findings(trace, source, setup, outcome)


def _findings(trace: Trace, source: str, setup: Setup, outcome: Outcome) -> TraceFindings:
    return TraceFindings(
        facts=facts_of(trace, source),
        setup=setup,
        hit_rate=trace.share(outcome.hits),
        hbm_alone_hit_rate=trace.share(outcome.hbm_hits),
        gain_over_hbm=trace.share(outcome.node_hits),
        ideal_hit_rate=trace.ideal_hit_rate,
        ratio_before=_ratios(trace.input_tokens, trace.output_tokens),
        ratio_after_hbm=_ratios(trace.recomputed_tokens(outcome.hbm_hits), trace.output_tokens),
        ratio_after=_ratios(trace.recomputed_tokens(outcome.hits), trace.output_tokens),
        gain_from_packing=gain_from_packing(trace, setup, outcome),
    )


def _ratios(inputs: Counts, outputs: Counts) -> Ratios | None:
    if not (answered := outputs > 0).any():
        return None
    ratios = inputs[answered] / outputs[answered]
    p10, p50, p90, p99 = np.percentile(ratios, [10, 50, 90, 99]).tolist()
    counts = np.bincount(np.digitize(ratios, RATIO_EDGES), minlength=len(RATIO_EDGES) + 1)
    overall = int(inputs[answered].sum()) / int(outputs.sum())
    return Ratios(overall, p10, p50, p90, p99, (counts / len(ratios)).tolist())
