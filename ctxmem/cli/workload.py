"""The options, trace loading and report printing that `replay` and `plan` share."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ctxmem.cli import quantities
from ctxmem.cli.options import option_group
from ctxmem.cli.output import print_table
from ctxmem.cli.progress import progress
from ctxmem.text import printable
from ctxmem.workload.replay.simulation import POLICIES, Bandwidths
from ctxmem.workload.tables import Table
from ctxmem.workload.traces import files, generator, schedule
from ctxmem.workload.traces.trace import Recording, Trace

Options = Mapping[str, Any]

MAX_SIMULATED_BLOCKS = 2**30
BLOCKS = click.IntRange(0, MAX_SIMULATED_BLOCKS)
TRACE_PATH = click.Path(exists=True, path_type=Path)
OUTPUT_PATH = click.Path(dir_okay=False, writable=True, path_type=Path)
TRACE_OPTIONS = (
    *("sessions", "turns", "seed", "lanes", "max_gap", "block_tokens"),
    *("policy", "hints", "engines", "hbm", "hbm_blocks", "routing"),
)

_TEXT_WIDTH = 100

workload_options = option_group(
    click.option("--generate", is_flag=True, help="Make up a load of coding agents as the trace."),
    click.option(
        "--sessions",
        type=click.IntRange(1, 10**6),
        help=f"Play only this many.  [default: all, or {generator.SESSIONS} generated]",
    ),
    click.option("--turns", type=click.IntRange(1), help="Play only so many of each session's."),
    click.option(
        "--seed",
        type=click.IntRange(0, 2**32),
        default=0,
        help="Seeds all that is drawn at random.",
    ),
    click.option(
        "--lanes",
        type=click.IntRange(1, 4096),
        default=schedule.LANES,
        help="How many of a weka trace's sessions run at once, and how many live turns.",
    ),
    click.option(
        "--max-gap",
        type=quantities.between(0.001, math.inf),
        default=schedule.MAX_GAP_SECONDS,
        help="Seconds at which a weka session's pauses are capped; inf keeps them.",
    ),
    click.option(
        "--block-tokens",
        type=click.IntRange(1, 2**20),
        help="The tokens that one of the trace's ids stands for.  [default: the format's]",
    ),
    click.option(
        "--policy",
        type=click.Choice(POLICIES),
        default=POLICIES[0],
        help="The eviction policy of a simulated node.",
    ),
    click.option("--packed", is_flag=True, help="Simulate a packed namespace."),
    click.option("--hints", is_flag=True, help="Tell the node why each turn ended."),
    click.option(
        "--engines", type=click.IntRange(1, 1024), default=1, help="Engines in front of the node."
    ),
    click.option("--hbm", type=quantities.size, help="Each engine's prefix cache, over its GPUs."),
    click.option("--hbm-blocks", type=BLOCKS, default=0, help="The same, in the trace's blocks."),
    click.option(
        "--routing",
        type=click.Choice(["sticky", "random"]),
        default="sticky",
        help="Whether a session stays on one engine.",
    ),
    click.option(
        "--link-bandwidth",
        type=quantities.rate,
        default="25GB/s",
        help="From the node to an engine, for modelled loads.",
    ),
    click.option(
        "--flash-bandwidth",
        type=quantities.rate,
        default="7GB/s",
        help="The rate of all the node's drives together, for modelled loads.",
    ),
)


def refuse(names: Sequence[str], reason: str) -> None:
    """Raises UsageError if any of these options was given, since it would have no effect."""
    context = click.get_current_context()
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if parameter.name in names and source is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{parameter.opts[0]} {reason}")


def bandwidths_from(options: Options) -> Bandwidths:
    return Bandwidths(options["link_bandwidth"], options["flash_bandwidth"])


def read_recording(paths: Sequence[Path], block_tokens: int | None) -> Recording:
    found = files.trace_files(paths)
    with progress("Reading", sum(file.stat().st_size for file in found)) as advance:
        recording = files.read_trace(found, block_tokens, advance)
    for warning in recording.warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)
    return recording


def load_trace(paths: Sequence[Path], options: Options) -> tuple[Trace, str]:
    """Returns the trace, and a name for it in reports."""
    if bool(paths) == options["generate"]:
        raise click.UsageError("give either a trace's path or --generate")
    if paths:
        source = ", ".join(map(click.format_filename, paths))
        recording = read_recording(paths, options["block_tokens"])
    else:
        source = f"Coding agents, seed {options['seed']}"
        recording = generator.generate(
            options["sessions"] or generator.SESSIONS,
            options["seed"],
            options["block_tokens"] or generator.BLOCK_TOKENS,
        )
    trace = schedule.schedule(
        recording, options["lanes"], options["max_gap"], options["sessions"], options["turns"]
    )
    if not trace.timed:
        click.echo("Warning: the trace has no times, so requests come a second apart.", err=True)
    if options["hints"] and not trace.hint.any():
        click.echo("Warning: the trace does not say why its turns end, so no hints.", err=True)
    tokens_per_id = trace.input_tokens.sum() / trace.blocks.sum()
    if not 0.6 < tokens_per_id / trace.block_tokens < 1.5:
        click.echo(
            f"Warning: the trace has {tokens_per_id:.0f} input tokens for each id, but an id "
            f"counts as {trace.block_tokens}. If that is wrong, give --block-tokens.",
            err=True,
        )
    return trace, source


def check_folders(**outputs: Path | None) -> None:
    """Checks that each output's folder exists, so that a long run does not fail at its end."""
    for option, file in outputs.items():
        if file and not file.parent.is_dir():
            raise click.UsageError(f"--{option}: there is no folder {file.parent}")


def print_report(introduction: Sequence[str], tables: Sequence[Table]) -> None:
    for paragraph in introduction:
        _print_paragraph(paragraph)
    for table in tables:
        print_table(table.headings[:1], table.headings[1:], table.rows)
        if table.note:
            _print_paragraph(table.note, indent="  ")


def _print_paragraph(text: str, indent: str = "") -> None:
    text = printable(text)
    click.echo(textwrap.fill(text, _TEXT_WIDTH, initial_indent=indent, subsequent_indent=indent))
