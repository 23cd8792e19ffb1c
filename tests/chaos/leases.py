"""Purges blocks from under clients that are frozen while they copy them from the arena."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from ctxmem.v1 import control_pb2 as pb
from tests.chaos.reader import TENANT, cache_of, keys_of
from tests.support import WAIT_SECONDS, eventually


@contextlib.contextmanager
def frozen_copies(node, rng):
    with ThreadPoolExecutor() as pool:
        readers = [
            pool.submit(
                _freeze, node, packed, rng.choice([32 << 10, 128 << 10]), rng.getrandbits(64)
            )
            for packed in (False, True)
        ]
        yield
    for kind, reader in zip(("plain", "packed"), readers, strict=True):
        first, second = reader.result()
        node.cluster.counts[f"{kind} copies frozen through a purge"] += first == "whole"
        node.cluster.counts[f"{kind} copies frozen past their lease"] += second == "torn"


def _freeze(node, packed, block_bytes, seed):
    """Returns how a reader's two copies have ended.

    The first goes on as soon as its blocks are hidden, while its lease should keep their bytes.
    The second goes on once they are zeroed, which the node may do only when the lease has ended.
    """
    first, second = sessions = f"frozen-{seed}-1", f"frozen-{seed}-2"
    settings = node.cluster.connect_options(TENANT) | {"address": node.address, "seed": seed}
    settings |= {"block_bytes": block_bytes, "packed": packed, "sessions": sessions}
    command = [*node.host.wrapper, sys.executable, "-m", "tests.chaos.reader", json.dumps(settings)]
    with (
        node.cluster.connect_to(node, TENANT) as client,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as reader,
        ThreadPoolExecutor() as pool,
    ):
        cache = cache_of(client, block_bytes, packed)
        try:
            with _stopped(reader):
                purge = pool.submit(_is_zeroed_by_purge, node, first)
                eventually(lambda: not cache.exists(keys_of(first), peek=True).any())
            with _stopped(reader):
                eventually(lambda: _is_zeroed_by_purge(node, second))
            purge.result()
            endings, errors = reader.communicate(timeout=WAIT_SECONDS)
        finally:
            reader.kill()
    assert reader.returncode == 0, (
        f"a reader has ended with {reader.returncode}:\n{errors.decode()}"
    )
    return json.loads(endings)


@contextlib.contextmanager
def _stopped(reader):
    """Waits until the reader has stopped or ended, and continues it after the block."""
    changes = os.WSTOPPED | os.WEXITED | os.WNOWAIT | os.WNOHANG
    eventually(lambda: reader.poll() is not None or os.waitid(os.P_PID, reader.pid, changes))
    yield
    reader.send_signal(signal.SIGCONT)


def _is_zeroed_by_purge(node, session):
    request = pb.PurgeRequest(selector=pb.Selector(session=session), wait_seconds=1)
    reply = node.cluster.call(node, "Purge", request, pb.PurgeResponse, alone=True)
    return not any(failure.endswith("dram: still erasing") for failure in reply.failures)
