"""vLLM's tiered offloading, as the tests and the benchmark set it up."""

import copy
import functools
import json

from tests.engines.vllm import direct
from tests.support import run_cli

# vLLM's own copies between the KV cache and the host pool need CUDA.
ON_CPU = {"spec_name": "Spec", "spec_module_path": "tier_on_cpu"}
WORKERS = {
    "distributed_executor_backend": "mp",
    "prepare": ["probes.fork_workers", "probes.allocate_stage_inputs"],
}


def ctxmem_tier(address, pool="8MiB", settings=None, **offloading):
    """The `kv_transfer_config` that `ctxmem connect` prints."""
    config = copy.deepcopy(_printed(pool))
    extra = config["kv_connector_extra_config"]
    extra.update(ON_CPU, **offloading)
    extra["secondary_tiers"][0].update(settings or {}, address=address)
    return config


CONNECTORS = {"direct": direct.connector, "tier": lambda node: ctxmem_tier(node.address)}


def forget(engine, poison=True):
    """Empties the engine's own caches. With `poison`, only a load can bring the right bytes."""
    engine.call("tier_on_cpu.empty_caches", poison)


def from_the_node(engine, prompt, **options):
    forget(engine)
    return engine.answer(prompt, **options)


@functools.cache
def _printed(pool):
    done = run_cli("connect", "vllm", "--tier", pool, "--no-check", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(json.loads(done.stdout)["args"][1])
