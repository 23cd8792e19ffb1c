"""`python -m bench.agentx`"""

from __future__ import annotations

import itertools
import json
import re
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

from bench import command, markdown
from bench.agentx import aiperf, report, workload
from bench.vllm import served
from ctxmem.cli.workload import TRACE_PATH
from ctxmem.workload.speed import Stats

# Fewer layers cut a token's prefill and its KV alike, and let a CPU play many more requests.
LAYERS = 2
ENGINE_FLAGS = (
    "--load-format=dummy",
    f"--hf-overrides={json.dumps({'num_hidden_layers': LAYERS})}",
    "--enable-logging-iteration-details",
)
# AIPerf sends text, which the chat template and a second tokenizing lengthen.
HEADROOM = 1.25


def computed_tokens(log: str) -> int:
    """Sums the engine's steps. Its `cached_tokens` would hide failed loads and preemptions."""
    return sum(map(int, re.findall(r"(\d+) (?:context|generation) tokens", log)))


@click.command(context_settings={"show_default": True})
@click.argument("traces", required=False, type=TRACE_PATH)
@click.option("--sessions", type=click.IntRange(1), default=28, help="Each is played once.")
@click.option("--lanes", type=click.IntRange(1), default=28, help="Sessions at once.")
@click.option("--turns", type=click.IntRange(2), default=10, help="Of each session.")
@click.option("--time-scale", type=click.IntRange(1), default=20, help="Divides the pauses.")
@click.option(
    "--dram-share",
    type=click.FloatRange(0.1, 100),
    default=served.DRAM_SHARE,
    help="Each store's DRAM, as a share of the working set.",
)
@served.dtype_option
@command.runs_option
@click.option(
    "--aiperf",
    "program",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    default=".venv-aiperf/bin/aiperf",
)
@click.option("--out", type=click.Path(resolve_path=True, path_type=Path), default="build/agentx")
def main(
    traces: Path | None,
    sessions: int,
    lanes: int,
    turns: int,
    time_scale: int,
    dram_share: float,
    dtype: str,
    runs: int,
    program: Path,
    out: Path,
) -> None:
    """Drive vLLM with AIPerf on TRACES, or else on made-up agents.

    It exits 1 if a request fails, and 0 if a target is merely missed.
    """
    served.prepare()
    trace = workload.select(served.read_or_generate(traces, sessions), sessions, turns, lanes)
    longest = round(HEADROOM * (trace.blocks + workload.output_lengths(trace)).max())
    token_bytes, flags = served.kv_bytes(LAYERS, dtype), [*ENGINE_FLAGS, f"--dtype={dtype}"]
    sizes = served.sizes_for(trace, 1 / trace.block_tokens, longest, token_bytes, dram_share)
    numbers = {case: itertools.count(1) for case in report.CASES}

    def measure(case: str, played: Path) -> Stats:
        folder = out / f"{case} {next(numbers[case])}"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with ExitStack() as stack:
            store = served.Store()
            if case == report.MOONCAKE:
                store = served.mooncake_store(stack, sizes)
            elif case == report.CTXMEM:
                store = served.ctxmem_store(stack, sizes)
            url = served.start_engine(stack, sizes, store, folder / "vllm.log", *flags)
            figures = aiperf.profile(program, url, trace, played, folder)
        # Each answer's tokens but its first take a step of decoding, which no cache can save.
        decoded = figures["output_tokens"] - len(trace)
        figures["recomputed"] = computed_tokens((folder / "vllm.log").read_text()) - decoded
        return figures

    with tempfile.TemporaryDirectory() as played:
        workload.write(trace, time_scale, Path(played))
        samples = command.sample(report.CASES, runs, (), lambda case: measure(case, Path(played)))
    (out / "runs.json").write_text(json.dumps(samples, indent=1))
    if len(samples) < len(report.CASES):
        raise click.ClickException("not every case ran to its end")
    verdict = report.verdict(samples)
    click.echo(f"\n{report.figures_table(samples)}\n")
    click.echo(f"{markdown.table(verdict.headings, verdict.rows)}\n")
    click.echo(f"Medians of {runs} runs, with the least and the most. The logs are in {out}.")


if __name__ == "__main__":
    main()
