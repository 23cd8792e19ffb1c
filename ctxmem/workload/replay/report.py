"""A replay's figures as tables."""

from ctxmem.sizes import format_size
from ctxmem.workload.replay.outcome import Engines
from ctxmem.workload.replay.summary import RESUMED_AFTER_SECONDS, Summary, TraceFacts
from ctxmem.workload.tables import Table, decimal_size, duration, number, percent


def describe_trace(trace: TraceFacts) -> str:
    return (
        f"{trace.source} ({trace.format}): {trace.requests:,} requests of {trace.sessions:,} "
        f"sessions over {duration(trace.seconds)}, with {trace.unique_blocks:,} unique blocks "
        f"of {trace.block_tokens} tokens."
    )


def describe_engines(engines: Engines) -> str:
    if not engines.hbm_blocks:
        return "No HBM cache is in front."
    return (
        f"In front are simulated engines: {engines.count:,} with {engines.hbm_blocks:,} blocks "
        f"of HBM each, under {engines.routing} routing."
    )


def describe_packing(ratio: float, gain: float | None) -> str:
    if gain is None:
        return ""
    return f" Packing by {ratio:g}x adds {100 * gain:.2f} points of hits in the same DRAM."


def introduction(summary: Summary) -> list[str]:
    setup = summary.setup
    node = f"{setup.dram_blocks:,} blocks of DRAM"
    node += f" and {setup.flash_blocks:,} of flash" if setup.flash_blocks else ""
    hints = "with hints" if setup.hints else "without hints"
    if live := summary.live:
        how = (
            f"Measured on {', '.join(live.nodes)} over {live.transport}: {node}, {hints}. "
            f"Blocks had {format_size(summary.block_bytes)}, and every byte read was verified. "
            f"It took {duration(live.wall_seconds)}, a time scale of "
            f"{number(summary.trace.seconds / live.wall_seconds)} "
            f"({number(live.time_scale)} was asked for)."
        )
        if live.failed_blocks:
            how += f" Gets and puts of {live.failed_blocks:,} blocks failed or timed out."
    else:
        how = f"Simulated: {node}, the {setup.policy} policy, {hints}."
    return [describe_trace(summary.trace), f"{how} {describe_engines(setup.engines)}"]


def tables(summary: Summary) -> list[Table]:
    return [_hits(summary), _work(summary), _loads(summary), _sessions(summary)]


def _hits(summary: Summary) -> Table:
    hits = summary.hits
    counts = {
        "Hit in HBM": hits.hbm,
        "Hit in DRAM": hits.dram,
        "Hit on flash": hits.flash,
        "All hits": summary.hit_blocks,
        "Missed": summary.blocks - summary.hit_blocks,
    }
    rows = [[name, f"{count:,}", percent(count / summary.blocks)] for name, count in counts.items()]
    note = f"A cache that never evicts would hit {percent(summary.ideal_hit_rate)}."
    if summary.setup.engines.hbm_blocks:
        note += (
            f" HBM alone hits {percent(summary.hbm_alone_hit_rate)}, so the node gains "
            f"{100 * summary.gain_over_hbm:.2f} points."
        )
    note += describe_packing(summary.setup.packing, summary.gain_from_packing)
    return Table(["Blocks", "Count", "Share"], rows, note)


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
