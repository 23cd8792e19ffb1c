"""What the benchmarks' commands share: options, checks before a run, and repeated runs."""

from __future__ import annotations

import os
import signal
import statistics
import time
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any

import click

from bench import isolation
from bench.stores import mooncake
from ctxmem.workload.speed import MeasurementError, Stats

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
Samples = dict[str, list[Stats]]

runs_option = click.option(
    "--runs", type=click.IntRange(1), default=3, show_default=True, help="Runs a case."
)


def dir_option(help_text: str) -> Decorator:
    kind = click.Path(exists=True, file_okay=False, writable=True, resolve_path=True)
    return click.option(
        "--dir", "parent", type=kind, default="/var/tmp", show_default=True, help=help_text
    )


def json_option(help_text: str) -> Decorator:
    kind = click.Path(dir_okay=False, writable=True, path_type=Path)
    return click.option("--json", "json_path", type=kind, help=help_text)


def prepare(cases: Sequence[str], json_path: Path | None) -> tuple[int, float]:
    """Checks now what would otherwise fail minutes later. Returns the core count and the load."""
    if any(case.startswith("mooncake") for case in cases) and not mooncake.find_package():
        raise click.ClickException("Mooncake is missing: pip install -r bench/requirements.txt")
    if json_path and not json_path.parent.is_dir():
        raise click.BadParameter(f"there is no directory {json_path.parent}", param_hint="--json")
    isolation.require_namespaces()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers end too
    return len(os.sched_getaffinity(0)), os.getloadavg()[0]


def sample(
    cases: Sequence[str], runs: int, once: Container[str], measure: Callable[[str], Stats]
) -> Samples:
    """Runs the cases interleaved, so that noise affects all alike. Omits cases that fail."""
    samples: Samples = {case: [] for case in cases}
    for run in range(runs):
        for case in [case for case in samples if not (run and case in once)]:
            click.echo(f"run {run + 1} of {runs}: {case} ", nl=False, err=True)
            start = time.monotonic()
            try:
                samples[case].append(measure(case))
            except MeasurementError as error:
                click.echo(f"failed: {error}", err=True)
                del samples[case]
            else:
                click.echo(f"({time.monotonic() - start:.0f} s)", err=True)
    return samples


def medians(samples: Samples) -> dict[str, Stats]:
    return {
        case: {name: statistics.median(run[name] for run in taken) for name in taken[0]}
        for case, taken in samples.items()
    }
