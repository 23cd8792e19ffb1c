"""`ctxmem explain`: why a session's turns did not hit."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ctxmem.cli import quantities, sizing, workload
from ctxmem.cli.options import json_option, node_option
from ctxmem.cli.remote import WALK_SECONDS, call, warn_of
from ctxmem.text import printable
from ctxmem.v1 import control_pb2 as pb
from ctxmem.workload.explain import live, recorded
from ctxmem.workload.explain.turns import Explained
from ctxmem.workload.replay.outcome import Setup
from ctxmem.workload.replay.simulation import simulate
from ctxmem.workload.traces import schedule


@click.command(context_settings={"show_default": True})
@click.argument("paths", metavar="[TRACE]...", nargs=-1, type=workload.TRACE_PATH)
@click.option("--session", metavar="NAME", help="By default, the trace's that lost the most.")
@node_option
@click.option("--tenant", metavar="NAME", default="", help="Whose session, for the admin.")
@click.option(
    "--dram", type=quantities.size, help="Take a trace's hits from a simulated node of this size."
)
@click.option("--model", help="For --dram, the model's config.json, folder or hub name.")
@sizing.model_options
@click.option(
    "--capacity-blocks",
    type=click.IntRange(1, workload.MAX_SIMULATED_BLOCKS),
    help="As --dram, in the trace's blocks.",
)
@click.option("--ttl", metavar="TIME", type=quantities.duration, help="A trace's blocks' lifetime.")
@json_option
def explain(
    paths: Sequence[Path],
    session: str | None,
    node: str,
    tenant: str,
    as_json: bool,
    **options: Any,
) -> None:
    """Show turn by turn how much of a session's prefix hit, and why the rest did not.

    The session is one of a TRACE, or without one, a session that the nodes have lately served.
    """
    if paths:
        workload.refuse(["node", "tenant"], "is for a live session, not for a trace")
        session, turns = _recorded(paths, session, options)
    elif session:
        workload.refuse(list(options), "is for a trace; a node has its own")
        turns = _live(node, session, tenant)
    else:
        raise click.UsageError("give a trace's path, or --session for a live one")
    if as_json:
        return click.echo(
            json.dumps({"session": session, "turns": list(map(vars, turns))}, indent=2)
        )
    hit, blocks = sum(turn.hit_blocks for turn in turns), sum(turn.blocks for turn in turns)
    click.echo(f"Session {printable(session)}: {hit:,} of {blocks:,} blocks hit\n")
    click.echo(f"{'Turn':>5}{'At, s':>10}{'Blocks':>9}{'Hit':>9}  The rest")
    for number, turn in enumerate(turns, 1):
        figures = f"{number:5}{turn.seconds:10,.1f}{turn.blocks:9,}{turn.hit_blocks:9,}"
        click.echo(f"{figures}  {printable(turn.why)}")


def _recorded(
    paths: Sequence[Path], name: str | None, options: workload.Options
) -> tuple[str, list[Explained]]:
    shape = sizing.optional_model(options)
    trace = schedule.schedule(workload.read_recording(paths, None), max_gap=float("inf"))
    if name is not None and name not in trace.session_names:
        raise click.UsageError(
            f"the trace has no such session; its first is {trace.session_names[0]!r}"
        )
    block = sizing.BlockBytes.of(shape, trace.block_tokens, options) if shape else None
    capacity = sizing.dram_blocks(options, block)
    simulated = simulate(trace, Setup(capacity)).hits if capacity else None
    number = (
        recorded.worst_session(trace, simulated)
        if name is None
        else trace.session_names.index(name)
    )
    turns = recorded.explain(trace, number, simulated, options["ttl"])
    return trace.session_names[number], list(turns)


def _live(node: str, session: str, tenant: str) -> list[Explained]:
    def ask(request: pb.ListTurnsRequest) -> pb.ListTurnsResponse:
        return call(node, "ListTurns", request, pb.ListTurnsResponse, WALK_SECONDS)

    try:
        request = pb.ListTurnsRequest(session=session, tenant=tenant)
    except ValueError as error:
        raise click.UsageError("names must be UTF-8 text") from error
    own = ask(request)
    warn_of(own.missed)
    if not own.turns:
        raise click.ClickException(
            "no node remembers a lookup of that session; its puts must name it, "
            "as vLLM's do with ctxmem_session in kv_transfer_params"
            + ("" if tenant else ". With the admin token, name its tenant with --tenant")
        )
    views = ask(pb.ListTurnsRequest(ends=[turn.end for turn in own.turns], tenant=tenant))
    return list(live.explain(own.turns, views.turns))
