"""The tier below vLLM's own offloading, in real engines."""

import shutil

import pytest

from tests.engines.vllm.direct import ROOMY, falsify, holdings, purge
from tests.engines.vllm.harness import BLOCK, EngineError, random_prompt
from tests.engines.vllm.tiering import WORKERS, ctxmem_tier, forget, from_the_node
from tests.support import eventually

EVENTS = {"enable_kv_cache_events": True, "publisher": "null"}
LORA = {"enable_lora": True, "max_lora_rank": 8}


@pytest.fixture(scope="module")
def tier_node(start_lasting_node):
    return start_lasting_node(*ROOMY)


@pytest.fixture(scope="module")
def lasting_engine(launcher, tier_node):
    tier = ctxmem_tier(tier_node.address)
    with launcher.start(kv_transfer_config=tier, kv_events_config=EVENTS) as engine:
        yield engine


@pytest.fixture
def engine(lasting_engine, tier_node):
    """Connected to the node, whatever the last test did to that."""
    if tier_node.running:
        tier_node.thaw()
    else:
        tier_node.start()
    await_hits(lasting_engine)
    lasting_engine.events()
    yield lasting_engine
    lasting_engine.settle()
    assert not lasting_engine.call("tier_on_cpu.leftovers")


@pytest.fixture
def start_tiered(start_engine, engine, tier_node):
    """Another engine on the same node."""

    def start(*model, tier=None, **arguments):
        tier = ctxmem_tier(tier_node.address, **(tier or {}))
        return start_engine(*model, kv_transfer_config=tier, **arguments)

    return start


@pytest.fixture
def blocks(new_prompt):
    """`blocks(count)` is a new prompt of that many full blocks, and a little more."""
    return lambda count: new_prompt(count * BLOCK + 5)


def await_hits(engine):
    prompt = random_prompt(BLOCK + 1)
    eventually(lambda: from_the_node(engine, prompt).cached)


def test_a_fresh_engine_reuses_every_full_block(start_tiered, uncached, blocks):
    prompt = blocks(9)
    right = uncached.answer(prompt).tokens
    first = start_tiered()
    cold = first.answer(prompt)
    first.close()
    # vLLM's own hashes of the blocks are all different now.
    second = start_tiered(env={"PYTHONHASHSEED": "7"}, prefix_caching_hash_algo="sha256_cbor")
    warm = from_the_node(second, prompt)
    assert (cold.cached, cold.tokens) == (0, right)
    assert (warm.cached, warm.tokens) == (9 * BLOCK, right)


@pytest.mark.slow
def test_its_blocks_are_in_vllms_metrics(start_tiered, blocks):
    engine, prompt = start_tiered(disable_log_stats=False), blocks(4)
    engine.answer(prompt)
    assert from_the_node(engine, prompt).cached == 4 * BLOCK
    engine.answer(blocks(0))  # vLLM collects them with each step
    counted = engine.call("probes.connector_blocks")
    assert (counted["save/shm/ok"], counted["load/shm/ok"]) == (4, 4)


def test_the_nodes_bytes_decide_the_answer(engine, tier_node, blocks):
    prompt = blocks(3)
    purge(tier_node, tenant="default")
    right = engine.answer(prompt).tokens
    (held,) = holdings(tier_node)
    falsify(tier_node, prompt, held.identity, 2)
    reply = from_the_node(engine, prompt)
    assert reply.cached == 3 * BLOCK
    assert reply.tokens != right


@pytest.mark.parametrize("length", [1, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK])
def test_prompts_that_end_near_a_block_boundary(engine, uncached, length, new_prompt):
    prompt = new_prompt(length)
    engine.answer(prompt)
    reply = from_the_node(engine, prompt)
    assert reply.tokens == uncached.answer(prompt).tokens
    assert reply.cached == length // BLOCK * BLOCK


def test_conversations_that_alternate_between_a_cramped_engine_and_another(
    engine, start_tiered, uncached, new_prompt
):
    cramped = start_tiered(num_gpu_blocks_override=20, max_model_len=512, max_num_batched_tokens=80)
    talks, preemptions = [new_prompt(50 + 7 * number) for number in range(8)], 0
    stored = [0] * len(talks)
    for replica in (cramped, engine, cramped, engine):
        forget(replica)
        replies = replica.generate(talks, max_tokens=40)
        right = uncached.generate(talks, max_tokens=40)
        assert [reply.tokens for reply in replies] == [reply.tokens for reply in right]
        assert [reply.cached for reply in replies] == stored
        assert not replica.call("tier_on_cpu.leftovers")
        preemptions += sum(reply.preemptions for reply in replies)
        stored = [len(talk) // BLOCK * BLOCK for talk in talks]
        talks = [t + r.tokens + new_prompt(9) for t, r in zip(talks, replies, strict=True)]
    assert preemptions


def test_tcp_shares_with_shared_memory(engine, start_tiered, uncached, blocks):
    remote, prompts = start_tiered(tier={"settings": {"transport": "tcp"}}), [blocks(3), blocks(3)]
    for writer, reader, prompt in zip((engine, remote), (remote, engine), prompts, strict=True):
        writer.answer(prompt)
        reply = from_the_node(reader, prompt)
        assert (reply.cached, reply.tokens) == (3 * BLOCK, uncached.answer(prompt).tokens)


def test_answers_are_stored_too_if_vllm_offers_them(start_tiered, uncached, blocks):
    engine, prompt = start_tiered(tier={"offload_prompt_only": False}), blocks(1)
    talk = prompt + engine.answer(prompt, max_tokens=2 * BLOCK).tokens
    reply = from_the_node(engine, talk)
    assert (reply.cached, reply.tokens) == (3 * BLOCK, uncached.answer(talk).tokens)


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks_share_with_their_like_only(engine, start_tiered, uncached, split, blocks):
    pair, prompt = start_tiered(**{split: 2}, **WORKERS), blocks(4)
    engine.answer(prompt)
    replies = [from_the_node(pair, prompt) for _ in range(2)]
    assert [reply.cached for reply in replies] == [0, 4 * BLOCK]
    assert [reply.tokens for reply in replies] == [uncached.answer(prompt).tokens] * 2


def test_a_pool_shorter_than_the_prompt_takes_its_head(engine, start_tiered, uncached, blocks):
    small, prompt = start_tiered(tier={"pool": "256KiB"}), blocks(10)  # four blocks
    engine.answer(prompt)
    reply = small.answer(prompt)
    assert (reply.cached, reply.tokens) == (4 * BLOCK, uncached.answer(prompt).tokens)


def test_a_hint_follows_the_turns_last_store(engine, blocks):
    engine.call("tier_on_cpu.watch_hints")
    turn = {"ctxmem_session": "hinted", "ctxmem_hint": "tool_call"}
    engine.answer(blocks(5), max_tokens=1, params=turn)
    assert eventually(lambda: engine.call("tier_on_cpu.hints")) == [["tool_call", 5, True]]


# Faults


def test_a_node_that_is_absent_at_the_start(engine, tier_node, start_tiered, uncached, blocks):
    tier_node.kill()
    early, prompt = start_tiered(), blocks(3)
    assert early.answer(prompt).tokens == uncached.answer(prompt).tokens
    tier_node.start()
    await_hits(early)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("moment", ["lookup", "load", "store"])
def test_an_outage_costs_only_a_recompute(engine, tier_node, uncached, fault, moment, blocks):
    prompts = [blocks(3), blocks(4)]
    right = [reply.tokens for reply in uncached.generate(prompts)]
    if moment != "store":
        engine.generate(prompts)
    forget(engine)
    if moment == "lookup":
        getattr(tier_node, fault)()
    names = [engine.submit(prompt) for prompt in prompts]
    if moment == "load":
        engine.call("tier_on_cpu.step_until_a_load")
        getattr(tier_node, fault)()
        engine.call("tier_on_cpu.release_loads")
    if moment == "store":
        eventually(lambda: "RUNNING" in engine.step().values())
        getattr(tier_node, fault)()
    assert [(r.cached, r.tokens) for r in engine.finish(*names)] == [(0, each) for each in right]
    engine.settle()

    tier_node.thaw() if fault == "freeze" else tier_node.start()
    await_hits(engine)
    engine.generate(prompts)
    forget(engine)
    replies = engine.generate(prompts)
    assert [(r.cached, r.tokens) for r in replies] == [(3 * BLOCK, right[0]), (4 * BLOCK, right[1])]


@pytest.mark.parametrize("lost", range(3))
def test_a_block_that_goes_between_lookup_and_load(engine, tier_node, uncached, lost, blocks):
    prompt = blocks(3)
    sessions = [f"{prompt[:4]}{block}" for block in range(3)]
    for block, session in enumerate(sessions):
        engine.answer(prompt[: (block + 1) * BLOCK + 1], params={"ctxmem_session": session})
    forget(engine)
    name = engine.submit(prompt)
    engine.call("tier_on_cpu.step_until_a_load")
    purge(tier_node, session=sessions[lost])
    engine.call("tier_on_cpu.release_loads")
    (reply,) = engine.finish(name)
    assert (reply.cached, reply.tokens) == (lost * BLOCK, uncached.answer(prompt).tokens)
    assert from_the_node(engine, prompt).cached == 3 * BLOCK


def test_the_node_regains_a_prefix_that_the_engine_still_holds(engine, tier_node, blocks):
    prompt, salt = blocks(3), "regained"
    engine.answer(prompt, salt=salt)
    purge(tier_node, salt=salt)
    assert engine.answer(prompt, salt=salt).cached == 3 * BLOCK
    assert from_the_node(engine, prompt, salt=salt).cached == 3 * BLOCK


def test_an_abort_during_a_load(engine, uncached, blocks):
    prompt = blocks(3)
    engine.answer(prompt)
    forget(engine)
    name = engine.submit(prompt)
    engine.call("tier_on_cpu.step_until_a_load")
    engine.call("tier_on_cpu.release_loads")
    engine.abort(name)
    reply = engine.answer(prompt)
    assert (reply.cached, reply.tokens) == (3 * BLOCK, uncached.answer(prompt).tokens)


# Identity


def test_a_salt_has_its_own_blocks_and_a_purge_finds_them(engine, tier_node, blocks):
    prompt = blocks(2)
    engine.answer(prompt, salt="one")
    hits = [from_the_node(engine, prompt, salt=salt).cached for salt in (None, "two", "one")]
    assert hits == [0, 0, 2 * BLOCK]
    purge(tier_node, salt="one")
    assert from_the_node(engine, prompt, salt="one").cached == 0


@pytest.mark.parametrize("change", ["weights", "settings"])
def test_an_engine_of_the_same_shape_misses(engine, start_tiered, launcher, change, blocks):
    if change == "weights":
        other = start_tiered(launcher.model(seed=1))
    else:
        other = start_tiered(hf_overrides={"rms_norm_eps": 0.1})
    prompt = blocks(2)
    engine.answer(prompt)
    assert [from_the_node(other, prompt).cached for _ in range(2)] == [0, 2 * BLOCK]


def test_an_adapter_is_known_by_its_files(start_tiered, launcher, tmp_path, blocks):
    engine, prompt = start_tiered(**LORA), blocks(2)
    one, two = (launcher.lora(launcher.model(), seed) for seed in (0, 1))

    def ask(name, number, path, **more):
        lora = {"lora_name": name, "lora_int_id": number, "lora_path": str(path), **more}
        return from_the_node(engine, prompt, lora=lora)

    engine.answer(prompt)
    first = ask("one", 1, one)
    copy = ask("copy", 2, shutil.copytree(one, tmp_path / "copy"))
    assert (first.cached, copy.cached, copy.tokens) == (0, 2 * BLOCK, first.tokens)

    # The engine keeps the old adapter in memory, whose KV must not pass for the new one's.
    shutil.copytree(two, tmp_path / "copy", dirs_exist_ok=True)
    assert ask("copy", 2, tmp_path / "copy").tokens == first.tokens
    second = ask("two", 3, two)
    assert second.cached == 0
    assert second.tokens != first.tokens
    reloaded = ask("copy", 2, tmp_path / "copy", load_inplace=True)
    assert (reloaded.cached, reloaded.tokens) == (0, second.tokens)


@pytest.mark.parametrize("reset", [True, False])
def test_new_weights_end_the_sharing(engine, start_tiered, launcher, uncached, reset, blocks):
    updated, old, new = start_tiered(), blocks(2), blocks(2)
    engine.answer(old)
    updated.call("probes.reload_weights", launcher.model(seed=1))
    if reset:
        updated.reset(connector=True)
    assert updated.answer(new).tokens != uncached.answer(new).tokens
    assert from_the_node(engine, new).cached == 0
    assert [from_the_node(updated, old).cached for _ in range(2)] == [0, 2 * BLOCK]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("connector", "needs the kv_connector CtxmemOffloadingConnector"),
        ("setting", "adress: Extra inputs are not permitted"),
    ],
)
def test_a_mistake_stops_the_start(start_engine, tier_node, mistake, message):
    if mistake == "connector":
        stock = {"kv_connector": "OffloadingConnector", "kv_connector_module_path": None}
        config = ctxmem_tier(tier_node.address) | stock
    else:
        config = ctxmem_tier(tier_node.address, settings={"adress": tier_node.address})
    with pytest.raises(EngineError, match=message):
        start_engine(kv_transfer_config=config)


# Events


def listed(events, kind, medium, field="block_hashes"):
    wanted = [e for e in events if (e["type"], e.get("medium")) == (kind, medium)]
    return [item for event in wanted for item in event[field]]


@pytest.mark.parametrize("blocks_per_chunk", [1, 2])
def test_routers_hear_what_the_node_gains_and_loses(
    engine, start_tiered, tier_node, blocks_per_chunk, blocks
):
    if blocks_per_chunk > 1:
        engine = start_tiered(tier={"blocks_per_chunk": 2}, kv_events_config=EVENTS)
    prompt, salt = blocks(4), f"chunks of {blocks_per_chunk}"
    right = engine.answer(prompt, salt=salt).tokens
    events = engine.events()
    hashes = listed(events, "BlockStored", "GPU")
    assert listed(events, "BlockStored", "STORAGE") == hashes
    assert listed(events, "BlockStored", "STORAGE", "token_ids") == prompt[: 4 * BLOCK]
    reply = from_the_node(engine, prompt, salt=salt)
    assert (reply.cached, reply.tokens) == (4 * BLOCK, right)

    purge(tier_node, salt=salt)
    removed = set()

    def all_removed():
        engine.answer([5], max_tokens=1)  # vLLM publishes only when it steps
        removed.update(listed(engine.events(), "BlockRemoved", "STORAGE"))
        return removed >= set(hashes)

    eventually(all_removed)
