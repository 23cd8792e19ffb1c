"""Models whose cache is not one group of plain attention, and those that are refused."""

import pytest

from tests.engines.vllm import direct, families
from tests.engines.vllm.direct import DOOMED, checked, connector, holdings, moved, purge
from tests.engines.vllm.harness import BLOCK, EngineError

FAMILIES = [
    "DEEPSEEK_V3",
    "GLM_4_MOE",
    "GLM_4_MOE_LITE",
    "LLAMA_4",
    "MINIMAX_M2",
    "MISTRAL",
    "QWEN_2",
    "QWEN_3",
    "QWEN_3_MOE",
]
MAMBA = ["probes.split_mamba_prefills"]
HYBRIDS = {
    "window": (families.GEMMA_3, []),
    "recurrent": (families.GRANITE_4, MAMBA),
}


@pytest.fixture(scope="module")
def node(start_lasting_node):
    return start_lasting_node(*direct.ROOMY)


@pytest.fixture(scope="module")
def window(launcher, node):
    with checked(launcher, node, launcher.model(**families.GEMMA_3)) as cached:
        yield cached


@pytest.fixture(scope="module")
def recurrent(launcher, node):
    with checked(launcher, node, launcher.model(**families.GRANITE_4), prepare=MAMBA) as cached:
        yield cached


@pytest.fixture(params=HYBRIDS)
def hybrid(request):
    return request.getfixturevalue(request.param)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_reuses_its_conversations(launcher, node, new_prompt, family):
    with checked(launcher, node, launcher.model(**getattr(families, family))) as cached:
        block_tokens = cached.engine.call("probes.identity")["block_tokens"]
        cached.converse([new_prompt(100), new_prompt(150)], new_prompt, block_tokens)


@pytest.mark.slow
def test_gated_delta_net_states_are_reused(launcher, node, new_prompt):
    """Its CPU kernel needs bfloat16, whose rounding follows the batch: so one request a time."""
    model = launcher.model(**families.QWEN_3_NEXT)
    with checked(launcher, node, model, dtype="bfloat16") as cached:
        prompt = new_prompt(300)
        full, state = cached.store(prompt)
        assert cached.hit(prompt) == 256
        direct.falsify(node, prompt, state, 256 // full.block_tokens - 1)
        with pytest.raises(AssertionError):
            cached.hit(prompt)


def test_eight_conversations_at_once(hybrid, new_prompt):
    system = new_prompt(2 * BLOCK + 9)
    hybrid.converse([system + new_prompt(5 + 13 * i) for i in range(8)], new_prompt, BLOCK)


@pytest.mark.slow
@pytest.mark.parametrize("ahead", [[], ["probes.schedule_ahead"]], ids=["in-step", "async"])
@pytest.mark.parametrize("kind", HYBRIDS)
def test_chunked_prefill_and_preemption(request, launcher, node, new_prompt, kind, ahead):
    family, prepare = HYBRIDS[kind]
    small = {"num_gpu_blocks_override": 36, "max_model_len": 512, "max_num_batched_tokens": 80}
    uncached = request.getfixturevalue(kind).uncached
    model = launcher.model(**family)
    with checked(launcher, node, model, None, uncached, prepare=prepare + ahead, **small) as cached:
        cached.converse([new_prompt(150), new_prompt(193)], new_prompt, BLOCK)
        prompts = [new_prompt(2 * BLOCK + i) for i in range(8)]
        replies = cached.generate(prompts, max_tokens=5 * BLOCK)
        assert any(reply.preemptions for reply in replies)
        for prompt, reply in zip(prompts, replies, strict=True):
            assert cached.hit(prompt + reply.tokens) >= 6 * BLOCK
        assert cached.engine.call("probes.used_pages") == 0


@pytest.mark.parametrize("group", [0, 1])
def test_each_groups_bytes_decide_the_answer(hybrid, node, new_prompt, group):
    prompt = new_prompt(3 * BLOCK + 1)
    direct.falsify(node, prompt, hybrid.store(prompt)[group], 2)
    with pytest.raises(AssertionError):
        hybrid.hit(prompt)


@pytest.mark.parametrize("group", [0, 1])
def test_a_block_goes_between_lookup_and_load(hybrid, node, new_prompt, group):
    prompt = new_prompt(6 * BLOCK + 1)
    direct.doom(node, prompt, hybrid.store(prompt)[group], 5)
    name = hybrid.submit(prompt)
    hybrid.engine.call("probes.stop_before_a_load")
    assert purge(node, session=DOOMED) == 1
    assert moved(node, "get_missed_blocks_total", lambda: hybrid.finish(name, prompt)) == 1
    assert hybrid.hit(prompt) == 6 * BLOCK


def test_a_window_group_loads_only_its_window(window, node, new_prompt):
    prompt = new_prompt(10 * BLOCK + 1)
    window.store(prompt)
    assert moved(node, "get_hit_blocks_total", lambda: window.hit(prompt)) == 10 + 2


@pytest.mark.parametrize(
    ("group", "block", "hit"), [(0, 4, 4), (1, 7, 7), (1, 6, 6), (1, 5, 8), (1, 0, 8)]
)
def test_a_hit_ends_where_the_window_is_whole(window, node, new_prompt, group, block, hit):
    prompt = new_prompt(8 * BLOCK + 1)
    direct.lose(node, prompt, window.store(prompt)[group], block)
    assert window.hit(prompt) == hit * BLOCK


@pytest.mark.parametrize(("group", "block", "hit"), [(0, 7, 3), (0, 2, 0), (1, 7, 3), (1, 2, 8)])
def test_a_hit_ends_where_there_is_a_state(recurrent, node, new_prompt, group, block, hit):
    prompt = new_prompt(8 * BLOCK + 1)
    namespaces = recurrent.store(prompt[: 3 * BLOCK + 1])
    recurrent.answer(prompt, max_tokens=1)
    direct.lose(node, prompt, namespaces[group], block)
    assert recurrent.hit(prompt) == hit * BLOCK


def test_the_node_can_tell_recurrent_states(recurrent, node, new_prompt):
    recurrent.store(new_prompt(8 * BLOCK + 1))
    groups = [(each.identity.group.split("/")[0], each.blocks) for each in holdings(node)]
    assert groups == [("full", 8), ("recurrent", 1)]


def test_a_shared_system_prompt_gains_a_state(recurrent, new_prompt):
    system = new_prompt(4 * BLOCK + 7)
    hits = [recurrent.hit(system + new_prompt(3 * BLOCK)) for _ in range(3)]
    assert hits == [0, 0, 4 * BLOCK]


@pytest.mark.slow
def test_a_draft_models_blocks_follow_the_next_token(launcher, node, uncached, new_prompt):
    eagle = {
        "method": "eagle",
        "model": launcher.model(seed=1, num_hidden_layers=1),
        "num_speculative_tokens": 2,
        "draft_load_config": {"load_format": "dummy"},
    }
    with checked(launcher, node, uncached=uncached, speculative_config=eagle) as cached:
        prompt = new_prompt(4 * BLOCK + 5)
        (namespace,) = cached.store(prompt)
        assert namespace.block_bytes == 3 * (2 * 2 * BLOCK * 64 * 4)  # with the draft's layer
        assert cached.hit(prompt) == 4 * BLOCK
        assert cached.hit(prompt[: 4 * BLOCK] + new_prompt(5)) == 3 * BLOCK
        prompt += cached.answer(prompt, max_tokens=3 * BLOCK).tokens
        assert cached.hit(prompt) == 7 * BLOCK


@pytest.mark.slow
def test_an_mtp_layer_is_stored_with_its_model(launcher, start_engine, node, new_prompt):
    model = launcher.model(**families.GLM_4_MOE, num_nextn_predict_layers=1)
    uncached = start_engine(model, enable_prefix_caching=False)
    mtp = {
        "method": "mtp",
        "num_speculative_tokens": 1,
        "draft_load_config": {"load_format": "dummy"},
    }
    with checked(launcher, node, model, uncached=uncached, speculative_config=mtp) as cached:
        prompt = new_prompt(4 * BLOCK + 5)
        (namespace,) = cached.store(prompt)
        assert namespace.block_bytes == 3 * (2 * 2 * BLOCK * 64 * 4)
        assert cached.hit(prompt) == 4 * BLOCK


REFUSALS = {
    "cache of type NovelSpec": ({}, {"prepare": ["probes.invent_a_cache_type"]}, {}),
    "needs --enable-prefix-caching": (families.GRANITE_4, {"enable_prefix_caching": False}, {}),
    "layerwise setting needs a model with full": (families.GEMMA_3, {}, {"layerwise": True}),
    "needs --no-async-scheduling": (
        {},
        {"prepare": ["probes.schedule_ahead"]},
        {"layerwise": True},
    ),
    "pools over all of its tokens": (
        {},
        {"runner": "pooling", "pooler_config": {"seq_pooling_type": "MEAN"}},
        {},
    ),
    "bad ctxmem setting .adress": ({}, {}, {"adress": "127.0.0.1:7420"}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_an_engine_that_cannot_be_served_does_not_start(launcher, start_engine, node, message):
    family, arguments, settings = REFUSALS[message]
    transfer = connector(node, **settings)
    with pytest.raises(EngineError, match=f"UsageError: .*{message}"):
        start_engine(launcher.model(**family), kv_transfer_config=transfer, **arguments)
