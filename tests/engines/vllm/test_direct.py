"""The direct connector with a healthy node, in each way that vLLM can run a step."""

import pytest

import ctxmem
from ctxmem.cli.output import as_plain
from tests.engines.vllm import direct
from tests.engines.vllm.direct import Checked, checked, connector, forget, holdings, moved, purge
from tests.engines.vllm.harness import BLOCK, EngineError
from tests.support import eventually, wire
from tests.support.wire import Type, Wire

CHUNK = 100
MODES = {
    "whole": {},
    "layerwise": {"settings": {"layerwise": True}},
    "async-scheduling": {"prepare": ["probes.schedule_ahead"]},
    "no-local-cache": {"enable_prefix_caching": False},
}


@pytest.fixture(scope="module")
def node(start_lasting_node):
    return start_lasting_node(*direct.ROOMY)


@pytest.fixture(scope="module", params=MODES)
def cached(request, launcher, node, uncached):
    """Its prefills come in chunks that do not end with a block."""
    mode = MODES[request.param]
    with checked(launcher, node, uncached=uncached, max_num_batched_tokens=CHUNK, **mode) as cached:
        yield cached


@pytest.fixture(autouse=True)
def no_pages_leak(request):
    engine = "cached" in request.fixturenames and request.getfixturevalue("cached").engine
    yield
    if engine:
        engine.settle()
        assert engine.call("probes.used_pages") == 0


@pytest.mark.parametrize("length", [1, BLOCK, BLOCK + 1, 4 * BLOCK, 10 * BLOCK + 5])
def test_every_block_before_the_last_token_is_reused(cached, new_prompt, length):
    prompt = new_prompt(length)
    assert cached.hit(prompt) == 0
    assert cached.hit(prompt) == (length - 1) // BLOCK * BLOCK


def test_the_loaded_bytes_decide_the_answer(cached, uncached, node, new_prompt):
    prompt = new_prompt(3 * BLOCK + 1)
    (namespace,) = cached.store(prompt)
    direct.falsify(node, prompt, namespace, 1)
    reply = cached.engine.answer(prompt)
    assert reply.cached == 3 * BLOCK
    assert reply.tokens != uncached.answer(prompt).tokens


def test_pages_are_not_registered_during_a_sleep(cached, new_prompt):
    for hook, registered in (("unregister_kv_caches", False), ("restore_kv_caches", True)):
        for _ in range(2):
            assert bool(cached.engine.call("probes.tell_connector", hook)) == registered
    prompt = new_prompt(BLOCK + 1)
    assert (cached.hit(prompt), cached.hit(prompt)) == (0, BLOCK)


def test_eight_conversations_at_once(cached, new_prompt):
    system = new_prompt(2 * BLOCK + 9)
    cached.converse([system + new_prompt(5 + 13 * i) for i in range(8)], new_prompt, BLOCK)


def test_a_prompt_that_forks_reuses_the_common_blocks(cached, new_prompt):
    prompt = new_prompt(6 * BLOCK)
    cached.answer(prompt)
    assert cached.hit(prompt[: 4 * BLOCK - 1] + new_prompt(50)) == 3 * BLOCK


def test_a_hit_stores_nothing_again(cached, node, new_prompt):
    prompt = new_prompt(5 * BLOCK + 3)
    cached.answer(prompt)
    assert moved(node, "put_duplicate_blocks_total", lambda: cached.hit(prompt)) == 0


@pytest.mark.parametrize("steps", range(6))
def test_an_abort_at_any_step_leaves_only_right_blocks(cached, new_prompt, steps):
    prompt = new_prompt(9 * BLOCK + 3)
    cached.answer(prompt[: 3 * BLOCK + 1], max_tokens=1)
    forget(cached.engine)
    name = cached.submit(prompt)
    cached.engine.step(steps)
    cached.engine.abort(name)
    assert cached.hit(prompt) >= 3 * BLOCK


@pytest.mark.parametrize("mode", MODES)
def test_preempted_requests_resume_from_the_node(launcher, node, uncached, new_prompt, mode):
    prompts = [new_prompt(2 * BLOCK + i) for i in range(8)]
    small = {"num_gpu_blocks_override": 26, "max_model_len": 512}
    with checked(launcher, node, uncached=uncached, **small, **MODES[mode]) as cached:
        loaded = node.counters()["get_hit_blocks_total"]
        replies = cached.generate(prompts, max_tokens=4 * BLOCK)
        assert sum(reply.preemptions for reply in replies) >= 4
        assert node.counters()["get_hit_blocks_total"] > loaded
        assert cached.engine.call("probes.used_pages") == 0
        for prompt, reply in zip(prompts, replies, strict=True):
            assert cached.hit(prompt + reply.tokens) >= 5 * BLOCK


@pytest.fixture(scope="module")
def plain(launcher, node, uncached):
    with checked(launcher, node, uncached=uncached) as plain:
        yield plain


def test_only_what_vllm_lacks_is_loaded(plain, node, new_prompt):
    prompt = new_prompt(8 * BLOCK + 1)
    plain.store(prompt)
    plain.answer(prompt[: 3 * BLOCK + 1], max_tokens=1)
    assert moved(node, "get_hit_blocks_total", lambda: plain.answer(prompt)) == 5


def test_turns_that_alternate_between_replicas_all_hit(plain, launcher, node, uncached, new_prompt):
    with checked(launcher, node, uncached=uncached) as other:
        prompt, known = new_prompt(100), 0
        for replica in [plain, other] * 3:
            reply = replica.answer(prompt, max_tokens=40)
            assert reply.cached == known // BLOCK * BLOCK
            known = len(prompt) + 39
            prompt = prompt + reply.tokens + new_prompt(30)


def test_layers_compute_while_later_ones_load(launcher, node, new_prompt):
    model = launcher.model(num_hidden_layers=3)
    with checked(launcher, node, model, {"layerwise": True}) as cached:
        prompt = new_prompt(4 * BLOCK + 1)
        cached.store(prompt)
        cached.engine.call("probes.watch_layers")
        assert cached.hit(prompt, max_tokens=1) == 4 * BLOCK
        assert list(map(len, cached.engine.call("probes.awaited_layers"))) == [2, 1, 0]


def test_one_engine_prefills_and_another_decodes(start_engine, node, uncached, new_prompt):
    prefill = start_engine(kv_transfer_config=connector(node, "kv_producer"))
    transfer = connector(node, "kv_consumer", timeout=60)
    decode = Checked(start_engine(kv_transfer_config=transfer), uncached, node)
    prompt = new_prompt(7 * BLOCK + 4)
    params = {"do_remote_decode": True, "ctxmem_session": "handed over"}
    handover = prefill.answer(prompt, max_tokens=1, params=params).params
    assert handover["ctxmem_session"] == "handed over"
    assert decode.answer(prompt, params=handover).cached == 7 * BLOCK

    # Its blocks may still be on their way when a prefill has answered.
    prompt = new_prompt(7 * BLOCK + 4)
    name = decode.submit(prompt, params=handover)
    assert decode.engine.step(20)[name] == "WAITING"
    prefill.answer(prompt, max_tokens=1)
    assert decode.finish(name, prompt).cached == 7 * BLOCK

    assert moved(node, "put_stored_blocks_total", lambda: decode.answer(new_prompt(100))) == 0
    forget(prefill)
    assert prefill.answer(prompt).cached == 0


def test_a_decode_computes_what_a_prefill_never_delivers(launcher, node, uncached, new_prompt):
    with checked(launcher, node, settings={"timeout": 0.5}, uncached=uncached) as decode:
        assert decode.answer(new_prompt(100), params={"ctxmem_tokens": 100}).cached == 0


def test_a_decode_that_is_told_nothing_waits_for_a_put_under_way(
    launcher, node, uncached, new_prompt
):
    prompt = new_prompt(4 * BLOCK + 4)
    with checked(launcher, node, None, {"timeout": 60}, uncached) as decode:
        (identity,) = decode.store(prompt)
        with ctxmem.connect(node.address) as client, Wire(node.address) as prefill:
            cache = client.namespace(**as_plain(identity))
            keys, data = cache.keys(prompt), bytearray(4 * cache.block_bytes)
            assert cache.get(keys, data).ok.all()
            purge(node, tenant="default")
            prefill.greet()
            prefill.send(wire.put(cache._space, keys, [cache.block_bytes] * 4))
            prefill.expect(Type.PUT_STATE)
            name = decode.submit(prompt)
            assert decode.engine.step(300)[name] == "WAITING"
            prefill.send(wire.fill() + data)
            prefill.expect(Type.PUT_STATE)
        assert decode.finish(name, prompt).cached == 4 * BLOCK


def test_a_stock_session_id_labels_blocks(plain, node, new_prompt):
    plain.answer(new_prompt(3 * BLOCK), session="stock")
    plain.answer(new_prompt(2 * BLOCK), session="stock", params={"ctxmem_session": "given"})
    assert [holdings(node, session=name)[0].blocks for name in ("stock", "given")] == [3, 2]


def test_blocks_carry_their_session(plain, node, new_prompt):
    plain.answer(new_prompt(3 * BLOCK), params={"ctxmem_session": "chat-17"})
    assert [each.blocks for each in holdings(node, session="chat-17")] == [3]


def test_a_hint_follows_the_last_block_of_its_turn(start_engine, node, new_prompt):
    engine = start_engine(kv_transfer_config=connector(node))
    engine.call("probes.watch_hints")
    turns = [
        {"ctxmem_hint": "person"},
        {"ctxmem_session": "no hint"},
        {"ctxmem_session": "handed on", "ctxmem_hint": "person", "do_remote_decode": True},
        {"ctxmem_session": "agent", "ctxmem_hint": "tool_call"},
    ]
    replies = [engine.answer(new_prompt(3 * BLOCK - 7), params=params) for params in turns]
    assert replies[2].params["ctxmem_hint"] == "person"
    assert eventually(lambda: engine.call("probes.hints")) == [["tool_call", True, 3]]


@pytest.mark.parametrize("value", [17, "", "x" * 2000, ["a"], "\ud800"], ids=range(5))
def test_bad_parameters_cost_a_request_nothing(plain, new_prompt, value):
    prompt = new_prompt(2 * BLOCK + 1)
    names = ("ctxmem_session", "ctxmem_hint", "ctxmem_tokens")
    plain.answer(prompt, params=dict.fromkeys(names, value))
    assert plain.hit(prompt) == 2 * BLOCK


def test_blocks_expire_after_their_ttl(launcher, node, uncached, new_prompt):
    with checked(launcher, node, settings={"ttl": 0.2}, uncached=uncached) as cached:
        expired = node.counters()["expired_blocks_total"]
        cached.answer(new_prompt(3 * BLOCK))
        eventually(lambda: node.counters()["expired_blocks_total"] == expired + 3)


def test_prompt_logprobs_are_computed_and_not_loaded(plain, new_prompt):
    prompt = new_prompt(3 * BLOCK)
    plain.answer(prompt)
    assert plain.hit(prompt, prompt_logprobs=0) == 0


def test_a_forward_pass_that_raises_stores_nothing(start_engine, node, new_prompt):
    engine = start_engine(kv_transfer_config=connector(node))
    engine.call("probes.break_the_next_forward")
    with pytest.raises(EngineError, match="the forward pass broke"):
        engine.answer(new_prompt(3 * BLOCK), params={"ctxmem_session": "broken"})
    engine.close()  # which waits for any save
    assert not holdings(node, session="broken")


@pytest.mark.slow
def test_rejected_guesses_are_not_stored(launcher, node, uncached, new_prompt):
    guessing = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 1}
    with checked(launcher, node, uncached=uncached, speculative_config=guessing) as cached:
        cached.converse([new_prompt(300 + i) for i in range(4)], new_prompt, BLOCK)
