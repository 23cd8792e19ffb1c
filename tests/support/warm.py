"""Forks `ctxmem` commands from an interpreter that has already imported them, to start quickly.

Each command still has its own process, which is the test's child and exits normally. It gets the
caller's environment and working directory, but not its resource limits, and PYTHON* variables have
no effect. To test those, or imports, run a fresh interpreter.
"""

import ctypes
import functools
import gc
import json
import os
import runpy
import socket
import subprocess
import sys
import threading
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
_lock = threading.Lock()


class WarmCommand(subprocess.Popen):
    """Takes the arguments that follow `ctxmem`."""

    def _execute_child(self, args, _1, _2, _3, _4, cwd, env, _5, _6, _7, *rest):
        pipes = rest[:6]
        stdin, _, _, stdout, _, stderr = pipes
        streams = [own if fd < 0 else fd for own, fd in enumerate([stdin, stdout, stderr])]
        request = json.dumps([args, str(cwd or Path.cwd()), dict(env or os.environ)])
        prctl = ctypes.CDLL(None).prctl
        with _lock:
            channel, _ = _forker(os.getpid())
            prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                socket.send_fds(channel, [request.encode()], streams)
                self.pid = int(channel.recv(32))
                channel.recv(1)  # the intermediate parent has exited, so it is our child now
            finally:
                prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        self._child_created = True
        self._close_pipe_fds(*pipes)


@functools.cache
def _forker(_owner):
    """Starts a fork server, one for each calling process. It exits when that process does."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", f"import runpy; runpy.run_path({__file__!r}, None, '__main__')"],
            stdin=theirs,
            stdout=subprocess.PIPE,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # forking is unsafe with threads
        )
    return ours, process


def _fork_on_request():
    """Serves fork requests. It returns only in a forked command, with that command's request."""
    with socket.socket(fileno=os.dup(0)) as channel:
        while True:
            request, streams, _, _ = socket.recv_fds(channel, 1 << 20, 3)
            if not request:
                os._exit(0)
            if (parent := os.fork()) == 0:
                if (command := os.fork()) == 0:
                    return json.loads(request), streams
                channel.send(str(command).encode())
                os._exit(0)
            os.waitpid(parent, 0)
            channel.send(b".")
            for fd in streams:
                os.close(fd)


def _main():
    import ctxmem.cli
    import ctxmem.node.node

    for name in ctxmem.cli.COMMANDS:
        ctxmem.cli.main.get_command(None, name)
    gc.freeze()
    (sys.argv[1:], folder, environment), streams = _fork_on_request()
    for own, fd in enumerate(streams):
        os.dup2(fd, own)
        os.close(fd)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    runpy.run_module("ctxmem", run_name="__main__")


if __name__ == "__main__":
    _main()
