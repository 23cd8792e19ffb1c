"""Has a node take its blocks back from a client that is frozen while it copies them."""

import contextlib
import json
import os
import signal
import subprocess
import sys

from ctxmem.v1 import control_pb2 as pb
from tests.chaos.reader import TENANT
from tests.support import WAIT_SECONDS, eventually


@contextlib.contextmanager
def frozen_copy(node, rng):
    """The client continues as soon as the node has zeroed the blocks, which ends its lease."""
    cluster, seed, packed = node.cluster, rng.getrandbits(64), rng.random() < 0.5
    session = f"frozen-{seed}"
    settings = {"address": node.address, "session": session, "packed": packed, "seed": seed}
    command = [sys.executable, "-m", "tests.chaos.reader"]
    command.append(json.dumps(settings | cluster.connect_options(TENANT)))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*node.host.wrapper, *command], **pipes) as reader:
        try:
            # It ends without a stop if another fault has made its get miss.
            changes = os.WSTOPPED | os.WEXITED | os.WNOWAIT | os.WNOHANG
            change = eventually(lambda: os.waitid(os.P_PID, reader.pid, changes))
            yield
            eventually(lambda: _is_zeroed(node, session))
            reader.send_signal(signal.SIGCONT)
            torn, errors = reader.communicate(timeout=WAIT_SECONDS)
        finally:
            reader.kill()
    assert reader.returncode == 0, f"a frozen client has ended with {reader.returncode}:\n{errors}"
    if change.si_code == os.CLD_STOPPED and json.loads(torn):
        cluster.counts["copies frozen past their lease"] += 1
        cluster.counts["copies frozen past their lease, packed"] += packed


def _is_zeroed(node, session):
    request = pb.PurgeRequest(selector=pb.Selector(session=session), wait_seconds=1)
    reply = node.cluster.call(node, "Purge", request, pb.PurgeResponse, alone=True)
    return not any(failure.endswith("dram: still erasing") for failure in reply.failures)
