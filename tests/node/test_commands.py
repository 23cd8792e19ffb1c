"""What every command has."""

import os
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from ctxmem.cli import main
from tests.support import WAIT_SECONDS

# These act, and have nothing to report.
SILENT = {"completion", "forget", "hint", "init", "rotate-key", "serve"}
SILENT |= {"add-node", "add-tenant", "renew", "rotate-token"}


def commands(group=main):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        yield from commands(command) if isinstance(command, click.Group) else [command]


@pytest.mark.parametrize("command", list(commands()), ids=lambda command: command.name)
def test_it_has_help_and_json(command):
    options = [one for one in command.params if isinstance(one, click.Option)]
    assert command.help
    assert [option.name for option in options if not option.help] == []
    assert any("--json" in option.opts for option in options) != (command.name in SILENT)


def test_bash_completes_commands_and_flags():
    script = """
        eval "$(ctxmem completion bash)"
        COMP_WORDS=(ctxmem doc) COMP_CWORD=1; _ctxmem_completion ctxmem
        COMP_WORDS=(ctxmem doctor --str) COMP_CWORD=2; _ctxmem_completion ctxmem
        echo "${COMPREPLY[@]}"
    """
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-c", script], env=env, capture_output=True, timeout=WAIT_SECONDS
    )
    assert done.stdout == b"doctor --strict\n", done.stderr


def test_a_failure_of_the_system_is_one_sentence(monkeypatch):
    def fail(_):
        raise OSError(24, "Too many open files", "/some/file")

    monkeypatch.setattr("ctxmem.cli.status.node_status", fail)
    result = CliRunner().invoke(main, ["status"])
    assert (result.exit_code, result.output) == (1, "Error: /some/file: Too many open files\n")
