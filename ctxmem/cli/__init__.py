"""The `ctxmem` command."""

import importlib
from typing import Any

import click

import ctxmem
from ctxmem.text import printable

# Each command is the function of that name in the module of that name, with `-` as `_`.
COMMANDS = (
    "bench",
    "cluster",
    "compare",
    "completion",
    "connect",
    "doctor",
    "drain",
    "explain",
    "forget",
    "init",
    "locate",
    "ls",
    "plan",
    "purge",
    "record",
    "replay",
    "rotate-key",
    "serve",
    "session",
    "status",
    "top",
)


class _Commands(click.Group):
    """Imports only the command that runs, and shows an expected error without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{name}"), name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ctxmem.Error as error:
            raise click.ClickException(printable(str(error))) from error
        except BrokenPipeError:
            raise  # click exits quietly on this, as after `| head`
        except OSError as error:
            cause = ": ".join(str(part) for part in (error.filename, error.strerror) if part)
            raise click.ClickException(printable(cause or str(error))) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(ctxmem.__version__, message="ctxmem %(version)s")
def main() -> None:
    """The context-memory tier for LLM inference."""
