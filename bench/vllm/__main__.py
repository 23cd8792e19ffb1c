"""`python -m bench.vllm`"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

from bench import command, isolation
from bench.vllm import report
from bench.vllm.cases import BASELINE, CASES
from bench.vllm.measure import BLOCK_TOKENS, HIT_ROUNDS
from ctxmem.workload.speed import MeasurementError
from tests.engines.support import MODEL, engine_env
from tests.engines.vllm.harness import download

SECONDS_PER_CASE = 900  # only ends a run that hangs


@click.command(epilog=f"Cases: {', '.join(CASES)}. {BASELINE} always runs.")
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)), metavar="[CASE]...")
@click.option(
    "--prompts", type=click.IntRange(1, 12), default=5, show_default=True, help="Prompts a case."
)
@click.option(
    "--blocks",
    type=click.IntRange(1, 24),
    default=8,
    show_default=True,
    help=f"A prompt's length, in blocks of {BLOCK_TOKENS} tokens.",
)
@command.dir_option("A directory on the disk to measure.")
@command.json_option("Also write the medians to this file.")
def main(
    cases: Sequence[str], prompts: int, blocks: int, parent: str, json_path: Path | None
) -> None:
    """Measure vLLM's time to first token on the CPU: cold, from DRAM and from flash.

    Run it on an idle machine. It exits 1 if an engine fails, misses or gives a wrong token, and 0
    if a target is merely missed.
    """
    cases = list(dict.fromkeys([BASELINE, *(cases or CASES)]))
    cores, load = command.prepare(cases, json_path)
    engine_env("vllm")  # the measurement has no network
    model = download(MODEL)
    click.echo(f"Measuring {', '.join(cases)}; all of them take minutes.", err=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        arguments = [folder, model, str(blocks), str(prompts), *cases]
        try:
            figures = isolation.run_isolated(
                "bench.vllm.measure", arguments, SECONDS_PER_CASE * len(cases)
            )
        except MeasurementError as error:
            raise click.ClickException(str(error)) from None

    click.echo(f"\n{report.figures_table(cases, figures)}\n")
    click.echo(f"{report.targets_table(cases, figures)}\n")
    click.echo(
        f"{MODEL} in bfloat16 on one thread, {blocks * BLOCK_TOKENS + 1:,} tokens a prompt. "
        f"Medians ± median deviations of {prompts} cold and {prompts * HIT_ROUNDS} hits; "
        f"{cores} cores, load {load:.1f} at start."
    )
    if json_path:
        setup = {"blocks": blocks, "prompts": prompts, "cores": cores, "load": load}
        json_path.write_text(json.dumps({**setup, "median_ms": figures}, indent=1))


if __name__ == "__main__":
    main()
