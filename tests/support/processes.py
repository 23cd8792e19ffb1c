import contextlib
import multiprocessing
import os
import subprocess
import sys

from tests.support.waiting import PATIENCE


def run_python(*args, env=None):
    """Runs a fresh interpreter to its end. `env` adds to the environment."""
    return subprocess.run(
        [sys.executable, *map(str, args)],
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


def run_cli(*args, env=None):
    return run_python("-m", "ctxmem", *args, env=env)


@contextlib.contextmanager
def forked(work):
    """Runs `work` in a forked child, which does not outlive the block."""
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    try:
        yield child
    finally:
        child.kill()
        child.join()


def exit_status(child):
    """0 if its work returned; a traceback goes to stderr."""
    child.join(PATIENCE)
    return child.exitcode
