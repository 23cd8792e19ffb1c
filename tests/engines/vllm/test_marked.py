"""Caches of models that do not run on these CPUs, under vLLM's scheduler and V2 runner's hooks."""

import pytest

from tests.engines.vllm import direct, families
from tests.engines.vllm.direct import DOOMED, connector, forget, holdings, moved, purge
from tests.engines.vllm.tiering import WORKERS

INTACT, SPOILED = 5, 6
PAGE = 256
SPLIT = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, **WORKERS}
SPLIT_PREFILL = WORKERS | {
    "prefill_context_parallel_size": 2,
    "prepare": [*WORKERS["prepare"], "probes.allow_v2_features"],
}
CASES = {
    "deepseek_v4": ("deepseek_v4", {}),
    "deepseek_v41": ("deepseek_v41", {}),
    "ring": ("ring", {}),
    "context-parallel": ("latent", SPLIT),
    "prefill-context-parallel": ("latent", SPLIT_PREFILL),
}


@pytest.fixture(scope="module")
def node(start_lasting_node):
    return start_lasting_node(*direct.ROOMY)


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def engine(case, launcher, node):
    family, arguments = CASES[case]
    with launcher.start(
        launcher.model(**families.DEEPSEEK_V3),
        env={"MARKED_FAMILY": family},
        worker_cls="marking.MarkingWorker",
        kv_transfer_config=connector(node),
        max_model_len=2048,
        max_num_batched_tokens=300,
        **arguments,
    ) as engine:
        yield engine


def hit(engine, prompt, **options):
    forget(engine)
    reply = engine.answer(prompt, **{"max_tokens": 2} | options)
    assert set(reply.tokens) == {INTACT}
    return reply.cached


def store(engine, node, prompt):
    purge(node, tenant="default")
    assert hit(engine, prompt) == 0
    forget(engine)
    return holdings(node)


def test_a_second_turn_hits_the_prompt_and_the_answer(engine, new_prompt):
    prompt = new_prompt(4 * PAGE - 6)
    assert hit(engine, prompt, max_tokens=9) == 0
    assert hit(engine, prompt + [INTACT] * 9 + new_prompt(40)) == 4 * PAGE
    assert hit(engine, prompt[: 2 * PAGE + 9] + new_prompt(PAGE)) == 2 * PAGE
    assert engine.call("probes.used_pages") == 0


def test_every_stored_group_and_rank_decides_the_answer(engine, node, new_prompt):
    prompt = new_prompt(2 * PAGE + 1)
    for number in range(len(store(engine, node, prompt))):
        identity = store(engine, node, prompt)[number].identity
        # Bounded replay writes the last window of tokens again, so spoil the first block.
        is_full = identity.group.startswith("full")
        block = 0 if is_full else 2 * PAGE // identity.block_tokens - 1
        direct.falsify(node, prompt, identity, block)
        assert engine.answer(prompt, max_tokens=1).tokens == [SPOILED]


def test_a_block_goes_between_lookup_and_load(engine, node, new_prompt):
    prompt = new_prompt(4 * PAGE + 1)
    identity = store(engine, node, prompt)[0].identity
    direct.doom(node, prompt, identity, 4 * PAGE // identity.block_tokens - 1)
    name = engine.submit(prompt, max_tokens=1)
    engine.call("probes.stop_before_a_load")
    assert purge(node, session=DOOMED) == 1
    assert engine.finish(name)[0].tokens == [INTACT]
    assert hit(engine, prompt) == 4 * PAGE


def test_only_what_a_hit_can_need_is_stored(case, engine, node, new_prompt):
    prompt = new_prompt(4 * PAGE + 1)
    stored = {(each.identity.block_tokens, each.blocks) for each in store(engine, node, prompt)}
    expected = {
        "deepseek_v4": {(PAGE, 4), (64, 4 * 2), (8, 4 * 16), (4, 4 * 2)},
        "context-parallel": {(2 * PAGE, 2)},
    }
    assert stored == expected.get(case, {(PAGE, 4)})
    assert moved(node, "put_duplicate_blocks_total", lambda: hit(engine, prompt)) == 0
