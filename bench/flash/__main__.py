"""`python -m bench.flash`"""

from __future__ import annotations

import json
import os
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import click

from bench import isolation, kv
from bench.flash import report
from bench.flash.cases import CASES, KEEP_THEIR_FILES, RUN_ONCE
from bench.flash.rig import Rig
from bench.stores import mooncake
from ctxmem.workload.speed import MIB, Figures, MeasurementError

SECONDS_PER_MIB = 1  # of DRAM; only ends a case that hangs


@click.command(epilog=f"Cases: {', '.join(CASES)}. The rates' targets need cpu and fio.")
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)), metavar="[CASE]...")
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True, help="Runs a case.")
@click.option(
    "--dir",
    "parent",
    type=click.Path(exists=True, file_okay=False, writable=True, resolve_path=True),
    default="/var/tmp",
    show_default=True,
    help="A directory on the disk to measure, with 20 GB free.",
)
@click.option(
    "--dram-mib",
    type=click.IntRange(256),
    default=512,
    show_default=True,
    help="The node's DRAM. The working set is five times that, and is held in memory too.",
)
@click.option(
    "--json",
    "json_path",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also write the medians and every run to this file.",
)
def main(
    cases: Sequence[str], runs: int, parent: str, dram_mib: int, json_path: Path | None
) -> None:
    """Measure the flash tier on real KV, beside fio and Mooncake's SSD offload on the same disk.

    Run it on an idle machine. It exits 1 if a case fails, and 0 if a target is merely missed.
    """
    cases = list(dict.fromkeys(cases or CASES))
    if "fio" in cases and not shutil.which("fio"):
        raise click.ClickException("fio is missing: apt install fio")
    if "mooncake" in cases and not mooncake.find_package():
        raise click.ClickException("Mooncake is missing: pip install -r bench/requirements.txt")
    if json_path and not json_path.parent.is_dir():
        raise click.BadParameter(f"there is no directory {json_path.parent}", param_hint="--json")
    isolation.require_namespaces()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers end too
    cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    kv.real_kv()  # the cases have no network to fetch the model over

    with tempfile.TemporaryDirectory(prefix="ctxmem-bench-", dir=parent) as directory:
        rig = Rig(Path(directory), dram_mib * MIB)
        samples = _sample(cases, runs, rig)
    medians = {
        case: {name: statistics.median(run[name] for run in taken) for name in taken[0]}
        for case, taken in samples.items()
    }
    for part in (report.figures_table, report.notes, report.targets_table):
        click.echo(f"\n{part(medians)}")
    click.echo(
        f"\nMedian of {runs}, in uncompressed bytes, {dram_mib} MiB of DRAM, "
        f"{rig.working_set / 1e9:.2f} GB working set, {cores} cores, load {load:.1f} at start."
    )
    if json_path:
        setup = {"dram_mib": dram_mib, "cores": cores, "load": load}
        json_path.write_text(json.dumps({**setup, "medians": medians, "runs": samples}, indent=1))
    if failed := [case for case in cases if case not in samples]:
        sys.exit(f"Failed: {', '.join(failed)}.")


def _sample(cases: Sequence[str], runs: int, rig: Rig) -> dict[str, list[Figures]]:
    """Interleaves the runs, so that a slow spell falls on all alike. Omits cases that fail."""
    samples: dict[str, list[Figures]] = {case: [] for case in cases}
    dram_mib = rig.dram // MIB
    for run in range(runs):
        for case in [case for case in samples if not (run and case in RUN_ONCE)]:
            click.echo(f"run {run + 1} of {runs}: {case} ", nl=False, err=True)
            start, directory = time.monotonic(), rig.directory / case
            directory.mkdir(exist_ok=True)
            arguments = [case, str(directory), str(dram_mib)]
            try:
                figures = isolation.run_isolated(
                    "bench.flash.cases", arguments, SECONDS_PER_MIB * dram_mib
                )
            except MeasurementError as error:
                click.echo(f"failed: {error}", err=True)
                del samples[case]
            else:
                click.echo(f"({time.monotonic() - start:.0f} s)", err=True)
                samples[case].append(figures)
            if case not in KEEP_THEIR_FILES:
                shutil.rmtree(directory)
            os.sync()  # so that freeing the files does not fall on the next case
    return samples


if __name__ == "__main__":
    main()
