"""`python -m bench.cluster`"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import click

from bench import command, isolation, markdown
from bench.cluster.cases import CASES, SIZES
from ctxmem.workload.speed import Stats

TARGET_NODES, TARGET_RATIO = 4, 3
CASE_SECONDS = 180


def _report(medians: dict[str, Stats]) -> str:
    peer = medians["mooncake"]["lookup_p50_us"]
    columns = "lookup_p50_us", "lookup_p99_us", "client_cpu_us", "node_cpu_us"
    rows = [
        [str(size), *(f"{one[name]:.0f}" for name in columns), f"{peer / one[columns[0]]:.1f}x"]
        for size in SIZES
        for one in [medians[f"lookup-{size}"]]
    ]
    headings = ["nodes", "p50 µs", "p99 µs", "client CPU µs", "each node's CPU µs", "vs Mooncake"]
    ratio = peer / medians[f"lookup-{TARGET_NODES}"]["lookup_p50_us"]
    verdict = "met" if ratio >= TARGET_RATIO else "missed"
    outage = medians["outage"]
    return "\n".join(
        [
            markdown.table(headings, rows),
            f"\nMooncake on one node: {peer:,.0f} µs. "
            f"The target of {TARGET_RATIO}x on {TARGET_NODES} nodes is {verdict}.",
            *(
                f"Replicas {n}: the fullest of 3 nodes has {one['imbalance']:.2f}x the emptiest; "
                f"without it, {one['whole']:.0f} of 60 conversations are whole."
                for n in (1, 2)
                for one in [medians[f"replicas-{n}"]]
            ),
            f"A node cut off for 10 s: of {outage['calls']:,.0f} lookups the slowest took "
            f"{outage['slowest_s']:.2f} s and the next {1000 * outage['next_slowest_s']:.1f} ms. "
            f"It rejoined after {outage['rejoin_s']:.2f} s.",
        ]
    )


@click.command()
@command.runs_option
@command.json_option("Also write the medians and every run to this file.")
def main(runs: int, json_path: Path | None) -> None:
    """Measure a cluster beside Mooncake Store. Run it on an idle machine."""
    cores, load = command.prepare(CASES, json_path)
    samples = command.sample(
        CASES,
        runs,
        (),
        lambda case: isolation.run_isolated("bench.cluster.cases", [case], CASE_SECONDS),
    )
    if failed := [case for case in CASES if case not in samples]:
        sys.exit(f"Failed: {', '.join(failed)}.")
    medians = command.medians(samples)
    click.echo(f"\n{_report(medians)}\nMedian of {runs}, {cores} cores, load {load:.1f} at start.")
    if json_path:
        json_path.write_text(json.dumps({"medians": medians, "runs": samples}, indent=1))


if __name__ == "__main__":
    main()
