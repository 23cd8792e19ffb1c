import numpy as np
from prometheus_client import REGISTRY

import ctxmem
from ctxmem.connectors.meter import NAME, Meter, export
from tests.support import eventually, new_keys
from tests.tiers.support import BLOCK, get, namespace, put


def test_blocks_are_counted_by_call_transport_and_outcome(node, transport):
    with ctxmem.connect(node.address, transport) as client:
        meter, cache = Meter(client), namespace(client)
        keys = np.concatenate([put(cache, 3), new_keys(2)])
        assert cache.lookup(keys) == get(cache, keys).sum() == 3
        meter.drop("save", 4)
        node.freeze()
        cache.get(keys[:1], np.empty(BLOCK, np.uint8), deadline=0.01)
        node.thaw()
        assert meter.take() == {
            ("save", transport, "ok"): 3,
            ("save", transport, "dropped"): 4,
            ("lookup", transport, "ok"): 3,
            ("lookup", transport, "missing"): 2,
            ("load", transport, "ok"): 3,
            ("load", transport, "missing"): 2,
            ("load", transport, "late"): 1,
        }
        assert not meter.take()
        node.kill()
        assert not cache.put(keys[:2], np.zeros(2 * BLOCK, np.uint8)).ok.any()
        assert {(call, outcome): n for (call, _, outcome), n in meter.take().items()} == {
            ("save", "node_down"): 2
        }


def test_they_reach_the_default_registry(shared_node):
    labels = {"call": "save", "transport": "tcp", "outcome": "ok"}
    before = REGISTRY.get_sample_value(NAME, labels) or 0
    with export(ctxmem.connect(shared_node.address, "tcp")) as client:
        put(namespace(client), 3)
        eventually(lambda: REGISTRY.get_sample_value(NAME, labels) == before + 3)
