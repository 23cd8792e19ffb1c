"""The proof of concept: one trace through vLLM alone, with Mooncake, and with ctxmem."""

from __future__ import annotations

import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import click

from bench.stores.node import CTXMEM
from bench.vllm import served
from ctxmem.cli import workload
from ctxmem.workload.engine.chart import waits_chart
from ctxmem.workload.engine.runs import Run, read_run
from ctxmem.workload.tables import Table, duration, percent
from ctxmem.workload.traces import schedule
from tests.engines.vllm.harness import BLOCK

LAYERS = 30  # all of the model
ALONE, MOONCAKE, DRAM = "vLLM alone", "Mooncake", "DRAM"
FLASH, NO_PREFETCH = "DRAM and flash", "Without prefetch"
CASES = (ALONE, MOONCAKE, DRAM, FLASH, NO_PREFETCH)
# What vendors of such a tier publish, as ratios to the engine alone.
TARGETS = {
    "ttft_mean_seconds": ("Mean time to first token", 0.4),
    "total_tokens_per_s": ("Tokens a second", 3),
    "cost_per_million_tokens": ("Cost per token", 0.5),
    "worst_resumed_ttft_seconds": ("Worst resumed turn", 3.2 / 13.9),
}


@dataclass(frozen=True)
class Plan:
    replay_flags: list[str]
    sizes: served.Sizes
    dtype: str


def plan_for(
    traces: Path | None, sessions: int, turns: int, longest: int, time_scale: int, dtype: str
) -> Plan:
    """Scales the longest request to `longest` tokens, and gives the engine just room for it."""
    recording = served.read_or_generate(traces, sessions)
    trace = schedule.schedule(recording, sessions, sessions=sessions, most_turns=turns)
    scale = float(f"{0.99 * longest / (trace.input_tokens + trace.output_tokens).max():.3g}")
    flags: dict[str, object] = {"sessions": sessions, "lanes": sessions, "turns": turns}
    flags |= {"length-scale": scale, "time-scale": time_scale, "page-tokens": BLOCK, "price": 1}
    flags |= {"hardware": f"No GPU: vLLM on one thread of the CPU, in {dtype}"}
    named = [f"--{name}={value}" for name, value in flags.items()]
    sizes = served.sizes_for(trace, scale, longest, served.kv_bytes(LAYERS, dtype))
    return Plan([str(traces or "--generate"), *named], sizes, dtype)


def play(case: str, plan: Plan, out: Path) -> dict[str, float]:
    """Plays the trace for one case, and returns the node's counters."""
    click.echo(f"\n{case}")
    with ExitStack() as stack:
        store = served.Store()
        if case == MOONCAKE:
            store = served.mooncake_store(stack, plan.sizes)
        elif case != ALONE:
            store = served.ctxmem_store(stack, plan.sizes, case != DRAM, case != NO_PREFETCH)
        log = out / f"{case}.log"
        url = served.start_engine(stack, plan.sizes, store, log, f"--dtype={plan.dtype}")
        command = [*CTXMEM, "replay", *plan.replay_flags, f"--engine={url}"]
        if subprocess.run([*command, f"--out={out / case}.json"], check=False).returncode:
            raise click.ClickException(f"that run is not whole; see {log}")
        return store.node.counters() if store.node else {}


def against_mooncake(mooncake: Run, dram: Run) -> Table:
    def figures(run: Run) -> served.Compared:
        summary = run.summary
        if not (summary.recomputed_share and summary.ttft_mean_seconds):
            raise click.ClickException("the engine reported no cached tokens or no first tokens")
        return served.Compared(summary.recomputed_share, summary.ttft_mean_seconds)

    return served.against_mooncake(figures(dram), figures(mooncake))


def verdicts(alone: Run, cached: Run) -> Table:
    before, after, rows = vars(alone.summary), vars(cached.summary), []
    for name, (title, target) in TARGETS.items():
        if before[name] and after[name]:
            ratio = after[name] / before[name]
            reached = ratio >= target if target > 1 else ratio <= target
            rows.append([title, f"{ratio:.2f}x", f"{target:.2f}x", "yes" if reached else "no"])
    excess = after["recomputed_share"] - after["floor_share"]
    rows.append(
        ["Recomputed above the floor", percent(excess), "1%", "yes" if excess <= 0.01 else "no"]
    )
    return Table([f"{cached.label} against {alone.label}", "Measured", "Target", "Reached"], rows)


def load_times(counters: dict[str, dict[str, float]]) -> Table:
    rows = []
    for case in (FLASH, NO_PREFETCH):
        own = counters[case]
        blocks = (f"{own[f'get_{kind}_blocks_total']:,.0f}" for kind in ("hit", "cold"))
        rows.append([case, *blocks, duration(own['request_duration_seconds_sum{call="get"}'])])
    return Table(["Loads", "Blocks", "Waited for", "Time in gets"], rows)


@click.command(context_settings={"show_default": True})
@click.argument("traces", required=False, type=workload.TRACE_PATH)
@click.option("--sessions", type=click.IntRange(1), default=28, help="All run at once.")
@click.option("--turns", type=click.IntRange(2), default=10, help="Of each session.")
@click.option("--longest", type=click.IntRange(64, 8000), default=1024, help="Tokens of a request.")
@click.option("--time-scale", type=click.IntRange(1), default=20, help="Divides the pauses.")
@served.dtype_option
@click.option("--out", type=click.Path(resolve_path=True, path_type=Path), default="build/poc")
def main(
    traces: Path | None,
    sessions: int,
    turns: int,
    longest: int,
    time_scale: int,
    dtype: str,
    out: Path,
) -> None:
    """Play TRACES, or else made-up agents, through SmolLM2-135M on vLLM's CPU backend."""
    served.prepare()
    plan = plan_for(traces, sessions, turns, longest, time_scale, dtype)
    out.mkdir(parents=True, exist_ok=True)
    counters = {case: play(case, plan, out) for case in CASES}
    saved = [out / f"{case}.json" for case in CASES]
    click.echo()
    subprocess.run([*CTXMEM, "compare", *saved, "--html", out / "report.html"], check=True)
    runs = dict(zip(CASES, map(read_run, saved), strict=True))
    tables = [verdicts(runs[ALONE], runs[FLASH]), against_mooncake(runs[MOONCAKE], runs[DRAM])]
    workload.print_report([], [*tables, load_times(counters)])
    plot = waits_chart(list(runs.values()))
    plot = plot.replace("<svg", '<svg xmlns="http://www.w3.org/2000/svg"', 1)
    (out / "ttft.svg").write_text(plot + "\n")
    click.echo(f"The report is {out / 'report.html'}")


if __name__ == "__main__":
    main()
