"""`ctxmem replay --engine`: a trace through a real engine."""

import asyncio
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from ctxmem.cli import quantities, workload
from ctxmem.cli.options import option_group
from ctxmem.cli.progress import progress
from ctxmem.workload.engine import report
from ctxmem.workload.engine.prompts import Prompts
from ctxmem.workload.engine.runs import Run
from ctxmem.workload.provenance import provenance

ENGINE_ONLY = ("length_scale", "vocabulary", "page_tokens", "timeout", "out")

engine_options = option_group(
    click.option("--engine", metavar="URL", type=quantities.url, help="A vLLM or SGLang server."),
    click.option(
        "--length-scale",
        type=quantities.between(0.0001, 16),
        default=1.0,
        help="Multiplies the lengths of the engine's prompts and answers.",
    ),
    click.option(
        "--vocabulary",
        type=click.IntRange(100, 2**31),
        default=30_000,
        help="The prompts' token ids lie below this.",
    ),
    click.option(
        "--page-tokens",
        type=click.IntRange(1),
        default=16,
        help="The engine's block size, for the floor of what it recomputes.",
    ),
    click.option(
        "--timeout",
        metavar="TIME",
        type=quantities.duration,
        default="10m",
        help="After which the engine's answer counts as failed.",
    ),
    click.option("--out", type=workload.OUTPUT_PATH, help="Save the run, for `ctxmem compare`."),
)


def replay_on_engine(
    paths: Sequence[Path], options: workload.Options, html: Path | None, as_json: bool
) -> None:
    from ctxmem.workload.engine.player import Player, Target

    out, time_scale = options["out"], options["time_scale"]
    trace, source = workload.load_trace(paths, options)
    prompts = Prompts(trace, options["length_scale"], options["vocabulary"], options["seed"])
    target = Target(
        options["engine"], options["model"], options["timeout"], time_scale, options["hints"]
    )
    fingerprint = prompts.fingerprint()  # works out the lengths before the clock starts
    with progress("Replaying", len(trace)) as advance:
        player = Player(prompts, target, advance)
        asyncio.run(player.run())
    run = Run(
        label=click.format_filename(out.stem) if out else "this run",
        model=player.model,
        source=source,
        workload=fingerprint,
        length_scale=prompts.length_scale,
        time_scale=time_scale,
        page_tokens=options["page_tokens"],
        price_per_hour=options["engine_price"],
        planned_requests=len(trace),
        wall_seconds=player.wall_seconds,
        answers=player.answers,
        provenance=provenance(options["hardware"], [player.engine]),
    )
    saved = run.model_dump_json(indent=1)
    try:
        if out:
            out.write_text(saved, "utf-8")
    finally:
        click.echo(saved) if as_json else show([run])
    if html:
        html.write_text(report.render([run]), "utf-8")
    if player.interrupted:
        sys.exit(130)
    if not run.whole:
        unanswered = run.planned_requests - run.summary.answered
        raise click.ClickException(f"{unanswered:,} of {len(trace):,} requests have no answer")


def show(runs: Sequence[Run]) -> None:
    workload.print_report(report.introduction(runs), [report.table(runs)])
