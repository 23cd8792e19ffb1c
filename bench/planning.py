"""How long `replay` and `plan` take, and how far their sampled curves are from exact ones."""

from __future__ import annotations

import json
import random
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import click

from bench import markdown
from bench.stores.node import CTXMEM
from ctxmem.workload.replay.curves import Estimator
from ctxmem.workload.replay.outcome import Setup
from ctxmem.workload.replay.simulation import POLICIES, hit_rate
from ctxmem.workload.traces.files import read_trace, trace_files
from ctxmem.workload.traces.schedule import schedule

SHORT_REQUESTS = 1_000_000
CAPACITIES = (9521, 38_084, 95_211)  # 0.5%, 2% and 5% of the weka trace's blocks


def write_chats(path: Path) -> None:
    """Writes Mooncake's format. Three requests in five add a few blocks to a recent prompt."""
    rng, recent, next_id = random.Random(1), [[0]], 1
    with path.open("w") as file:
        for number in range(SHORT_REQUESTS):
            earlier = recent[-rng.randint(1, min(len(recent), 20_000))]
            ids = earlier if rng.random() < 0.6 else [0]
            ids = [*ids, *range(next_id, next_id := next_id + rng.randint(1, 3))]
            if len(ids) < 16:
                recent.append(ids)
            lengths = {"input_length": 512 * len(ids), "output_length": rng.randrange(400)}
            print(json.dumps({"timestamp": 20 * number, **lengths, "hash_ids": ids}), file=file)


def timings(weka: Path, folder: Path) -> str:
    write_chats(chats := folder / "chats.jsonl")
    page = ["--html", str(folder / "page.html")]
    simulate = ["replay", "--simulate", "--capacity-blocks"]
    plan = ["plan", "--token-bytes", "128KiB", "--engines", "4", "--hbm-blocks", "8000"]
    cases = {
        "replay --html": (45, [*simulate, "38084", str(weka), *page]),
        "plan --html, behind four engines": (45, [*plan, "--trace", str(weka), *page]),
        "replay of a million short requests": (15, [*simulate, "50000", str(chats)]),
    }
    rows = []
    for name, (target, arguments) in cases.items():
        began = time.perf_counter()
        subprocess.run([*CTXMEM, *arguments], check=True, capture_output=True)
        rows.append([name, f"{time.perf_counter() - began:.1f}", str(target)])
    return markdown.table(["Command", "Seconds", "Target"], rows)


def sampling_errors(weka: Path) -> str:
    trace = schedule(read_trace(trace_files([weka])))
    estimator, rows = Estimator(trace, Setup(0)), []
    for blocks in CAPACITIES:
        for policy in POLICIES:
            exact = hit_rate(trace, replace(estimator.setup, dram_blocks=blocks, policy=policy))
            estimate = estimator.hit_rate(blocks, policy)
            rows.append([f"{blocks:,}", policy, f"{exact:.2%}", f"{estimate:.2%}"])
    return markdown.table(["Blocks", "Policy", "Exact", f"One block in {estimator.step}"], rows)


@click.command()
@click.argument("traces", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(traces: Path) -> None:
    """Time the commands on the weka trace in TRACES, and on made-up chats."""
    with tempfile.TemporaryDirectory() as folder:
        click.echo(timings(traces / "weka", Path(folder)) + "\n")
    click.echo(sampling_errors(traces / "weka"))


if __name__ == "__main__":
    main()
