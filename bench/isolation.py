"""Runs a measurement in a process group and a network namespace of its own.

Mooncake's data ports listen on every interface and have no setting to stop that.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from ctxmem.workload.speed import MeasurementError, Stats

QUIET_ENV = {
    "DO_NOT_TRACK": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "LMCACHE_LOG_LEVEL": "WARNING",
    "AWS_EC2_METADATA_DISABLED": "true",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
}
UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
SIOCSIFFLAGS, UP_LOOPBACK_RUNNING = 0x8914, 0x49
# The checkout goes last in the path, so that it does not hide the environment's build of ctxmem.
_RUN_AFTER_INSTALLED_PACKAGES = (
    "import runpy, sys; sys.path.append('.'); runpy.run_module(sys.argv.pop(1), None, '__main__')"
)
_RESTARTED = "CTXMEM_BENCH_ISOLATED"


def require_namespaces() -> None:
    try:
        subprocess.run([*UNSHARE, "true"], check=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        sys.exit(f"`{' '.join(UNSHARE)}` (from util-linux) must work here; it may need root.")


def run_isolated(
    module: str, arguments: Sequence[str], seconds: float, environment: Path | None = None
) -> Stats:
    """Runs a module that calls `child_main`, and returns its figures.

    `environment` is an engine's virtual environment, to use in place of this one.
    """
    python = [sys.executable, "-m"]
    if environment:
        python = [str(environment / "bin/python"), "-P", "-c", _RUN_AFTER_INSTALLED_PACKAGES]
    with tempfile.NamedTemporaryFile("r") as results, tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            [*UNSHARE, *python, module, results.name, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | QUIET_ENV,
            start_new_session=True,
        )
        try:
            failure = f"exit status {child.returncode}" if child.wait(seconds) else None
        except subprocess.TimeoutExpired:
            failure = f"stopped after {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        if failure:
            log.seek(0)
            raise MeasurementError(f"{failure}\n{log.read()[-2000:].decode(errors='replace')}")
        figures: Stats = json.load(results)
        return figures


def child_main(measure: Callable[..., Stats]) -> None:
    """The other end of `run_isolated`: calls `measure` with its arguments."""
    _raise_loopback()
    results, *arguments = sys.argv[1:]
    Path(results).write_text(json.dumps(measure(*arguments)))


def restart_isolated(prepare: Callable[[], object]) -> None:
    """Calls `prepare` and runs this command again without a network. Returns only in that run.

    Unlike `run_isolated`, the command keeps its terminal, and stops its own servers on Ctrl-C.
    """
    if not os.environ.pop(_RESTARTED, ""):
        prepare()
        sys.stdout.flush()
        offline = {_RESTARTED: "1", "HF_HUB_OFFLINE": "1", "UV_OFFLINE": "1"}
        command = [*UNSHARE, sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | QUIET_ENV | offline)
    _raise_loopback()


def _raise_loopback() -> None:
    with socket.socket() as sock:
        fcntl.ioctl(sock, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP_LOOPBACK_RUNNING))
