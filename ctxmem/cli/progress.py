"""Progress reports for long commands."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import click
from rich.console import Console
from rich.progress import Progress

_LOG_EVERY_SECONDS = 10


@contextlib.contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Reports progress on stderr: as a bar on a terminal, or else as an occasional line."""
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(label, total=total)
            yield lambda steps: bar.advance(task, steps)
        return
    done, logged = 0, time.monotonic()

    def advance(steps: int) -> None:
        nonlocal done, logged
        done += steps
        if time.monotonic() - logged >= _LOG_EVERY_SECONDS:
            logged = time.monotonic()
            click.echo(f"{label}: {done:,}" + (f" of {total:,}" if total else ""), err=True)

    click.echo(label, err=True)
    yield advance
