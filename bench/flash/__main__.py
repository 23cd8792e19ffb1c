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
from bench.flash import costs, projection, report
from bench.flash.cases import CASES, IN_MEMORY, KEEP_THEIR_FILES, RUN_ONCE
from bench.flash.rig import Rig
from ctxmem.workload.speed import MIB, Stats

# The timeout for each MiB of DRAM, and the least one. They only end a case that hangs.
SECONDS_PER_MIB, LEAST_SECONDS = 1, 900
SEGMENTS_A_SECOND = 250  # at the least, when an index is rebuilt


@click.command(epilog=f"Cases: {', '.join(CASES)}. The rates' targets need cpu and fio.")
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)), metavar="[CASE]...")
@command.runs_option
@command.dir_option("A directory on the disk to measure, with 20 GB free.")
@click.option(
    "--dram-mib",
    type=click.IntRange(128),
    default=512,
    show_default=True,
    help="The node's DRAM. The working set is five times that, and is held in memory too.",
)
@click.option(
    "--segments",
    type=click.IntRange(1000),
    default=Rig.many_segments,
    show_default=True,
    help="For many-segments. Each takes 13 KiB in /dev/shm, and the case's puts 7 GB more.",
)
@command.json_option("Also write the medians and every run to this file.")
def main(
    cases: Sequence[str],
    runs: int,
    parent: str,
    dram_mib: int,
    segments: int,
    json_path: Path | None,
) -> None:
    """Measure the flash tier on real KV, beside fio and Mooncake's SSD offload on the same disk.

    Run it on an idle machine. It exits 1 if a case fails, and 0 if a target is merely missed.
    """
    cases = list(dict.fromkeys(cases or CASES))
    if "fio" in cases and not shutil.which("fio"):
        raise click.ClickException("fio is missing: apt install fio")
    if not shutil.which("cc") and {"gil-control", *costs.CASES} & set(cases):
        raise click.ClickException("a C compiler is missing: apt install gcc")
    needed = segments * (13 << 10) + 7e9
    if "many-segments" in cases and shutil.disk_usage("/dev/shm").free < needed:
        raise click.ClickException(f"many-segments needs {needed / 1e9:.0f} GB in /dev/shm")
    cores, load = command.prepare(cases, json_path)
    kv.real_kv()  # fetch the model now, since the cases have no network

    with tempfile.TemporaryDirectory(prefix="ctxmem-bench-", dir=parent) as directory:
        rig = Rig(Path(directory), dram_mib * MIB, many_segments=segments)
        samples = command.sample(cases, runs, RUN_ONCE, lambda case: _measure(case, rig))
    medians = command.medians(samples)
    for part in (report.figures_table, report.notes, projection.table, report.targets_table):
        if text := part(medians):
            click.echo(f"\n{text}")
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
    if case in IN_MEMORY:
        directory = Path(tempfile.mkdtemp(prefix="ctxmem-bench-", dir="/dev/shm"))
    directory.mkdir(exist_ok=True)
    arguments = [case, str(directory), str(dram_mib), str(rig.many_segments)]
    seconds = max(LEAST_SECONDS, SECONDS_PER_MIB * dram_mib)
    if case in IN_MEMORY:
        seconds += rig.many_segments // SEGMENTS_A_SECOND
    try:
        return isolation.run_isolated("bench.flash.cases", arguments, seconds)
    finally:
        if case not in KEEP_THEIR_FILES:
            shutil.rmtree(directory)
        os.sync()  # so that deleting the files does not slow the next case


if __name__ == "__main__":
    main()
