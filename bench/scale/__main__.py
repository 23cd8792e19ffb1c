"""`python -m bench.scale`"""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

from bench import command, isolation, markdown
from bench.dram.targets import Target
from bench.flash import projection
from bench.scale import conversations
from bench.scale.cases import CASES
from ctxmem.workload.speed import Stats

HANG_SECONDS = 1800
# These count, or take the worst of millions of steps, so one run is enough.
ONCE = ("holds", "listings", "clients", "policy", "conversations")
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
    Target("conversations", "points_above_floor", None, 1, at_most=True),
    Target("conversations", "timed_out_blocks", None, 0, at_most=True),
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
@click.option(
    "--tokens",
    type=click.IntRange(8192),
    default=conversations.TOKENS,
    show_default=True,
    help="The length that each conversation reaches in the case `conversations`.",
)
@command.dir_option("Where that case keeps its flash tier, which takes 5 GB.")
@click.option(
    "--flash-json",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="What `make bench-flash` wrote with --json, to work out the rates of larger machines.",
)
@command.json_option("Also write the medians and every run to this file.")
def main(
    cases: Sequence[str],
    runs: int,
    blocks: int,
    program: str,
    tokens: int,
    parent: str,
    flash_json: Path | None,
    json_path: Path | None,
) -> None:
    """Measure locks, listings, connections, the policy, a restart and long conversations.

    Run it on an idle machine. It exits 1 if a case fails, and 0 if a target is merely missed.
    """
    cases = list(dict.fromkeys(cases or CASES))
    cores, load = command.prepare(cases, json_path)
    worked_out = flash_json and _project(flash_json)

    def measure(case: str) -> Stats:
        with tempfile.TemporaryDirectory(prefix="ctxmem-bench-", dir=parent) as directory:
            arguments = [case, program, str(blocks // 100 * 100), str(tokens), directory]
            return isolation.run_isolated("bench.scale.cases", arguments, HANG_SECONDS)

    samples = command.sample(cases, runs, ONCE, measure)
    medians = command.medians(samples)
    click.echo(f"\n{_table(medians)}\nMedian of {runs}, but one run of {', '.join(ONCE)}.")
    click.echo(f"{cores} cores, load {load:.1f} at start.")
    if worked_out:
        click.echo(f"\n{worked_out}")
    if json_path:
        json_path.write_text(json.dumps({"medians": medians, "runs": samples}, indent=1))
    if failed := [case for case in cases if case not in samples]:
        sys.exit(f"Failed: {', '.join(failed)}.")


def _project(flash_json: Path) -> str:
    try:
        text = projection.table(json.loads(flash_json.read_text())["medians"])
    except (ValueError, KeyError, TypeError):
        text = ""
    if not text:
        problem = "it has no figures of the `costs` cases of `make bench-flash`"
        raise click.BadParameter(problem, param_hint="--flash-json")
    return text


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
