"""Portable blocks between engines that split the model in different ways."""

import contextlib
import itertools
from functools import partial

import pytest

from tests.engines.vllm import direct, families
from tests.engines.vllm.direct import DOOMED, checked, connector, forget, holdings, moved, purge
from tests.engines.vllm.harness import BLOCK, EngineError
from tests.engines.vllm.portable import PORTABLE, swap_heads
from tests.engines.vllm.tiering import WORKERS

SPLITS = {
    "one": {},
    "tp": {"tensor_parallel_size": 2, **WORKERS},
    "pp": {"pipeline_parallel_size": 2, **WORKERS},
}
slow = pytest.mark.slow
MODELS = {
    "full": {"num_hidden_layers": 3},
    "window": families.GEMMA_3
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "mla": families.DEEPSEEK_V3,
    "one-kv-head": {"num_key_value_heads": 1},
}


@pytest.fixture(scope="module")
def node(start_lasting_node):
    return start_lasting_node(*direct.ROOMY)


@pytest.fixture(scope="module")
def base(launcher, node, uncached):
    with checked(launcher, node, None, PORTABLE, uncached) as base:
        yield base


@pytest.mark.parametrize("kind", ["full", *(pytest.param(k, marks=slow) for k in [*MODELS][1:])])
def test_each_split_reuses_the_blocks_of_each_other(launcher, node, new_prompt, kind):
    model, engines, uncached = launcher.model(**MODELS[kind]), [], None
    with contextlib.ExitStack() as stack:
        for split in SPLITS.values():
            engine = checked(launcher, node, model, PORTABLE, uncached, **split)
            engines.append(stack.enter_context(engine))
            uncached = engines[0].uncached
        for writer, reader in itertools.permutations(engines, 2):
            prompt = new_prompt(4 * BLOCK + 1)
            assert moved(node, "put_duplicate_blocks_total", partial(writer.store, prompt)) == 0
            assert reader.hit(prompt) == 4 * BLOCK


def test_swapped_heads_give_another_answer(base, node, new_prompt):
    prompt = new_prompt(4 * BLOCK + 1)
    base.store(prompt)
    swap_heads(node, prompt, swap=False)
    assert base.hit(prompt) == 4 * BLOCK
    swap_heads(node, prompt)
    with pytest.raises(AssertionError):
        base.hit(prompt)


def test_conversations_go_on_from_portable_blocks(base, new_prompt):
    base.converse([new_prompt(40 + 13 * i) for i in range(8)], new_prompt, BLOCK)
    assert base.engine.call("probes.used_pages") == 0


def test_a_piece_goes_between_lookup_and_load(base, node, new_prompt):
    prompt = new_prompt(4 * BLOCK + 1)
    direct.doom(node, prompt, base.store(prompt)[-1], 2)
    name = base.submit(prompt)
    base.engine.call("probes.stop_before_a_load")
    purge(node, session=DOOMED)
    assert moved(node, "get_missed_blocks_total", lambda: base.finish(name, prompt)) == 1
    assert base.hit(prompt) == 4 * BLOCK


def test_pages_in_a_gpus_layout_move_without_conversion(launcher, node, uncached, new_prompt):
    """The CPU's kernels do not use that layout, so only the round trip can be checked."""
    purge(node, tenant="default")
    with checked(launcher, node, None, PORTABLE, uncached, prepare=["probes.use_gpu_pages"]) as gpu:
        prompt = new_prompt(4 * BLOCK + 1)
        assert [gpu.hit(prompt), gpu.hit(prompt)] == [0, 4 * BLOCK]
        assert gpu.engine.call("probes.portable_page_types") == ["Pages"]


SAME = {"release": "probes.pose_as_another_release", "hardware": "probes.pose_as_another_cpu"}


def test_the_release_and_the_hardware_do_not_count(base, launcher, node, uncached, new_prompt):
    prompt = new_prompt(2 * BLOCK + 1)
    base.store(prompt)
    with checked(launcher, node, None, PORTABLE, uncached, prepare=SAME.values()) as other:
        assert other.hit(prompt) == 2 * BLOCK


DIFFERENT = {
    "weights": {"model": {"seed": 1}},
    "dtype": {"dtype": "bfloat16"},
    "scales": {"prepare": ["probes.scale_the_keys"]},
    "rope": {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}},
    "not-portable": {"settings": {}},
}


@pytest.mark.parametrize("field", DIFFERENT)
def test_an_engine_that_differs_misses(base, launcher, start_engine, node, new_prompt, field):
    prompt, arguments = new_prompt(2 * BLOCK + 1), dict(DIFFERENT[field])
    base.store(prompt)
    model = launcher.model(**arguments.pop("model", {}))
    transfer = connector(node, **arguments.pop("settings", PORTABLE))
    assert start_engine(model, kv_transfer_config=transfer, **arguments).answer(prompt).cached == 0


def test_an_edited_config_misses_under_one_weights_id(launcher, start_engine, node, new_prompt):
    prompt, transfer = new_prompt(2 * BLOCK + 1), connector(node, **PORTABLE, weights_id="same")
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    models = launcher.model(), launcher.model(**rope), launcher.model()
    hits = [start_engine(m, kv_transfer_config=transfer).answer(prompt).cached for m in models]
    assert hits == [0, 0, 2 * BLOCK]


def test_salts_adapters_and_embeddings_keep_apart(base, launcher, start_engine, node, new_prompt):
    more = {"enable_lora": True, "max_lora_rank": 8, "enable_prompt_embeds": True}
    engine = start_engine(kv_transfer_config=connector(node, **PORTABLE), **more)
    lora = {"lora_name": "a", "lora_int_id": 1, "lora_path": launcher.lora(launcher.model())}
    prompt, hits = new_prompt(2 * BLOCK + 1), []
    base.store(prompt)
    for options in [{}, *[{"salt": "a"}, {"lora": lora}] * 2]:
        forget(engine)
        hits.append(engine.answer(prompt, **options).cached // BLOCK)
    for seed in (1, 2, 1):
        forget(engine)
        hits.append(
            engine.call("probes.answer_from_embeddings", seed, len(prompt))["cached"] // BLOCK
        )
    assert hits == [2, 0, 0, 2, 2, 0, 0, 2]
    assert purge(node, salt="a") == 2 * len(holdings(node))


REFUSALS = {
    "a cache of type MambaSpec": (families.GRANITE_4, ["probes.split_mamba_prefills"], {}),
    "a cache of type ChunkedLocalAttentionSpec": (families.LLAMA_4, [], {}),
    "the page layout of CPU_ATTN amx": ({}, ["probes.invent_a_packing"], {}),
    "layerwise loads": ({}, [], {"layerwise": True}),
}


@pytest.mark.parametrize("what", REFUSALS)
def test_the_rest_is_refused_by_name(launcher, start_engine, node, what):
    family, prepare, settings = REFUSALS[what]
    transfer = connector(node, **PORTABLE, **settings)
    with pytest.raises(EngineError, match=f"portable setting does not cover {what}"):
        start_engine(launcher.model(**family), kv_transfer_config=transfer, prepare=prepare)
