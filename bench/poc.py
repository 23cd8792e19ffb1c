"""The proof of concept: one trace through vLLM alone, with DRAM, and with DRAM and flash."""

from __future__ import annotations

import json
import math
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np

from bench.stores.node import CTXMEM, Node, start_node
from ctxmem.cli import workload
from ctxmem.workload.engine.chart import waits_chart
from ctxmem.workload.engine.runs import Run, read_run
from ctxmem.workload.tables import Table, duration, percent
from ctxmem.workload.traces import files, generator, schedule
from ctxmem.workload.traces.trace import Trace
from tests.engines.vllm.harness import BLOCK
from tests.engines.vllm.server import serving

TOKEN_BYTES = 30 * 2 * 3 * 64 * 4  # SmolLM2-135M in float32
MIN_WORKING_SET_RATIO = 3  # the least ratio of the working set to the engine's cache
DRAM_SHARE = 0.4  # of the working set
CASES = ("vLLM alone", "DRAM", "DRAM and flash", "Without prefetch")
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
    engine_tokens: int
    dram_bytes: int


def working_set(trace: Trace) -> float:
    """Returns how many blocks were used before and will be again, averaged over the requests."""
    first, last = np.full(len(trace.parent), len(trace)), np.zeros(len(trace.parent))
    for request, leaf in enumerate(trace.leaf.tolist()):
        chain = trace.chain(leaf)
        first[chain], last[chain] = np.minimum(first[chain], request), request
    return float((last - first).sum() / len(trace))


def plan_for(traces: Path | None, sessions: int, turns: int, longest: int, time_scale: int) -> Plan:
    """Scales the longest request to `longest` tokens, and gives the engine just room for it."""
    if traces:
        recording = files.read_trace(files.trace_files([traces]))
    else:
        recording = generator.generate(sessions, 0, generator.BLOCK_TOKENS)
    trace = schedule.schedule(recording, sessions, sessions=sessions, most_turns=turns)
    scale = float(f"{0.99 * longest / (trace.input_tokens + trace.output_tokens).max():.3g}")
    live = working_set(trace) * trace.block_tokens * scale
    engine_tokens = (math.ceil(longest / BLOCK) + 1) * BLOCK  # vLLM keeps one page to itself
    click.echo(
        f"{len(trace)} requests at a scale of {scale:g}. The working set of {live:,.0f} tokens is "
        f"{live / engine_tokens:.1f}x the engine's {engine_tokens:,}. "
        f"DRAM holds {DRAM_SHARE:.0%} of it."
    )
    if live < MIN_WORKING_SET_RATIO * engine_tokens:
        raise click.ClickException(f"that is under {MIN_WORKING_SET_RATIO}x; give more --sessions")
    flags = {"sessions": sessions, "lanes": sessions, "turns": turns, "length-scale": scale}
    flags |= {"time-scale": time_scale, "page-tokens": BLOCK, "price": 1}
    named = [f"--{name}={value}" for name, value in flags.items()]
    return Plan(
        [str(traces or "--generate"), *named], engine_tokens, int(DRAM_SHARE * live * TOKEN_BYTES)
    )


def node_for(case: str, plan: Plan, stack: ExitStack) -> Node:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
    (config := folder / "node.toml").write_text(f"prefetch = {json.dumps(case != CASES[3])}")
    flags = ["--config", str(config), "--state", str(folder / "state")]
    flags += ["--flash", f"{folder}/flash:8GiB"] if case != CASES[1] else []
    return stack.enter_context(start_node(plan.dram_bytes, *flags))


def play(case: str, plan: Plan, out: Path) -> dict[str, float]:
    """Plays the trace for one case, and returns the node's counters."""
    click.echo(f"\n{case}")
    flags = [f"--kv-cache-memory-bytes={plan.engine_tokens * TOKEN_BYTES}"]
    flags += [f"--max-model-len={plan.engine_tokens - BLOCK}"]
    with ExitStack() as stack:
        if node := node_for(case, plan, stack) if case != CASES[0] else None:
            printed = subprocess.check_output(
                [*CTXMEM, "connect", "vllm", "--node", node.address, "--json"]
            )
            flags += json.loads(printed)["args"]
        port = stack.enter_context(serving(out / f"{case}.log", *flags))
        command = [*CTXMEM, "replay", *plan.replay_flags, f"--engine=http://127.0.0.1:{port}"]
        if subprocess.run([*command, f"--out={out / case}.json"], check=False).returncode:
            raise click.ClickException(f"that run is not whole; see {out / case}.log")
        return node.counters() if node else {}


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
    for case in CASES[2:]:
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
@click.option("--out", type=click.Path(resolve_path=True, path_type=Path), default="build/poc")
def main(
    traces: Path | None, sessions: int, turns: int, longest: int, time_scale: int, out: Path
) -> None:
    """Play TRACES, or else made-up agents, through SmolLM2-135M on vLLM's CPU backend."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers end too
    plan = plan_for(traces, sessions, turns, longest, time_scale)
    out.mkdir(parents=True, exist_ok=True)
    counters = {case: play(case, plan, out) for case in CASES}
    saved = [out / f"{case}.json" for case in CASES]
    click.echo()
    subprocess.run([*CTXMEM, "compare", *saved, "--html", out / "report.html"], check=True)
    runs = [read_run(file) for file in saved]
    workload.print_report([], [verdicts(runs[0], runs[2]), load_times(counters)])
    plot = waits_chart(runs).replace("<svg", '<svg xmlns="http://www.w3.org/2000/svg"', 1)
    (out / "ttft.svg").write_text(plot + "\n")
    click.echo(f"The report is {out / 'report.html'}")


if __name__ == "__main__":
    main()
