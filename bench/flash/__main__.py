"""`python -m bench.flash`"""

from __future__ import annotations

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

from bench import command, isolation, kv
from bench.flash import report
from bench.flash.cases import CASES, KEEP_THEIR_FILES, RUN_ONCE
from bench.flash.rig import Rig
from ctxmem.workload.speed import MIB, Stats

SECONDS_PER_MIB = 1  # a timeout per MiB of DRAM, only to end a case that hangs


@click.command(epilog=f"Cases: {', '.join(CASES)}. The rates' targets need cpu and fio.")
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)), metavar="[CASE]...")
@command.runs_option
@command.dir_option("A directory on the disk to measure, with 20 GB free.")
@click.option(
    "--dram-mib",
    type=click.IntRange(256),
    default=512,
    show_default=True,
    help="The node's DRAM. The working set is five times that, and is held in memory too.",
)
@command.json_option("Also write the medians and every run to this file.")
def main(
    cases: Sequence[str], runs: int, parent: str, dram_mib: int, json_path: Path | None
) -> None:
    """Measure the flash tier on real KV, beside fio and Mooncake's SSD offload on the same disk.

    Run it on an idle machine. It exits 1 if a case fails, and 0 if a target is merely missed.
    """
    cases = list(dict.fromkeys(cases or CASES))
    if "fio" in cases and not shutil.which("fio"):
        raise click.ClickException("fio is missing: apt install fio")
    cores, load = command.prepare(cases, json_path)
    kv.real_kv()  # fetch the model now, since the cases have no network

    with tempfile.TemporaryDirectory(prefix="ctxmem-bench-", dir=parent) as directory:
        rig = Rig(Path(directory), dram_mib * MIB)
        samples = command.sample(cases, runs, RUN_ONCE, lambda case: _measure(case, rig))
    medians = command.medians(samples)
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


def _measure(case: str, rig: Rig) -> Stats:
    directory, dram_mib = rig.directory / case, rig.dram // MIB
    directory.mkdir(exist_ok=True)
    arguments = [case, str(directory), str(dram_mib)]
    try:
        return isolation.run_isolated("bench.flash.cases", arguments, SECONDS_PER_MIB * dram_mib)
    finally:
        if case not in KEEP_THEIR_FILES:
            shutil.rmtree(directory)
        os.sync()  # so that deleting the files does not slow the next case


if __name__ == "__main__":
    main()
