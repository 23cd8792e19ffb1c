"""`ctxmem session`: tell the node what a conversation will do next."""

import json
from typing import Any

import click
from google.protobuf.message import Message

from ctxmem.cli.options import json_option, node_option
from ctxmem.cli.output import as_plain
from ctxmem.cli.quantities import duration
from ctxmem.cli.remote import call, warn_of
from ctxmem.types.sessions import HINTS
from ctxmem.v1 import control_pb2 as pb


def _name(text: str) -> str:
    if text.encode(errors="ignore").decode() != text:
        raise click.BadParameter("it must be UTF-8 text")
    return text


def _ask(node: str, method: str, request: Message, reply: type[Message]) -> Any:
    answer: Any = call(node, method, request, reply)
    warn_of(answer.missed)
    return answer


def _report(reply: Message, as_json: bool, sentence: str) -> None:
    click.echo(json.dumps(as_plain(reply), indent=2) if as_json else sentence)


_name_argument = click.argument("name", type=_name)


@click.group()
def session() -> None:
    """Act on the blocks that were first put with a session."""


@session.command()
@node_option
@_name_argument
@click.option("--for", "seconds", metavar="TIME", type=duration, required=True, help="Up to 24h.")
@json_option
def pin(node: str, name: str, seconds: float, as_json: bool) -> None:
    """Keep them, their ancestors and the session's later blocks."""
    reply = _ask(node, "Pin", pb.PinRequest(session=name, seconds=seconds), pb.PinResponse)
    if not reply.pinned:
        raise click.ClickException("not pinned: that would exceed the node's pin_quota")
    _report(reply, as_json, f"Pinned {reply.blocks:,} blocks.")


@session.command()
@node_option
@_name_argument
@json_option
def prefetch(node: str, name: str, as_json: bool) -> None:
    """Start loading them and their ancestors into DRAM."""
    reply = _ask(node, "Prefetch", pb.PrefetchRequest(session=name), pb.PrefetchResponse)
    _report(reply, as_json, f"Loading {reply.blocks:,} blocks.")


@session.command()
@node_option
@_name_argument
@json_option
def demote(node: str, name: str, as_json: bool) -> None:
    """End the pin, and make them the first to leave DRAM."""
    reply = _ask(node, "Demote", pb.DemoteRequest(session=name), pb.DemoteResponse)
    _report(reply, as_json, f"Demoted {reply.blocks:,} blocks.")


@session.command()
@node_option
@_name_argument
@json_option
def release(node: str, name: str, as_json: bool) -> None:
    """End the pin, and make them the first to leave every tier."""
    reply = _ask(node, "Release", pb.ReleaseRequest(session=name), pb.ReleaseResponse)
    _report(reply, as_json, f"Released {reply.blocks:,} blocks.")


@session.command()
@node_option
@_name_argument
@click.argument("why", type=click.Choice(list(HINTS)))
def hint(node: str, name: str, why: str) -> None:
    """Say why the turn has ended: for a tool call, or to wait for a person."""
    _ask(node, "Hint", pb.HintRequest(session=name, reason=why.upper()), pb.HintResponse)
