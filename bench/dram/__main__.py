"""`python -m bench.dram`"""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from bench import command, isolation
from bench.dram import report
from bench.dram.cases import CASES, MEMORY_CASES
from bench.stores import valkey
from ctxmem.workload.speed import Stats
from tests.engines.support import engine_env

SECONDS_PER_GIB = 120  # only ends a case that hangs


@click.command(epilog=f"Cases: {', '.join(CASES)}.")
@click.argument("cases", nargs=-1, type=click.Choice(CASES), metavar="[CASE]...")
@command.runs_option
@click.option(
    "--gib",
    type=click.IntRange(1),
    default=2,
    show_default=True,
    help="The working set. Four times as much memory is needed.",
)
@click.option(
    "--valkey",
    "valkey_server",
    type=click.Path(exists=True, dir_okay=False, executable=True, resolve_path=True),
    default=valkey.find_server,
    help="valkey-server, if it is neither on PATH nor in .tools/valkey.",
)
@command.json_option("Also write the medians and every run to this file.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="An SVG to write.")
def main(
    cases: Sequence[str],
    runs: int,
    gib: int,
    valkey_server: str | None,
    json_path: Path | None,
    plot: Path | None,
) -> None:
    """Measure ctxmem beside Mooncake Store, LMCache, Valkey and the machine's limits, on loopback.

    Run it on an idle machine. It exits 1 if a case fails, and 0 if a target is merely missed.
    """
    cases = list(dict.fromkeys(cases or CASES))
    if "valkey" in cases and not valkey_server:
        raise click.ClickException(
            "Valkey is missing: micromamba create -y -p .tools/valkey -c conda-forge valkey-server"
        )
    cores, load = command.prepare(cases, json_path)

    lmcache = engine_env("lmcache") if "lmcache" in cases else None

    def measure(case: str) -> Stats:
        if case == "lmcache":
            seconds = SECONDS_PER_GIB * gib
            return isolation.run_isolated("bench.stores.lmcache", [str(gib)], seconds, lmcache)
        arguments = [case, str(gib), valkey_server or ""]
        return isolation.run_isolated("bench.dram.cases", arguments, SECONDS_PER_GIB * gib)

    # The memory cases do not depend on timing, so one run is enough.
    samples = command.sample(cases, runs, MEMORY_CASES, measure)
    medians = command.medians(samples)
    click.echo(f"\n{report.figures_table(medians)}\n\n{report.targets_table(medians)}")
    click.echo(f"Median of {runs}, {gib} GiB working set, {cores} cores, load {load:.1f} at start.")
    if json_path:
        setup = {"working_set_gib": gib, "cores": cores, "load": load}
        json_path.write_text(json.dumps({**setup, "medians": medians, "runs": samples}, indent=1))
    if plot:
        plot.write_text(report.gets_chart(medians))
    if failed := [case for case in cases if case not in samples]:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
