import contextlib
import multiprocessing
import os
import subprocess
import sys

from tests.support.waiting import WAIT_SECONDS
from tests.support.warm import WarmCommand


def run_python(*args, env=None):
    """Runs a fresh interpreter to its end. `env` adds to the environment."""
    return subprocess.run(
        [sys.executable, *map(str, args)],
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=WAIT_SECONDS,
    )


def start_cli(*args, wrapper=(), python=None, **options):
    """Starts `ctxmem` like Popen. It is a WarmCommand unless `wrapper` or `python` is given."""
    if not wrapper and not python:
        return WarmCommand(list(map(str, args)), text=True, **options)
    command = [*wrapper, python or sys.executable, "-m", "ctxmem", *args]
    return subprocess.Popen(list(map(str, command)), text=True, **options)


def run_cli(*args, env=None):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with start_cli(*args, env=os.environ | (env or {}), **pipes) as process:
        try:
            output = process.communicate(timeout=WAIT_SECONDS)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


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
    """Waits for a forked child. Returns 0 if its work returned; a traceback goes to stderr."""
    child.join(WAIT_SECONDS)
    return child.exitcode
