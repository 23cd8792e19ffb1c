import contextlib

import ctxmem
from tests.support import WAIT_SECONDS, run_cli
from tests.tiers.support import BLOCK, get, namespace


@contextlib.contextmanager
def cache_on(node, block_bytes=BLOCK, **options):
    with ctxmem.connect(node.address, timeout=WAIT_SECONDS, **options) as client:
        yield namespace(client, block_bytes)


def found(node, keys, block_bytes=BLOCK, **options):
    """Which of the blocks the node gives. It fails if one has the wrong bytes."""
    with cache_on(node, block_bytes, **options) as cache:
        return get(cache, keys)


def purge(node, session):
    done = run_cli("purge", "--node", node.address, "--session", session)
    assert done.returncode == 0, done.stderr


def crash(node):
    node.kill()
    node.start()
