"""A real model behind Dynamo's frontend and KV router, beside a plain vLLM of another release."""

import random

import pytest
from tokenizers import Tokenizer

from tests.engines.dynamo.deployment import ANSWER_TOKENS, DEVICE_BLOCKS, Deployment
from tests.engines.support import MODEL
from tests.engines.vllm.direct import connector, purge
from tests.engines.vllm.harness import BLOCK, Launcher, download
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
