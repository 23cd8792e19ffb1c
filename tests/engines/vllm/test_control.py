"""No reset, pause or sleep fails, and only new weights end the sharing."""

import pytest

from tests.engines.vllm import direct
from tests.engines.vllm.direct import checked, connector, forget, moved
from tests.engines.vllm.harness import BLOCK, EngineError
from tests.engines.vllm.tiering import CONNECTORS
from tests.security.support import tenants
from tests.support import eventually

RESTS = {
    "sleep": [("sleep", 1), ("wake_up",)],
    "pause": [("pause_scheduler", "abort", True), ("resume_scheduler",)],
    "reset": [("reset_prefix_cache", False, True)],
}
MODES = {"in-step": [], "async": ["probes.schedule_ahead"]}


@pytest.fixture(scope="module")
def node(start_lasting_node):
    return start_lasting_node(*direct.ROOMY)


def control(engine, *calls):
    return [engine.call("probes.control", *call) for call in calls]


def hit(engine, prompt):
    engine.settle()
    engine.reset(connector=True)
    return engine.answer(prompt).cached


@pytest.mark.parametrize("kind", CONNECTORS)
def test_a_rest_with_untouched_weights_keeps_the_sharing(kind, start_engine, node, new_prompt):
    engine, other = (start_engine(kv_transfer_config=CONNECTORS[kind](node)) for _ in range(2))
    for calls in RESTS.values():
        before, after = new_prompt(2 * BLOCK + 1), new_prompt(2 * BLOCK + 1)
        other.answer(before)
        control(engine, *calls)
        assert [engine.answer(each).cached for each in (before, after)] == [2 * BLOCK, 0]
        eventually(lambda after=after: hit(other, after) == 2 * BLOCK)


@pytest.mark.parametrize("kind", CONNECTORS)
def test_weights_written_during_a_pause_are_shared_only_under_their_version(
    kind, start_engine, node, new_prompt
):
    def train(engine, factor, version=None):
        control(engine, RESTS["pause"][0])
        engine.call("probes.write_weights", factor)
        control(engine, *[("set_weight_version", version)] * bool(version), RESTS["pause"][1])

    one, two = (start_engine(kv_transfer_config=CONNECTORS[kind](node)) for _ in range(2))
    prompt, whole = new_prompt(2 * BLOCK + 1), 2 * BLOCK
    one.answer(prompt)
    for engine in (one, two):
        train(engine, 2)
    assert [hit(one, prompt), hit(one, prompt), hit(two, prompt)] == [0, whole, 0]

    for engine in (one, two):
        train(engine, 2, "step-2")
    assert [hit(one, prompt), hit(two, prompt)] == [0, whole]

    train(one, 2, "step-3")
    train(two, 4, "step-3")  # another job that happens to use the name
    assert [hit(one, prompt), hit(two, prompt)] == [0, 0]


def test_a_version_that_follows_the_reset_counts_too(launcher, start_engine, node, new_prompt):
    newer, prompt = launcher.model(seed=1), new_prompt(2 * BLOCK + 1)
    hits = []
    for _ in range(2):
        engine = start_engine(kv_transfer_config=connector(node))
        engine.call("probes.reload_weights", newer)
        engine.reset(connector=True)
        control(engine, ("set_weight_version", "late"))
        hits.append(engine.answer(prompt).cached)
    assert hits == [0, 2 * BLOCK]


@pytest.mark.parametrize("order", ["plain reset", "after waking"])
def test_a_direct_write_is_noticed_in_any_order(order, start_engine, node, new_prompt):
    engine, prompt = start_engine(kv_transfer_config=connector(node)), new_prompt(2 * BLOCK + 1)
    engine.answer(prompt)
    control(engine, *RESTS["sleep"] * (order == "after waking"))
    engine.call("probes.write_weights", 2)
    if order == "plain reset":
        engine.reset()
    assert engine.answer(prompt).cached == 0


@pytest.mark.parametrize("mode", MODES)
def test_the_first_weights_share_again(mode, launcher, start_engine, node, new_prompt):
    engine = start_engine(kv_transfer_config=connector(node), prepare=MODES[mode])
    prompt, hits = new_prompt(2 * BLOCK + 1), []
    engine.answer(prompt)
    for seed in (0, 1, 0):
        engine.generate([new_prompt(9 * BLOCK)], max_tokens=1, settle=False)
        engine.call("probes.reload_weights", launcher.model(seed=seed))
        engine.reset(running=True, connector=True)
        hits.append(engine.answer(prompt).cached)
    assert hits == [2 * BLOCK, 0, 2 * BLOCK]


def test_pages_from_before_an_update_are_never_stored(start_engine, node, new_prompt):
    engine, prompt = start_engine(kv_transfer_config=connector(node)), new_prompt(2 * BLOCK + 1)
    engine.answer(prompt)
    control(engine, ("pause_scheduler", "keep", False))
    engine.call("probes.write_weights", 2)
    control(engine, ("set_weight_version", "mixed"), ("resume_scheduler",))
    assert moved(node, "put_stored_blocks_total", lambda: engine.answer(prompt)) == 0
    assert [hit(engine, prompt), hit(engine, prompt)] == [0, 2 * BLOCK]


@pytest.mark.parametrize("mode", MODES)
def test_a_reset_succeeds_at_any_step_under_load(launcher, node, uncached, new_prompt, mode):
    small = {"max_num_batched_tokens": 100, "max_num_seqs": 3, "prepare": MODES[mode]}
    with checked(launcher, node, uncached=uncached, **small) as cached:
        known = [new_prompt(3 * BLOCK) for _ in range(3)]
        cached.generate(known)
        for steps in range(1, 7):
            forget(cached.engine)
            prompts = [each + new_prompt(70) for each in known] + [new_prompt(150)]
            names = [cached.submit(prompt, max_tokens=20) for prompt in prompts]
            for _ in range(3):
                cached.engine.step(steps)
                cached.engine.reset(running=True, connector=steps % 2)
            cached.check(prompts, cached.engine.finish(*names), max_tokens=20)
        cached.engine.settle()
        assert cached.engine.call("probes.used_pages") == 0
        assert cached.hit(prompts[-1]) == 4 * BLOCK


def test_a_reset_outwaits_a_frozen_node(launcher, start_node, uncached, new_prompt):
    node = start_node()
    with checked(launcher, node, None, {"timeout": 0.5}, uncached) as cached:
        stored = new_prompt(3 * BLOCK + 1)
        cached.store(stored)
        name = cached.submit(stored)
        cached.engine.call("probes.stop_before_a_load")
        node.freeze()
        cached.engine.reset(running=True)
        cached.finish(name, stored)
        node.thaw()


def test_a_reset_waits_for_the_saves_of_finished_requests(start_engine, node, new_prompt):
    engine = start_engine(kv_transfer_config=connector(node))
    for _ in range(5):
        engine.generate([new_prompt(20 * BLOCK)], max_tokens=1, settle=False)
        engine.reset()


def test_the_engines_log_tells_of_the_node(start_engine, start_node, new_prompt):
    node = start_node()
    engine = start_engine(kv_transfer_config=connector(node))

    def logs(level, text):
        engine.answer(new_prompt(2 * BLOCK))
        return sum(f" {level} " in line and text in line for line in engine.log().splitlines())

    assert logs("INFO", f"nodes {node.address}, transport shm; model tiny@") == 1
    connections = logs("INFO", f"connected to {node.address}")
    node.kill()
    eventually(lambda: logs("WARNING", f"lost the node {node.address}"))
    node.start()
    eventually(lambda: logs("INFO", f"connected to {node.address}") > connections)


def test_hits_are_told_by_tier(start_engine, start_node, new_prompt, tmp_path):
    node, prompt = start_node("--flash", f"{tmp_path}/flash:64MiB"), new_prompt(4 * BLOCK + 1)
    writer = start_engine(kv_transfer_config=connector(node))
    writer.answer(prompt[: 3 * BLOCK + 1], max_tokens=1)
    writer.close()
    node.terminate()
    node.start()
    engine = start_engine(kv_transfer_config=connector(node))
    engine.call("probes.hit_sources")
    engine.answer(prompt)
    forget(engine)
    engine.answer(prompt)
    assert engine.call("probes.hit_sources") == [{"disk": 3 * BLOCK}, {"host": 4 * BLOCK}]


def test_a_refused_token_stops_the_engine_or_only_misses(start_engine, start_node, new_prompt):
    node = start_node(config=tenants(alpha=""))
    with pytest.raises(EngineError, match="ConnectError"):
        start_engine(kv_transfer_config=connector(node))
    engine = start_engine(kv_transfer_config=connector(node, on_denied="miss"))
    assert engine.answer(new_prompt(3 * BLOCK)).cached == 0
    assert any(" ERROR " in s and "token" in s for s in engine.log().splitlines())


def test_an_unknown_interface_is_one_sentence(start_engine, node):
    message = r"UsageError: ctxmem is tested with vllm .* does not know the interface of 0\.\d+"
    with pytest.raises(EngineError, match=message):
        start_engine(kv_transfer_config=connector(node), prepare=["probes.drop_a_method"])
