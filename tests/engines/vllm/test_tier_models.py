"""The tier with models whose cache is not one group of plain attention."""

import contextlib
from typing import NamedTuple

import pytest

from tests.engines.vllm import families
from tests.engines.vllm.direct import DOOMED, ROOMY, ROUNDING, doom, holdings, lose, moved, purge
from tests.engines.vllm.harness import BLOCK, Engine, EngineError
from tests.engines.vllm.tiering import WORKERS, ctxmem_tier, forget

pytestmark = pytest.mark.slow


class Pair(NamedTuple):
    engine: Engine
    uncached: Engine

    def check(self, prompts, replies):
        right = self.uncached.generate(prompts, logprobs=0)
        assert [reply.tokens for reply in replies] == [reply.tokens for reply in right]
        logprobs = [reply.logprob for reply in right]
        assert [reply.logprob for reply in replies] == pytest.approx(logprobs, abs=ROUNDING)

    def hits(self, *prompts):
        """How many tokens of each the node supplies, given that the answers are right."""
        forget(self.engine)
        replies = self.engine.generate(prompts, logprobs=0)
        self.check(prompts, replies)
        return [reply.cached for reply in replies]


@pytest.fixture(scope="module")
def node(start_lasting_node):
    return start_lasting_node(*ROOMY)


@pytest.fixture(autouse=True)
def empty_node(node):
    purge(node, tenant="default")


@contextlib.contextmanager
def pair(launcher, node, family, prepare=(), **arguments):
    model, tier = launcher.model(**family), ctxmem_tier(node.address, "16MiB")
    with (
        launcher.start(model, prepare=prepare, enable_prefix_caching=False) as uncached,
        launcher.start(model, prepare=prepare, kv_transfer_config=tier, **arguments) as engine,
    ):
        yield Pair(engine, uncached)


@pytest.fixture(scope="module")
def window(launcher, node):
    with pair(launcher, node, families.GEMMA_3) as engines:
        yield engines


@pytest.fixture(scope="module")
def recurrent(launcher, node):
    with pair(launcher, node, families.GRANITE_4, ["probes.split_mamba_prefills"]) as engines:
        yield engines


@pytest.fixture(params=["window", "recurrent"])
def hybrid(request):
    return request.getfixturevalue(request.param)


def test_eight_conversations_at_once(hybrid, new_prompt):
    talks, stored = [new_prompt(70 + 13 * number) for number in range(8)], [0] * 8
    for _ in range(3):
        assert hybrid.hits(*talks) == stored
        stored = [(len(talk) - 1) // BLOCK * BLOCK for talk in talks]
        talks = [talk + new_prompt(45) for talk in talks]


@pytest.mark.parametrize("group", [0, 1])
def test_a_hit_ends_where_every_group_can_be_restored(hybrid, node, new_prompt, group):
    prompt = new_prompt(8 * BLOCK + 1)
    hybrid.hits(prompt[: 3 * BLOCK + 1])
    hybrid.hits(prompt)
    lose(node, prompt, holdings(node)[group].identity, 7)
    (hit,) = hybrid.hits(prompt)
    assert 3 * BLOCK <= hit < 8 * BLOCK
    assert hybrid.hits(prompt) == [8 * BLOCK]


@pytest.mark.parametrize("group", [0, 1])
def test_a_groups_block_goes_between_lookup_and_load(hybrid, node, new_prompt, group):
    prompt, engine = new_prompt(6 * BLOCK + 1), hybrid.engine
    hybrid.hits(prompt)
    doom(node, prompt, holdings(node)[group].identity, 5)
    forget(engine)
    name = engine.submit(prompt, logprobs=0)
    engine.call("tier_on_cpu.step_until_a_load")
    assert purge(node, session=DOOMED) == 1
    engine.call("tier_on_cpu.release_loads")
    (reply,) = engine.finish(name)
    hybrid.check([prompt], [reply])
    assert reply.cached < 6 * BLOCK
    assert hybrid.hits(prompt) == [6 * BLOCK]


def test_a_window_group_loads_only_its_window(window, node, new_prompt):
    prompt = new_prompt(10 * BLOCK + 1)
    window.hits(prompt)
    assert moved(node, "get_hit_blocks_total", lambda: window.hits(prompt)) == 10 + 2


def test_mla_is_stored_once_and_shared_across_sizes(launcher, node, new_prompt):
    prompt, other = new_prompt(129), new_prompt(129)
    model, tier = launcher.model(**families.DEEPSEEK_V3), ctxmem_tier(node.address)
    with (
        pair(launcher, node, families.DEEPSEEK_V3) as one,
        launcher.start(model, kv_transfer_config=tier, tensor_parallel_size=2, **WORKERS) as ranks,
    ):
        two = Pair(ranks, one.uncached)
        assert one.hits(prompt) + two.hits(other) == [0, 0]
        assert two.hits(prompt) + one.hits(other) == [128, 128]
        assert len(holdings(node)) == 1


def test_a_draft_model(launcher, start_engine, node, uncached, new_prompt):
    eagle = {
        "method": "eagle",
        "model": launcher.model(seed=1, num_hidden_layers=1),
        "num_speculative_tokens": 2,
        "draft_load_config": {"load_format": "dummy"},
    }
    engine = start_engine(kv_transfer_config=ctxmem_tier(node.address), speculative_config=eagle)
    drafting, prompt = Pair(engine, uncached), new_prompt(4 * BLOCK + 5)
    assert drafting.hits(prompt) == [0]
    assert drafting.hits(prompt) == [3 * BLOCK]  # vLLM drops the last, for the draft's sake


def test_an_unknown_cache_type_stops_the_start(start_engine, node):
    tier = ctxmem_tier(node.address)
    with pytest.raises(EngineError, match=r"UsageError: .*cache of type NovelSpec"):
        start_engine(kv_transfer_config=tier, prepare=["probes.invent_a_cache_type"])
