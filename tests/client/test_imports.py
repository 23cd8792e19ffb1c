from tests.support import run_python

UNWANTED = ["grpc", "google.protobuf", "torch", "transformers", "pydantic", "prometheus_client"]
UNWANTED += [f"ctxmem.{name}" for name in ("node", "cli", "tiers", "index", "cluster")]

USE_THE_CLIENT = """
import sys, ctxmem
with ctxmem.connect(sys.argv[1]) as client:
    cache = client.namespace("model", "bfloat16", 1, 64)
    assert cache.put(cache.keys([1]), client.alloc(64)).ok.all()
print(*sys.modules)
"""


def test_a_client_loads_no_grpc_torch_or_node_code(shared_node):
    done = run_python("-c", USE_THE_CLIENT, shared_node.address)
    assert done.returncode == 0, done.stderr
    loaded = set(done.stdout.split())
    assert "ctxmem.client" in loaded
    assert not loaded.intersection(UNWANTED)
