"""However a client ends, it leaves nothing behind in the node or in its own process."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest

from tests.client.common import BLOCK, KINDS, assert_hits, memory, new_cache, store
from tests.support import contents, eventually, new_keys
from tests.support.processes import forked
from tests.support.wire import Type

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def holdings(pid):
    """Descriptors, and mappings of shared memory and queues. Heaps and stacks come and go."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    descriptors = len(list(Path(f"/proc/{pid}/fd").iterdir()))
    return np.array([descriptors, maps.count("memfd:") + maps.count("infiniband")])


def test_a_client_killed_inside_a_put(connect, relay, shared_node):
    cache, keys = new_cache(connect(shared_node), model="killed"), new_keys(4)

    def put():
        client = connect(relay)
        buffer = client.alloc(4 * BLOCK)
        buffer[:] = contents(keys, BLOCK).ravel()
        new_cache(client, model="killed").put(keys, buffer)

    relay.hold(Type.FILL)
    with forked(put) as child:
        relay.wait_for_a_held_frame()
        assert shared_node.counters()["dram_reserved_bytes"] == 4 * BLOCK
        assert not cache.exists(keys).any()
        child.kill()
    relay.release_late()
    shared_node.at_rest()
    # TCP payload may have left the client before it died.
    if cache.exists(keys).any():
        assert_hits(cache, keys)
    assert cache.put(keys, contents(keys, BLOCK)).ok.all()
    assert_hits(cache, keys)


def test_clients_come_and_go(connect, shared_node):
    def visit(kind):
        with connect(shared_node) as client:
            cache, buffer = new_cache(client), memory(client, kind, 2 * BLOCK)
            keys = store(cache, 2)
            assert cache.lookup(keys) == 2
            assert_hits(cache, keys, buffer)
            cache.submit_get(keys, buffer).cancel()
            cache.submit_put(new_keys(2), buffer)

    visit("alloc")
    gc.collect()
    theirs, ours = holdings(shared_node.process.pid), holdings(os.getpid())
    for kind in KINDS * 5:
        visit(kind)
    gc.collect()
    eventually(lambda: (holdings(shared_node.process.pid) <= theirs).all())
    assert (holdings(os.getpid()) <= ours).all()
    shared_node.at_rest()


def test_buffers_come_and_go(client, cache, shared_node):
    keys = store(cache, 1)
    assert_hits(cache, keys, client.alloc(BLOCK))
    assert_hits(cache, keys)  # maps the node's arena, once
    theirs, ours = holdings(shared_node.process.pid), holdings(os.getpid())
    for _ in range(30):
        assert_hits(cache, keys, client.alloc(BLOCK))
        own = client.register(np.empty(BLOCK, np.uint8))
        assert_hits(cache, keys, own)
        client.unregister(own)
    eventually(lambda: (holdings(shared_node.process.pid) <= theirs).all())
    assert (holdings(os.getpid()) <= ours).all()
