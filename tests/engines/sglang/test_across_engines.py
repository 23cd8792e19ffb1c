"""vLLM, SGLang and transformers answer from each other's portable blocks."""

import contextlib
import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM

from ctxmem.connectors.portable.model import ALIKE_IN_ALL_ENGINES
from ctxmem.connectors.transformers import PrefixCache
from tests.engines.inside import purge
from tests.engines.sglang.models import CONFIGS
from tests.engines.sglang.server import connect_flags, new_prompt
from tests.engines.vllm import families
from tests.engines.vllm.direct import ROUNDING, connector, forget
from tests.engines.vllm.harness import Launcher
from tests.engines.vllm.portable import PORTABLE, swap_heads
from tests.support import WAIT_SECONDS

pytestmark = pytest.mark.timeout(1800)

MODELS = {
    "llama": {},
    "qwen2": families.QWEN_2,
    "qwen3": families.QWEN_3,
    "cohere2": CONFIGS["window"] | {"head_dim": None, "tie_word_embeddings": True},
    "deepseek_v3": families.DEEPSEEK_V3 | {"moe_layer_freq": 1},
}
# transformers drops the tokens before a window, and caches MLA in a form of its own.
IN_TRANSFORMERS = {"llama", "qwen2", "qwen3"}
STORED = 320


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    with Launcher(tmp_path_factory.mktemp("vllm")) as launcher:
        yield launcher


@contextlib.contextmanager
def in_vllm(launcher, folder, node, block):
    transfer = connector(node, **PORTABLE, timeout=WAIT_SECONDS)
    with launcher.start(folder, kv_transfer_config=transfer, block_size=block) as engine:

        def answer(prompt, salt):
            forget(engine)
            reply = engine.answer(prompt, salt=salt, logprobs=0)
            return reply.cached, reply.tokens, reply.logprob

        yield answer


@contextlib.contextmanager
def in_sglang(server, folder, node, block, ranks):
    flags = [*connect_flags(node.address, "--portable"), "--page-size", block, "--tp-size", ranks]
    with server(folder, *flags) as live:

        def answer(prompt, salt):
            reply, logprob = live.score(prompt, cache_salt=salt)
            return reply.loaded, reply.tokens, logprob

        yield answer


@contextlib.contextmanager
def in_transformers(folder, node, block):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with PrefixCache(model, node.address, block_tokens=block, portable=True) as store:

        @torch.no_grad()
        def answer(prompt, salt):
            cache = store.restore(prompt, salt=salt or "")
            cached, tokens, logprob = cache.get_seq_length(), list(prompt), 0.0
            for _ in range(8):
                rest = torch.tensor([tokens[cache.get_seq_length() :]])
                best = model(rest, past_key_values=cache).logits[0, -1].log_softmax(0).max(0)
                tokens, logprob = [*tokens, int(best.indices)], logprob + float(best.values)
            store.save(prompt, cache, salt=salt or "")
            return cached, tokens[len(prompt) :], logprob

        yield answer


def test_every_model_that_is_said_to_be_alike_is_tested():
    assert set(MODELS) == ALIKE_IN_ALL_ENGINES


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        pytest.param("llama", 1, marks=pytest.mark.brief),
        ("llama", 2),
        *[(k, 1) for k in MODELS][1:],
    ],
)
def test_each_engine_answers_from_each_others_blocks(kind, ranks, launcher, server, node):
    folder, block = launcher.model(**MODELS[kind]), 16 if kind == "deepseek_v3" else 32
    with contextlib.ExitStack() as stack:
        engines = [in_vllm(launcher, folder, node, block)]
        engines += [in_sglang(server, folder, node, block, ranks)]
        engines += [in_transformers(folder, node, block)] if kind in IN_TRANSFORMERS else []
        pairs = itertools.permutations(map(stack.enter_context, engines), 2)
        for seed, (writer, reader) in enumerate(pairs):
            prompt = new_prompt(seed)
            cached, tokens, logprob = reader(prompt, "no other engine has this salt")
            assert cached == 0
            for salt in ("pepper", None):
                purge(node)
                assert writer(prompt, salt)[0] == 0
                assert reader(prompt, salt) == (
                    STORED,
                    tokens,
                    pytest.approx(logprob, abs=ROUNDING),
                )
            if kind == "llama":
                swap_heads(node, prompt)
                cached, _, misled = reader(prompt, None)
                assert cached == STORED
                assert abs(misled - logprob) > 10 * ROUNDING
