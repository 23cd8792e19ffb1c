"""`ctxmem record`: a trace of an endpoint's own traffic."""

import asyncio
import json
from pathlib import Path

import click

from ctxmem import logs
from ctxmem.addresses import format_address, parse_address
from ctxmem.cli import quantities
from ctxmem.cli.options import json_option


@click.command(context_settings={"show_default": True})
@click.argument("folder", type=click.Path(file_okay=False, resolve_path=True, path_type=Path))
@click.option(
    "--engine", metavar="URL", type=quantities.url, required=True, help="The endpoint to front."
)
@click.option("--listen", metavar="HOST:PORT", default="127.0.0.1:7400", help="Port 0 picks one.")
@click.option(
    "--block-tokens", type=click.IntRange(1, 2**20), default=64, help="The tokens under one hash."
)
@click.option(
    "--estimate-tokens",
    is_flag=True,
    help="Take four bytes as a token, and spare the endpoint's /tokenize.",
)
@json_option
def record(
    folder: Path, engine: str, listen: str, block_tokens: int, estimate_tokens: bool, as_json: bool
) -> None:
    """Pass an engine's OpenAI and Anthropic traffic through, and write its trace into FOLDER.

    The trace has times, token counts, sessions, stop reasons and keyed hashes, and no text. It
    needs no node. Ctrl-C ends it.
    """
    from ctxmem.workload.capture import recorder

    host, port = parse_address(listen)
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.glob("*.json")):
        raise click.ClickException(f"{folder} holds a trace already; name another folder")
    logs.start(for_journal=False)

    def ready(port: int) -> None:
        click.echo(f"ctxmem recording on http://{format_address(host, port)}", err=as_json)

    work = recorder.record(engine, (host, port), folder, block_tokens, estimate_tokens, ready)
    counts = asyncio.run(work)
    if as_json:
        return click.echo(json.dumps(counts, indent=2))
    click.echo(f"Recorded {counts['requests']:,} requests of {counts['sessions']:,} sessions.")
    for cause, count in counts["left_out"].items():
        click.echo(f"Left out {count:,}, since {cause}.")
    if miscounted := counts.get("miscounted"):
        click.echo(f"Warning: {miscounted:,} prompts are not as long as the engine says they are.")
