"""`python -m bench.scale`"""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from bench import command, isolation, markdown
from bench.dram.targets import Target
from bench.scale.cases import CASES
from ctxmem.workload.speed import Stats

HANG_SECONDS = 900
# These count, or take the worst of millions of steps, so one run is enough.
ONCE = ("holds", "listings", "clients", "policy")
TARGETS = (
    Target("turns", "turn_locked_share", None, 1 / 16, at_most=True),
    Target("lookups", "lookups_speedup", None, 1.8),
    *(
        Target("holds", f"hold_{step}_ms", None, 1, at_most=True)
        for step in ("growth", "status", "top", "ls", "expiry", "purge")
    ),
    # The cost is constant if a thousand times the sessions take about as long.
    *(Target("listings", f"{name}_growth", None, 1.5, at_most=True) for name in ("status", "top")),
    Target("clients", "clients_served", None, 1024),
    Target("clients", "idle_connections_per_client", None, 1, at_most=True),
    Target("policy", "gain_lost", None, 1, at_most=True),
    Target("restart", "restart_s", None, 2, at_most=True),
)


@click.command(epilog=f"Cases: {', '.join(CASES)}.")
@click.argument("cases", nargs=-1, type=click.Choice(CASES), metavar="[CASE]...")
@command.runs_option
@click.option(
    "--blocks",
    type=click.IntRange(100),
    default=50_000_000,
    show_default=True,
    help="The size of the index in the case `holds`. Each block takes 200 bytes of memory.",
)
@click.option(
    "--program",
    type=click.Path(exists=True, dir_okay=False, executable=True, resolve_path=True),
    default="build/bench/bench_scale",
    show_default=True,
    help="native/bench, as `make bench-scale` builds it.",
)
@command.json_option("Also write the medians and every run to this file.")
def main(
    cases: Sequence[str], runs: int, blocks: int, program: str, json_path: Path | None
) -> None:
    """Measure locks, listings, connections, the policy and a restart at a real node's counts.

    Run it on an idle machine. It exits 1 if a case fails, and 0 if a target is merely missed.
    """
    cases = list(dict.fromkeys(cases or CASES))
    cores, load = command.prepare(cases, json_path)

    def measure(case: str) -> Stats:
        arguments = [case, program, str(blocks // 100 * 100)]
        return isolation.run_isolated("bench.scale.cases", arguments, HANG_SECONDS)

    samples = command.sample(cases, runs, ONCE, measure)
    medians = command.medians(samples)
    click.echo(f"\n{_table(medians)}\nMedian of {runs}, {cores} cores, load {load:.1f} at start.")
    if json_path:
        json_path.write_text(json.dumps({"medians": medians, "runs": samples}, indent=1))
    if failed := [case for case in cases if case not in samples]:
        sys.exit(f"Failed: {', '.join(failed)}.")


def _table(medians: dict[str, Stats]) -> str:
    targets = {(target.case, target.figure): target for target in TARGETS}
    rows = []
    for case, figures in medians.items():
        for name, value in figures.items():
            verdict = ""
            if target := targets.get((case, name)):
                bound = f"at {'most' if target.at_most else 'least'} {target.bound:g}"
                verdict = f"{bound}: {'met' if target.met_by(value) else 'MISSED'}"
            rows.append([case, name, f"{value:,.0f}" if value > 999 else f"{value:.3g}", verdict])
    return markdown.table(["Case", "Figure", "Measured", "Target"], rows)


if __name__ == "__main__":
    main()
