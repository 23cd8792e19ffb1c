"""The connectors beside NixlConnector, in a MultiConnector."""

import contextlib
import json

import pytest

from tests.engines.vllm import direct
from tests.engines.vllm.direct import DOOMED, Checked, forget, moved, purge
from tests.engines.vllm.harness import BLOCK, nixl_variables
from tests.engines.vllm.tiering import ctxmem_tier
from tests.support import free_port, run_cli

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def node(start_lasting_node):
    return start_lasting_node(*direct.ROOMY)


def printed(node, role):
    done = run_cli("connect", "vllm", "--node", node.address, "--nixl", role, "--json")
    return json.loads(json.loads(done.stdout)["args"][1])


@pytest.fixture(scope="module")
def start(launcher, node, uncached):
    with contextlib.ExitStack() as engines:

        def start(transfer):
            engine = launcher.start(env=nixl_variables(free_port()), kv_transfer_config=transfer)
            return Checked(engines.enter_context(engine), uncached, node)

        yield start


@pytest.fixture(scope="module", params=["after-nixl", "before-nixl"])
def fleet(request, start, node):
    """Two prefill engines and a decode engine, with vLLM's default policy for failed loads."""

    def arranged(role):
        transfer = printed(node, role)
        del transfer["kv_load_failure_policy"]
        if request.param == "before-nixl":
            transfer["kv_connector_extra_config"]["connectors"].reverse()
        return start(transfer)

    return [arranged(role) for role in ("prefill", "prefill", "decode")]


def serve(prefill, decode, prompt):
    """Returns how many tokens the prefill engine found cached, and the answer."""
    params = {"do_remote_decode": True}
    (handed,) = prefill.engine.generate([prompt], settle=False, max_tokens=1, params=params)
    reply = decode.answer(prompt, params=handed.params, max_tokens=40)
    prefill.engine.settle()
    return handed.cached, reply


def test_a_second_turn_hits_on_another_prefill_engine(fleet, node, new_prompt):
    first, second, decode = fleet
    prompt, loaded = new_prompt(4 * BLOCK + 9), node.counters()["get_hit_blocks_total"]
    decode.engine.call("probes.hit_sources")
    cached, reply = serve(first, decode, prompt)
    assert cached == 0
    assert decode.engine.call("probes.hit_sources") == [{"p2p": len(prompt)}]
    assert node.counters()["get_hit_blocks_total"] == loaded

    # The fifth block ends in the answer, so only the decode engine can have stored it.
    cached, _ = serve(second, decode, prompt + reply.tokens + new_prompt(20))
    assert cached == 5 * BLOCK


def test_a_bad_block_costs_a_recompute(fleet, node, new_prompt):
    engine, prompt = fleet[0], new_prompt(4 * BLOCK + 1)
    (namespace,) = engine.store(prompt)
    direct.doom(node, prompt, namespace, 2)
    name = engine.submit(prompt)
    engine.engine.call("probes.stop_before_a_load")
    purge(node, session=DOOMED)
    assert moved(node, "get_missed_blocks_total", lambda: engine.finish(name, prompt)) == 1


def test_kv_from_a_prefill_with_other_weights_is_not_stored(start, node, new_prompt):
    prefill, decode = (start(printed(node, role)).engine for role in ("prefill", "decode"))
    prefill.call("probes.write_weights", 2)
    prefill.reset(connector=True)
    prompt, params = new_prompt(2 * BLOCK + 1), {"do_remote_decode": True}
    (handed,) = prefill.generate([prompt], settle=False, max_tokens=1, params=params)
    decode.answer(prompt, params=handed.params)
    decode.answer(prompt)  # from its own cache
    hits = []
    for _ in range(2):
        decode.reset(connector=True)
        hits.append(decode.answer(prompt).cached)
    assert hits == [0, 2 * BLOCK]


def test_the_tier_runs_beside_nixl(start, node, new_prompt):
    transfer, prompt = printed(node, "prefill"), new_prompt(2 * BLOCK + 1)
    transfer["kv_connector_extra_config"]["connectors"][1] = ctxmem_tier(node.address)
    assert [start(transfer).answer(prompt).cached for _ in range(2)] == [0, 2 * BLOCK]


def test_the_plug_in_registers_the_name(start, node, new_prompt):
    transfer, prompt = direct.connector(node), new_prompt(2 * BLOCK + 1)
    del transfer["kv_connector_module_path"]
    engine = start(transfer)
    engine.answer(prompt)
    forget(engine.engine)
    assert engine.answer(prompt).cached == 2 * BLOCK
