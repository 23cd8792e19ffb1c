"""The released build and the current one, behind one interface."""

import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support import WAIT_SECONDS

COMMIT = "c9fc04a"
HERE = Path(__file__).parent


@functools.cache
def release_folder():
    script = HERE.parents[1] / "scripts/build-release"
    done = subprocess.run([script, COMMIT], stdout=subprocess.PIPE, text=True, check=True)
    return Path(done.stdout.strip())


@dataclass(frozen=True)
class Build:
    name: str

    @property
    def python(self):
        return release_folder() / "python" if self == RELEASED else sys.executable

    def run(self, *args, env=None):
        """What the interpreter prints. It must succeed."""
        done = subprocess.run(
            [self.python, *map(str, args)],
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=WAIT_SECONDS,
        )
        assert done.returncode == 0, f"{self.name}: {done.stderr}"
        return done.stdout

    def command(self, *args, env=None):
        return json.loads(self.run("-m", "ctxmem", *args, "--json", env=env))

    def program(self, action, env=None, **arguments):
        """Calls a function of program.py, and returns its result."""
        return json.loads(self.run(HERE / "program.py", action, json.dumps(arguments), env=env))


RELEASED, CURRENT = Build("released"), Build("current")
