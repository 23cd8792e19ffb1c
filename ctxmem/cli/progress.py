"""Progress reports for long commands."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator

import click
from rich.console import Console
from rich.progress import Progress

from ctxmem.workload.tables import duration

_LOG_EVERY_SECONDS = 10


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Reports progress and the time left on stderr: as a bar, or without a terminal as lines."""
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(label, total=total)
            yield lambda steps: bar.advance(task, steps)
        return
    done, started = 0, (logged := time.monotonic())

    def advance(steps: int) -> None:
        nonlocal done, logged
        done += steps
        if 0 < done < total and (now := time.monotonic()) - logged >= _LOG_EVERY_SECONDS:
            logged, left = now, math.ceil((now - started) * (total - done) / done)
            click.echo(f"{label}: {done / total:.0%}, about {duration(left)} left", err=True)

    click.echo(label, err=True)
    yield advance
