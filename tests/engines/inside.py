"""For tests that run in the engine's own environment, as SGLang's and LMCache's do."""

import json
import os
import sys
from pathlib import Path

from click.testing import CliRunner

from ctxmem.cli import main
from tests.engines.support import QUIET


def prepare_process():
    """Call it before importing the engine. Child processes inherit what it sets."""
    os.environ.update(QUIET, SGLANG_HOST_IP="127.0.0.1", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def ctxmem_json(*args):
    done = CliRunner().invoke(main, [*map(str, args), "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def purge(node):
    ctxmem_json("purge", "--node", node.address, "--tenant", "default")
