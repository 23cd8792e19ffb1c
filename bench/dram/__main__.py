"""`python -m bench.dram`"""

from __future__ import annotations

import json
import os
import signal
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import click

from bench import isolation
from bench.dram import report
from bench.dram.cases import CASES, MEMORY_CASES
from bench.stores import mooncake, valkey
from ctxmem.workload.speed import Figures, MeasurementError

SECONDS_PER_GIB = 120  # only ends a case that hangs


@click.command(epilog=f"Cases: {', '.join(CASES)}.")
@click.argument("cases", nargs=-1, type=click.Choice(CASES), metavar="[CASE]...")
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True, help="Runs a case.")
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
@click.option(
    "--json",
    "json_path",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also write the medians and every run to this file.",
)
def main(
    cases: Sequence[str], runs: int, gib: int, valkey_server: str | None, json_path: Path | None
) -> None:
    """Measure ctxmem beside Mooncake Store, Valkey and the machine's limits, on loopback.

    Run it on an idle machine. It exits 1 if a case fails, and 0 if a target is merely missed.
    """
    cases = list(dict.fromkeys(cases or CASES))
    _require_peers(cases, valkey_server)
    if json_path and not json_path.parent.is_dir():
        raise click.BadParameter(f"there is no directory {json_path.parent}", param_hint="--json")
    isolation.require_namespaces()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers end too

    cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    samples = _sample(cases, runs, gib, valkey_server or "")
    medians = {
        case: {name: statistics.median(run[name] for run in taken) for name in taken[0]}
        for case, taken in samples.items()
    }
    click.echo(f"\n{report.figures_table(medians)}\n\n{report.targets_table(medians)}")
    click.echo(f"Median of {runs}, {gib} GiB working set, {cores} cores, load {load:.1f} at start.")
    if json_path:
        setup = {"working_set_gib": gib, "cores": cores, "load": load}
        json_path.write_text(json.dumps({**setup, "medians": medians, "runs": samples}, indent=1))
    if failed := [case for case in cases if case not in samples]:
        sys.exit(f"Failed: {', '.join(failed)}.")


def _require_peers(cases: Sequence[str], valkey_server: str | None) -> None:
    if any(case.startswith("mooncake") for case in cases) and not mooncake.find_package():
        raise click.ClickException("Mooncake is missing: pip install -r bench/requirements.txt")
    if "valkey" in cases and not valkey_server:
        raise click.ClickException(
            "Valkey is missing: micromamba create -y -p .tools/valkey -c conda-forge valkey-server"
        )


def _sample(
    cases: Sequence[str], runs: int, gib: int, valkey_server: str
) -> dict[str, list[Figures]]:
    """Interleaves the runs, so that a slow spell falls on all alike. Omits cases that fail."""
    samples: dict[str, list[Figures]] = {case: [] for case in cases}
    for run in range(runs):
        for case in list(samples):
            if run and case in MEMORY_CASES:  # these do not depend on timing
                continue
            click.echo(f"run {run + 1} of {runs}: {case} ", nl=False, err=True)
            start, arguments = time.monotonic(), [case, str(gib), valkey_server]
            try:
                figures = isolation.run_isolated(
                    "bench.dram.cases", arguments, SECONDS_PER_GIB * gib
                )
            except MeasurementError as error:
                click.echo(f"failed: {error}", err=True)
                del samples[case]
            else:
                click.echo(f"({time.monotonic() - start:.0f} s)", err=True)
                samples[case].append(figures)
    return samples


if __name__ == "__main__":
    main()
