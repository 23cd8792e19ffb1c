"""Looks at a node as its operator would: through its commands, and at its files."""

import json

from click.testing import CliRunner

from ctxmem.cli import main
from tests.support import contents, eventually


def cli(*arguments):
    """In this process, which saves an interpreter's start."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def ask(rig, *arguments):
    done = cli(*arguments, "--node", rig.node.address, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def files(*directories):
    """Their contents by path, at a moment when none was being deleted."""

    def read():
        try:
            return [{p: p.read_bytes() for d in directories for p in d.iterdir() if p.is_file()}]
        except FileNotFoundError:
            return None

    return eventually(read)[0]


def found_in(stored, keys):
    """For each key, whether the start of its block lies in the clear in one of those files."""
    everything = b"".join(stored.values())
    return [start.tobytes() in everything for start in contents(keys, 32)]


def hand_down(rig):
    """Stores other blocks until all that were on flash have gone to the object tier."""
    waiting = {path.name for path in rig.flash.glob("*.segment")}
    while any((rig.flash / name).exists() for name in waiting):
        rig.store(64)
