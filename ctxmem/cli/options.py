"""Options that several commands share."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import click

from ctxmem.addresses import DEFAULT_ADDRESS
from ctxmem.v1 import control_pb2 as pb

_SELECTORS = {
    "session": "The blocks that were first put with this session.",
    "salt": "The blocks whose keys were made with this salt.",
    "model": "The blocks of this model, named whole, as in org/name@revision.",
    "tenant": "This tenant's blocks: all of them, or those of one other option.",
}


def _at_most_once(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> str | None:
    """Rejects a repeated option. Click would keep only the last, so a purge would skip the rest."""
    if len(values) > 1:
        raise click.BadParameter("give it only once")
    return values[0] if values else None


# A client reads each of these from the environment, so a flag just sets its variable.
CREDENTIALS = {
    "token_file": "A file with the token, for a node that has tenants.",
    "tls_ca": "The authority of the node's certificate; it switches TLS on.",
    "tls_cert": "A certificate to show to a node with mutual TLS.",
    "tls_key": "That certificate's key.",
    "tls_server_name": "The name in every node's certificate, if not the node's own.",
}


def variable_of(setting: str) -> str:
    return f"CTXMEM_{setting.upper()}"


def _export(_: click.Context, option: click.Parameter, file: str | None) -> None:
    if file is not None:
        os.environ[variable_of(str(option.name))] = file


def credential_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, help_text in reversed(CREDENTIALS.items()):
        command = click.option(
            f"--{name.replace('_', '-')}",
            metavar="NAME" if name.endswith("name") else "FILE",
            expose_value=False,
            callback=_export,
            help=f"{help_text}  [env: {variable_of(name)}]",
        )(command)
    return command


def option_group(*options: Callable[[Any], Any]) -> Callable[[Callable[..., None]], Any]:
    """Returns a decorator that adds all these options, in this order."""
    return lambda command: functools.reduce(lambda inner, add: add(inner), options[::-1], command)


def node_option(command: Callable[..., None]) -> Callable[..., None]:
    return click.option(
        "--node",
        metavar="HOST:PORT",
        default=[DEFAULT_ADDRESS],
        show_default=True,
        multiple=True,
        envvar="CTXMEM_NODE",
        callback=_at_most_once,
        help="Any node of a cluster, or several with commas between.  [env: CTXMEM_NODE]",
    )(credential_options(command))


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


def narrowed(chosen: Mapping[str, str | None]) -> tuple[list[pb.Selector], str]:
    """Returns the selectors other than --tenant, and the tenant's name or "" if none is given."""
    selectors = selectors_from(chosen)
    tenant = next((one.tenant for one in selectors if one.HasField("tenant")), None)
    if tenant == "":
        raise click.UsageError("--tenant must not be empty")
    return [one for one in selectors if not one.HasField("tenant")], tenant or ""


def one_selector(chosen: Mapping[str, str | None]) -> tuple[pb.Selector, str]:
    selectors, tenant = narrowed(chosen)
    if len(selectors) > 1 or not (selectors or tenant):
        raise click.UsageError(
            "give exactly one of --session, --salt, --model and --tenant, or --tenant and another"
        )
    return (selectors[0], tenant) if selectors else (pb.Selector(tenant=tenant), "")
