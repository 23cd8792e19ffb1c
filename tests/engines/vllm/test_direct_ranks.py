"""Engines with several workers, each in a process of its own."""

import pytest

from tests.engines.vllm import direct, families
from tests.engines.vllm.direct import DOOMED, checked, holdings, moved, purge
from tests.engines.vllm.harness import BLOCK

WORKERS = {
    "distributed_executor_backend": "mp",
    "prepare": ["probes.fork_workers", "probes.allocate_stage_inputs"],
}
SPLITS = ["tensor_parallel_size", pytest.param("pipeline_parallel_size", marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def node(start_lasting_node):
    return start_lasting_node(*direct.ROOMY)


@pytest.fixture(scope="module", params=SPLITS)
def cached(request, launcher, node, uncached):
    with checked(launcher, node, uncached=uncached, **WORKERS, **{request.param: 2}) as cached:
        yield cached


def test_eight_conversations_at_once(cached, new_prompt):
    cached.converse([new_prompt(40 + 13 * i) for i in range(8)], new_prompt, BLOCK, turns=2)
    assert cached.engine.call("probes.used_pages") == 0


def test_a_single_worker_shares_nothing_with_two(cached, launcher, node, uncached, new_prompt):
    prompt = new_prompt(2 * BLOCK + 1)
    cached.store(prompt)
    with checked(launcher, node, uncached=uncached) as single:
        assert single.hit(prompt) == 0


@pytest.mark.parametrize("rank", [0, 1])
def test_a_hit_counts_only_if_every_rank_has_it(cached, node, new_prompt, rank):
    prompt = new_prompt(5 * BLOCK + 1)
    direct.lose(node, prompt, cached.store(prompt)[rank], 3)
    assert cached.hit(prompt) == 3 * BLOCK
    assert cached.hit(prompt) == 5 * BLOCK


@pytest.mark.parametrize("rank", [0, 1])
def test_one_ranks_block_goes_between_lookup_and_load(cached, node, new_prompt, rank):
    prompt = new_prompt(5 * BLOCK + 1)
    direct.doom(node, prompt, cached.store(prompt)[rank], 3)
    name = cached.submit(prompt)
    cached.engine.call("probes.stop_before_a_load")
    purge(node, session=DOOMED)
    assert moved(node, "get_missed_blocks_total", lambda: cached.finish(name, prompt)) == 1
    assert cached.hit(prompt) == 5 * BLOCK


@pytest.mark.slow
def test_mla_is_stored_once_and_shared_across_sizes(launcher, node, new_prompt):
    model, prompt = launcher.model(**families.DEEPSEEK_V3), new_prompt(129)
    with (
        checked(launcher, node, model) as one,
        checked(
            launcher, node, model, None, one.uncached, tensor_parallel_size=2, **WORKERS
        ) as two,
    ):
        one.store(prompt)
        alone = holdings(node)
        assert two.hit(prompt) == 128
        assert moved(node, "put_duplicate_blocks_total", lambda: two.store(prompt)) == 0
        assert holdings(node) == alone
        assert one.hit(prompt) == 128
        two.converse([new_prompt(40), new_prompt(50)], new_prompt, 16, turns=2)
