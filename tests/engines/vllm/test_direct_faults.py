"""Whatever happens to the node, every request gets the right tokens, and hits resume."""

import pytest

from tests.engines.vllm import direct
from tests.engines.vllm.direct import DOOMED, checked, forget, moved, purge
from tests.engines.vllm.harness import BLOCK
from tests.support import eventually

TIMEOUT = 1.0
BLOCKS = 4
MODES = {
    "shm": {"settings": {"transport": "shm"}},
    "tcp-async-scheduling": {
        "settings": {"transport": "tcp"},
        "prepare": ["probes.schedule_ahead"],
    },
    "layerwise": {"settings": {"layerwise": True}},
}


@pytest.fixture(scope="module")
def node(start_lasting_node):
    return start_lasting_node(*direct.ROOMY)


@pytest.fixture(scope="module", params=MODES)
def cached(request, launcher, node, uncached):
    mode = MODES[request.param]
    mode = mode | {"settings": {"timeout": TIMEOUT, **mode["settings"]}}
    with checked(launcher, node, uncached=uncached, **mode) as cached:
        yield cached


@pytest.fixture
def prompt(cached, new_prompt):
    """It is stored. Afterwards, hits must have resumed and no page may be held."""
    wait_for_hits(cached, new_prompt)
    prompt = new_prompt(BLOCKS * BLOCK + 3)
    cached.store(prompt)
    yield prompt
    wait_for_hits(cached, new_prompt)
    assert cached.engine.call("probes.used_pages") == 0


def wait_for_hits(cached, new_prompt):
    prompt = new_prompt(2 * BLOCK + 1)

    def loads():
        return moved(cached.node, "get_hit_blocks_total", lambda: cached.hit(prompt, max_tokens=1))

    eventually(loads)


@pytest.fixture(params=["killed", "frozen", "restarted"])
def outage(request, node, prompt):
    """Call it to start the outage. It ends with the test."""

    def start():
        node.freeze() if request.param == "frozen" else node.kill()
        if request.param == "restarted":
            node.start()

    yield start
    node.thaw() if node.running else node.start()


def test_an_engine_starts_before_its_node(launcher, start_node, uncached, new_prompt):
    node = start_node()
    node.kill()
    with checked(launcher, node, uncached=uncached) as cached:
        prompt = new_prompt(3 * BLOCK)
        assert cached.hit(prompt) == cached.hit(prompt) == 0
        node.start()
        wait_for_hits(cached, new_prompt)


@pytest.mark.slow
def test_an_outage_before_the_lookup(cached, prompt, outage):
    outage()
    assert cached.hit(prompt) == 0


def test_an_outage_between_lookup_and_load(cached, prompt, outage):
    name = cached.submit(prompt)
    cached.engine.call("probes.stop_before_a_load")
    outage()
    cached.finish(name, prompt)
    assert "Recovered from KV load failure" in cached.engine.log()


@pytest.mark.slow
def test_an_outage_amid_eight_requests(cached, prompt, new_prompt, outage):
    prompts = [prompt[: 20 * i] + new_prompt(70) for i in range(8)]
    names = [cached.submit(each, max_tokens=70) for each in prompts]
    eventually(lambda: "RUNNING" in cached.engine.step().values())
    outage()
    cached.check(prompts, cached.engine.finish(*names), max_tokens=70)
    cached.engine.settle()


def test_a_frozen_node_stalls_no_running_request(launcher, start_node, uncached, new_prompt):
    node = start_node()
    with checked(launcher, node, settings={"timeout": 600}, uncached=uncached) as cached:
        first, second = new_prompt(50), new_prompt(50)
        running = cached.submit(first, max_tokens=100)
        eventually(lambda: cached.engine.step()[running] == "RUNNING")
        node.freeze()
        waiting = cached.submit(second)
        cached.finish(running, first, max_tokens=100)
        assert cached.engine.step()[waiting] == "WAITING"
        node.thaw()
        cached.finish(waiting, second)


def test_stuck_saves_hold_only_half_of_the_pages(launcher, start_node, uncached, new_prompt):
    node, pages = start_node(), 24
    small = {"num_gpu_blocks_override": pages, "max_model_len": 512}
    with checked(launcher, node, None, {"timeout": 60}, uncached, **small) as cached:
        prompts = [new_prompt(BLOCK - 9) for _ in range(4)]
        names = [cached.submit(prompt, max_tokens=4 * BLOCK - 20) for prompt in prompts]
        eventually(lambda: set(cached.engine.step().values()) == {"RUNNING"})
        node.freeze()
        cached.check(prompts, cached.engine.finish(*names), max_tokens=4 * BLOCK - 20)
        assert cached.engine.call("probes.used_pages") == pages // 2 + 1
        node.thaw()
        cached.engine.settle()
        assert cached.engine.call("probes.used_pages") == 0


@pytest.mark.parametrize("block", range(BLOCKS))
def test_a_block_goes_between_lookup_and_load(cached, node, prompt, block):
    (namespace,) = cached.store(prompt)
    direct.doom(node, prompt, namespace, block)
    name = cached.submit(prompt)
    cached.engine.call("probes.stop_before_a_load")
    assert purge(node, session=DOOMED) == 1
    assert moved(node, "get_missed_blocks_total", lambda: cached.finish(name, prompt))
    assert cached.hit(prompt) == BLOCKS * BLOCK  # what was recomputed is stored, and is right


@pytest.mark.parametrize("aborted", [False, True])
def test_a_failed_load_spoils_no_request_that_shares_it(cached, node, prompt, new_prompt, aborted):
    (namespace,) = cached.store(prompt)
    direct.doom(node, prompt, namespace, 1)
    prompts = [prompt + new_prompt(2 * BLOCK) for _ in range(3)]
    names = [cached.submit(each) for each in prompts]
    cached.engine.call("probes.stop_before_a_load")
    purge(node, session=DOOMED)
    if aborted:
        cached.engine.abort(names.pop(0))
    cached.check(prompts[-len(names) :], cached.engine.finish(*names))
    cached.generate(prompts)  # from vLLM's own cache
    forget(cached.engine)
    cached.generate(prompts)  # from the node


def test_a_node_that_is_too_small_costs_only_hits(launcher, start_node, new_prompt):
    model = launcher.model(head_dim=128, num_hidden_layers=8, num_key_value_heads=4)
    with checked(launcher, start_node("--dram", "2MiB"), model, block_size=128) as cached:
        prompt = new_prompt(300)
        assert cached.hit(prompt) == cached.hit(prompt) == 0
        assert cached.engine.log().count("a block is larger than the node's memory") == 1
