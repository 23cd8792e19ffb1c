"""Engines share blocks exactly when the bytes would be the same."""

import shutil

import pytest

from tests.engines.vllm import direct
from tests.engines.vllm.direct import checked, connector, forget, moved, purge
from tests.engines.vllm.harness import BLOCK, random_prompt

PROMPT = random_prompt(4 * BLOCK + 1, "identity")
LORA = {"enable_lora": True, "max_lora_rank": 8}

# By field of the identity: an engine in which it differs.
DIFFERENT = {
    "weights": {"model": {"seed": 1}},
    "architecture": {"hf_overrides": {"rms_norm_eps": 0.01}},
    "dtype": {"dtype": "bfloat16"},
    "kv_dtype": {"mamba_cache_dtype": "float16"},
    "adapters": {**LORA, "lora_target_modules": ["o_proj"]},
    "hardware": {"prepare": ["probes.pose_as_another_cpu"]},
    "release": {"prepare": ["probes.pose_as_another_release"]},
    "block_tokens": {"block_size": 2 * BLOCK},
    "kv_scales": {"prepare": ["probes.scale_the_keys"]},
}
IN_OTHER_TESTS = {"draft", "group", "block_bytes", "layout", "tp", "pp"}
NOT_ON_A_CPU = {"quantization", "media", "backend", "dcp", "pcp"}


@pytest.fixture(scope="module")
def node(start_lasting_node):
    return start_lasting_node(*direct.ROOMY)


@pytest.fixture(scope="module")
def base(launcher, node, uncached):
    with checked(launcher, node, uncached=uncached) as base:
        yield base


def test_every_field_is_part_of_the_namespace(base, node):
    base.store(PROMPT)
    hits = base.engine.call("probes.hits_with_each_field_changed", node.address, PROMPT)
    assert hits == {"": 4} | dict.fromkeys({*DIFFERENT, *IN_OTHER_TESTS, *NOT_ON_A_CPU}, 0)


@pytest.mark.parametrize("field", DIFFERENT)
def test_an_engine_that_differs_misses(base, launcher, start_engine, node, field):
    base.store(PROMPT)
    arguments = dict(DIFFERENT[field])
    model = launcher.model(**arguments.pop("model", {}))
    other = start_engine(model, kv_transfer_config=connector(node), **arguments)
    assert other.call("probes.identity")[field] != base.engine.call("probes.identity")[field]
    assert other.answer(PROMPT).cached == 0


def test_what_leaves_the_bytes_alone_is_no_difference(base, launcher, node, uncached, tmp_path):
    base.store(PROMPT)
    arguments = {
        "served_model_name": "another",
        "seed": 7,
        "max_model_len": 512,
        "max_num_seqs": 2,
        "kv_cache_memory_bytes": 16 << 20,
        "prefix_caching_hash_algo": "sha256_cbor",
        **LORA,
    }
    copy = shutil.copytree(launcher.model(), tmp_path / "tiny")
    with checked(launcher, node, copy, {"transport": "tcp"}, uncached, **arguments) as other:
        assert other.hit(PROMPT) == 4 * BLOCK


def test_a_salt_keeps_its_blocks_apart(base, node):
    base.store(PROMPT)
    hits = [base.hit(PROMPT, salt=salt) for salt in ("a", "b", "a")]
    assert hits == [0, 0, 4 * BLOCK]
    assert purge(node, salt="a") == 4


def test_media_are_part_of_the_keys_from_their_block_on(base, node):
    def keys(*items):
        return base.engine.call("probes.keys_with_media", node.address, PROMPT, BLOCK, items)

    cat, dog, moved_cat = keys(("cat", 70, 9)), keys(("dog", 70, 9)), keys(("cat", 71, 9))
    assert cat == keys(("cat", 70, 9))
    for other in (dog, moved_cat, keys()):
        assert [a == b for a, b in zip(cat, other, strict=True)] == [True, True, False, False]


def test_prompt_embeddings_are_part_of_the_keys(start_engine, node):
    engine = start_engine(kv_transfer_config=connector(node), enable_prompt_embeds=True)
    replies = []
    for seed in (1, 2, 1):
        forget(engine)
        replies.append(engine.call("probes.answer_from_embeddings", seed, 3 * BLOCK + 1))
    assert [reply["cached"] for reply in replies] == [0, 0, 3 * BLOCK]
    assert replies[0]["tokens"] == replies[2]["tokens"] != replies[1]["tokens"]


@pytest.fixture(scope="module")
def adapting(launcher, node):
    with checked(launcher, node, **LORA, max_loras=2) as adapting:
        yield adapting


def adapter(number, folder):
    return {"lora_name": f"adapter-{number}", "lora_int_id": number, "lora_path": str(folder)}


def test_an_adapter_is_known_by_its_files(adapting, launcher, tmp_path):
    first, second = (launcher.lora(launcher.model(), seed) for seed in (1, 2))
    copy = shutil.copytree(first, tmp_path / "copy")
    adapting.store(PROMPT)
    folders = enumerate([first, second, copy], 1)
    hits = [adapting.hit(PROMPT, lora=adapter(*each)) for each in folders]
    assert hits == [0, 0, 4 * BLOCK]


def test_an_adapter_reloaded_under_its_name_is_not_cached(adapting, launcher, node, tmp_path):
    old, new = (launcher.lora(launcher.model(), seed) for seed in (3, 4))
    lora = adapter(10, shutil.copytree(old, tmp_path / "adapter"))
    before = adapting.answer(PROMPT, lora=lora)
    shutil.copytree(new, tmp_path / "adapter", dirs_exist_ok=True)

    # vLLM still has the old weights, whose KV must not be stored under the new files' name.
    assert moved(node, "put_stored_blocks_total", lambda: adapting.hit(PROMPT, lora=lora)) == 0
    for engine in (adapting.engine, adapting.uncached):
        engine.call("probes.remove_adapter", 10)
    forget(adapting.engine)
    after = adapting.answer(PROMPT, lora=lora)
    assert after.cached == 0
    assert after.tokens != before.tokens
    assert adapting.hit(PROMPT, lora=adapter(11, new)) == 0


def test_new_weights_end_the_sharing(base, launcher, start_engine, node, new_prompt):
    newer = launcher.model(seed=1)
    uncached = start_engine(newer, enable_prefix_caching=False)
    base.store(PROMPT)
    with checked(launcher, node, uncached=uncached) as updated:
        updated.engine.call("probes.reload_weights", newer)
        updated.answer(PROMPT)
        fresh = new_prompt(3 * BLOCK + 1)
        assert moved(node, "put_stored_blocks_total", lambda: updated.hit(fresh)) == 0
        assert updated.hit(PROMPT) == 0

        updated.engine.reset(connector=True)
        assert [updated.hit(PROMPT), updated.hit(PROMPT), updated.hit(fresh)] == [0, 4 * BLOCK, 0]
        assert [base.hit(PROMPT), base.hit(fresh)] == [4 * BLOCK, 0]
