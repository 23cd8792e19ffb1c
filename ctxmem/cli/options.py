"""Options that several commands share."""

from collections.abc import Callable, Mapping

import click

from ctxmem.addresses import DEFAULT_ADDRESS
from ctxmem.v1 import control_pb2 as pb

_SELECTORS = {
    "session": "The blocks that were first put with this session.",
    "salt": "The blocks whose keys were made with this salt.",
    "model": "The blocks of this model, named whole, as in org/name@revision.",
    "tenant": "All of a tenant's blocks; there is one, named default.",
}


def _at_most_once(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> str | None:
    """Click would keep the last, and a purge would pass over the others without a word."""
    if len(values) > 1:
        raise click.BadParameter("give it only once")
    return values[0] if values else None


node_option = click.option(
    "--node",
    metavar="HOST:PORT",
    default=[DEFAULT_ADDRESS],
    show_default=True,
    multiple=True,
    callback=_at_most_once,
    help="The node's address; `status` takes several, with commas between.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def selector_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, help_text in reversed(_SELECTORS.items()):
        option = click.option(
            f"--{name}", metavar="NAME", help=help_text, multiple=True, callback=_at_most_once
        )
        command = option(command)
    return command


def selectors_from(chosen: Mapping[str, str | None]) -> list[pb.Selector]:
    try:
        return [pb.Selector(**{name: value}) for name, value in chosen.items() if value is not None]
    except ValueError as error:
        raise click.UsageError("names must be UTF-8 text") from error


def one_selector(chosen: Mapping[str, str | None]) -> pb.Selector:
    if len(selectors := selectors_from(chosen)) != 1:
        raise click.UsageError("give exactly one of --session, --salt, --model and --tenant")
    return selectors[0]
