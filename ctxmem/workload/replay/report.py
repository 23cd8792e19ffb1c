"""A replay's figures as tables."""

from ctxmem.sizes import format_size
from ctxmem.types.capacity import LIVE_SHARE
from ctxmem.workload.costs import cost_table, describe_net
from ctxmem.workload.replay.outcome import Engines
from ctxmem.workload.replay.summary import RESUMED_AFTER_SECONDS, Summary, TraceFacts
from ctxmem.workload.tables import Table, count_of, decimal_size, duration, number, percent


def _size(blocks: int, block_bytes: float) -> str:
    return f"{decimal_size(blocks * block_bytes)} ({count_of(blocks, 'block')})"


def describe_trace(trace: TraceFacts, block_bytes: float) -> str:
    at_once = f", played {trace.sessions_at_once:,} at a time" if trace.sessions_at_once else ""
    return (
        f"The trace is {trace.source}, in the {trace.format} format: "
        f"{count_of(trace.requests, 'request')} of {count_of(trace.sessions, 'session')}{at_once}, "
        f"over {duration(trace.seconds)}. Its unique blocks, of {trace.block_tokens} tokens each, "
        f"take {_size(trace.unique_blocks, block_bytes)}."
    )


def describe_engines(engines: Engines, block_bytes: float) -> str:
    if not engines.hbm_blocks:
        return "No HBM cache is in front; --hbm or --hbm-blocks adds one."
    return (
        f"In front: {count_of(engines.count, 'simulated engine')} under {engines.routing} routing, "
        f"each with {_size(engines.hbm_blocks, block_bytes)} of KV in HBM."
    )


def describe_baseline(engines: Engines) -> str:
    """Returns a clause to end a conclusion with, if the gain is over an unreal baseline."""
    return "" if engines.hbm_blocks else ", against engines with no prefix cache of their own"


def describe_sampling(subject: str, step: int) -> str:
    return f" {subject} are estimates, from one block in {step}." if step > 1 else ""


def describe_packing(ratio: float, gain: float | None) -> str:
    if gain is None:
        return ""
    return f" Packing by {ratio:g}x adds {100 * gain:.2f} points of hits in the same DRAM."


def introduction(summary: Summary) -> list[str]:
    """The first paragraph is the conclusion, in one sentence."""
    setup, block_bytes = summary.setup, summary.block_bytes
    node = f"DRAM holds {_size(setup.dram_blocks, block_bytes)}"
    if setup.flash_blocks:
        node += f", and flash {_size(setup.flash_blocks, block_bytes)} of live blocks"
    hints = "with hints" if setup.hints else "without hints"
    if live := summary.live:
        how = (
            f"Measured on {', '.join(live.nodes)} over {live.transport}, {hints}. {node}. "
            f"Blocks had {format_size(block_bytes)}, and every byte read was verified. "
            f"It took {duration(live.wall_seconds)}, a time scale of "
            f"{number(summary.trace.seconds / live.wall_seconds)} "
            f"({number(live.time_scale)} was asked for)."
        )
        if live.failed_blocks:
            how += f" Gets and puts of {live.failed_blocks:,} blocks failed or timed out."
    else:
        how = f"Simulated, not measured: the {setup.policy} policy, {hints}. {node}."
    paragraphs = [
        _conclusion(summary),
        f"{how} {describe_engines(setup.engines, block_bytes)}",
        describe_trace(summary.trace, block_bytes),
    ]
    if not live:
        token = format_size(round(block_bytes / summary.trace.block_tokens))
        source = f": {summary.model}" if summary.model else "; --model gives a model's size"
        paragraphs.append(f"A token's KV counts as {token}{source}.")
    return paragraphs


def _conclusion(summary: Summary) -> str:
    setup, block_bytes = summary.setup, summary.block_bytes
    tiers = f"{decimal_size(setup.dram_blocks * block_bytes)} of DRAM"
    if setup.flash_blocks:
        drives = setup.flash_blocks * block_bytes / (1 if summary.live else LIVE_SHARE)
        tiers += f" and {decimal_size(drives)} of flash"
    cost = summary.savings.monthly_cost if summary.savings else None
    verb = "raised" if summary.live else "would raise"
    return (
        f"With {tiers}, ctxmem {verb} this trace's hit rate from {summary.hbm_alone_hit_rate:.1%} "
        f"to {summary.hit_rate:.1%}{describe_net(cost)}{describe_baseline(setup.engines)}."
    )


def tables(summary: Summary) -> list[Table]:
    parts = [_hits(summary), _work(summary), _loads(summary), _sessions(summary)]
    if savings := summary.savings:
        parts.insert(1, cost_table(savings.monthly_cost, savings.prices, savings.engines_freed))
    return parts


def _hits(summary: Summary) -> Table:
    hits = summary.hits
    counts = {
        "Hit in HBM": hits.hbm,
        "Hit in DRAM": hits.dram,
        "Hit on flash": hits.flash,
        "All hits": summary.hit_blocks,
        "Missed": summary.blocks - summary.hit_blocks,
    }
    rows = [
        [name, f"{n:,}", decimal_size(n * summary.block_bytes), percent(n / summary.blocks)]
        for name, n in counts.items()
    ]
    note = f"A cache that never evicts would hit {percent(summary.ideal_hit_rate)}."
    if summary.setup.engines.hbm_blocks:
        note += (
            f" HBM alone hits {percent(summary.hbm_alone_hit_rate)}, so the node gains "
            f"{100 * summary.gain_over_hbm:.2f} points."
        )
    note += describe_packing(summary.setup.packing, summary.gain_from_packing)
    return Table(["Blocks", "Count", "Size", "Share"], rows, note)


def _work(summary: Summary) -> Table:
    rows = [
        ["Input tokens", f"{summary.input_tokens:,}"],
        ["Tokens recomputed", f"{summary.recomputed_tokens:,}"],
        ["Blocks written to flash", f"{summary.flash_written_blocks:,}"],
        ["Bytes written to flash", decimal_size(summary.flash_written_bytes)],
    ]
    return Table(["Work", "Total"], rows)


def _loads(summary: Summary) -> Table:
    kinds = {"Ordinary turns": summary.ordinary_loads, "Resumed turns": summary.resumed_loads}
    rows = [
        [name, f"{loads.turns:,}", *map(number, (loads.p50_ms, loads.p90_ms, loads.p99_ms))]
        for name, loads in kinds.items()
    ]
    note = (
        "Of the turns that loaded from the node. A resumed turn comes "
        f"{RESUMED_AFTER_SECONDS} s or more after its session's previous one."
    )
    if rates := summary.modelled:
        note += (
            f" Modelled, not measured: blocks of {format_size(summary.block_bytes)} at "
            f"{decimal_size(rates.link)}/s from DRAM and {decimal_size(rates.from_flash)}/s from "
            "flash, with no queueing."
        )
    return Table(["Load time, ms", "Turns", "p50", "p90", "p99"], rows, note)


def _sessions(summary: Summary) -> Table:
    rows = [
        [session.name, f"{session.requests:,}", f"{session.recomputed_tokens:,}"]
        for session in summary.costliest_sessions
    ]
    return Table(["Costliest sessions", "Requests", "Tokens recomputed"], rows)
