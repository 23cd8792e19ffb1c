"""`ctxmem compare`: runs through an engine, side by side."""

import json
from collections.abc import Sequence
from pathlib import Path

import click

from ctxmem.cli import workload
from ctxmem.cli.options import json_option
from ctxmem.cli.replay_engine import show
from ctxmem.workload.engine import report
from ctxmem.workload.engine.runs import read_run


@click.command()
@click.argument(
    "files", metavar="RUN.json...", nargs=-1, type=click.Path(dir_okay=False, path_type=Path)
)
@click.option("--html", type=workload.OUTPUT_PATH, help="Also write a report with a plot.")
@json_option
def compare(files: Sequence[Path], html: Path | None, as_json: bool) -> None:
    """Put runs of `ctxmem replay --engine` side by side, each with its ratios to the first."""
    if len(files) < 2:
        raise click.UsageError("give two runs or more")
    workload.check_folders(html=html)
    runs = [read_run(file) for file in files]
    distinct = len({file.stem for file in files}) == len(files)
    for run, file in zip(runs, files, strict=True):
        run.label = click.format_filename(file.stem if distinct else file)
    if as_json:
        rows = [
            {"label": run.label, **run.summary.model_dump(), "ratios": report.ratios(run, runs[0])}
            for run in runs
        ]
        click.echo(json.dumps({"runs": rows}, indent=2))
    else:
        show(runs)
    if html:
        html.write_text(report.render(runs), "utf-8")
