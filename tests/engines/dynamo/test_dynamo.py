"""A real model behind Dynamo's frontend and KV router, beside a plain vLLM of another release."""

import contextlib
import itertools
import random

import pytest
from tokenizers import Tokenizer

from tests.engines.dynamo.deployment import ANSWER_TOKENS, DEVICE_BLOCKS, START_SECONDS, Deployment
from tests.engines.support import MODEL
from tests.engines.vllm.direct import checked, connector, holdings, purge
from tests.engines.vllm.harness import BLOCK, Launcher, download, random_prompt
from tests.engines.vllm.portable import PORTABLE
from tests.support import eventually

# The first test may have to install both engines and compile their kernels.
pytestmark = pytest.mark.timeout(3600)

BLOCKS = 4


@pytest.fixture(scope="module")
def model():
    return download(MODEL)


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer.from_file(f"{model}/tokenizer.json")


@pytest.fixture(scope="module")
def node(start_lasting_node):
    return start_lasting_node("--dram", "256MiB")


@pytest.fixture(scope="module")
def dynamo(tmp_path_factory, model, node):
    with Deployment(tmp_path_factory.mktemp("dynamo")) as deployment:
        deployment.start(model, node)
        yield deployment


@pytest.fixture(scope="module")
def plain(tmp_path_factory, model, node):
    with (
        Launcher(tmp_path_factory.mktemp("vllm")) as launcher,
        launcher.start(model, kv_transfer_config=connector(node)) as engine,
    ):
        yield engine


@pytest.fixture
def new_prompt(tokenizer, request):
    """Each has its answer in its first block, so that the answer depends on what is loaded."""
    numbers = random.Random(request.node.name)

    def make():
        filler = tokenizer.encode("The sky is blue and the grass is green. " * 20).ids
        head = tokenizer.encode(f"The secret code is {numbers.randrange(10**6)}. ").ids
        tail = tokenizer.encode("\nOnce more: the secret code is").ids
        return (head + filler)[: BLOCKS * BLOCK] + tail

    return make


def push_off_the_device(dynamo):
    dynamo.answer(random.choices(range(100, 20000), k=(DEVICE_BLOCKS - 3) * BLOCK))
    dynamo.answer(random.choices(range(100, 20000), k=3 * BLOCK))


@pytest.mark.brief
def test_a_worker_reuses_what_plain_vllm_stored(dynamo, plain, new_prompt, tokenizer):
    prompt = new_prompt()
    cold = plain.answer(prompt, max_tokens=ANSWER_TOKENS)
    assert cold.cached == 0
    assert dynamo.answer(prompt) == (tokenizer.decode(cold.tokens), BLOCKS * BLOCK)


def test_plain_vllm_reuses_what_a_worker_stored(dynamo, plain, new_prompt, tokenizer):
    prompt = new_prompt()
    cold = dynamo.answer(prompt)
    eventually(lambda: dynamo.overlap(prompt) == (BLOCKS, BLOCKS))
    push_off_the_device(dynamo)  # by then its saves have ended
    warm = plain.answer(prompt, max_tokens=ANSWER_TOKENS)
    assert (cold.cached, warm.cached) == (0, BLOCKS * BLOCK)
    assert tokenizer.decode(warm.tokens) == cold.text


def test_a_salt_has_its_own_blocks_under_dynamos_prefix(dynamo, plain, new_prompt):
    prompt = new_prompt()
    plain.answer(prompt, salt="dynamo-cache-salt:one")
    hits = [dynamo.answer(prompt, nvext={"cache_salt": salt}).cached for salt in ("two", "one")]
    assert hits == [0, BLOCKS * BLOCK]


def test_dynamos_session_labels_the_blocks(dynamo, node, new_prompt):
    dynamo.answer(new_prompt(), headers={"x-dynamo-session-id": "agent-7"})
    eventually(lambda: [each.blocks for each in holdings(node, session="agent-7")] == [BLOCKS])


def test_the_two_releases_share_portable_blocks(tmp_path_factory, node):
    with contextlib.ExitStack() as stack:
        folders = (tmp_path_factory.mktemp(name) for name in ("new", "old"))
        launchers = list(map(stack.enter_context, map(Launcher, folders, ("vllm", "dynamo"))))
        model = launchers[0].model()
        engines = [stack.enter_context(checked(each, node, model, PORTABLE)) for each in launchers]
        for writer, reader in itertools.permutations(engines):
            prompt = random_prompt(BLOCKS * BLOCK + 3)
            writer.answer(prompt)
            assert reader.hit(prompt) == BLOCKS * BLOCK
            name = reader.submit(prompt)
            reader.engine.step()
            reader.engine.reset(running=True, connector=True)
            reader.finish(name, prompt)


def test_a_second_turn_hits_on_another_prefill_worker(
    tmp_path, model, start_node, plain, new_prompt, tokenizer
):
    node, prefills = start_node("--dram", "256MiB"), ("prefill-1", "prefill-2")
    with Deployment(tmp_path) as fleet:
        for name in (*prefills, "decode"):
            fleet.start_beside_nixl(name, model, node, name.partition("-")[0])
        fleet.start_frontend("round-robin")
        for name in prefills:
            eventually(lambda name=name: "Registered base model" in fleet.log(name), START_SECONDS)

        def hits_on_the_second_worker():
            """The router takes the prefill workers in turn, once it knows of both."""
            prompt, loaded = new_prompt(), node.counters()["get_hit_blocks_total"]
            right = tokenizer.decode(plain.answer(prompt, max_tokens=ANSWER_TOKENS).tokens)
            assert fleet.answer(prompt) == (right, 0)
            assert node.counters()["get_hit_blocks_total"] == loaded  # NIXL has handed it over
            assert fleet.answer(prompt) == (right, BLOCKS * BLOCK)
            return node.counters()["get_hit_blocks_total"] == loaded + BLOCKS

        eventually(hits_on_the_second_worker)
        eventually(lambda: "Num successful transfers" in fleet.log("decode"))


def test_the_router_knows_what_only_the_node_holds(dynamo, node, new_prompt):
    prompt = new_prompt()
    cold = dynamo.answer(prompt)
    push_off_the_device(dynamo)
    eventually(lambda: dynamo.overlap(prompt) == (0, BLOCKS))
    assert dynamo.answer(prompt) == (cold.text, BLOCKS * BLOCK)
    push_off_the_device(dynamo)
    eventually(lambda: dynamo.overlap(prompt) == (0, BLOCKS))

    purge(node, tenant="default")
    # vLLM publishes events only while it has work.
    eventually(lambda: dynamo.answer([100]) and dynamo.overlap(prompt) == (0, 0))


def test_requests_succeed_while_the_node_is_away(dynamo, node, new_prompt):
    prompt = new_prompt()
    cold = dynamo.answer(prompt)
    push_off_the_device(dynamo)
    node.kill()
    assert dynamo.answer(prompt) == (cold.text, 0)
    node.start()

    def hits_again():
        push_off_the_device(dynamo)
        answer = dynamo.answer(prompt)
        assert answer.text == cold.text
        return answer.cached == BLOCKS * BLOCK

    eventually(hits_again)
