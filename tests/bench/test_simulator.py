import pytest

from bench.simulator import Hits, agree, our_hits, their_hits
from ctxmem.workload.traces.generator import generate
from ctxmem.workload.traces.schedule import schedule


@pytest.fixture(scope="module")
def trace():
    return schedule(generate(24, 0), lanes=12, most_turns=15)


def test_lru_and_the_optimum_hit_exactly_what_kvcache_simulators_do(trace):
    capacities = [int(trace.blocks.max()) * times for times in (1, 2, 3)]
    ours = [our_hits(trace, capacity) for capacity in capacities]
    assert ours == their_hits(trace, capacities)
    assert all(0 < hits.lru < hits.optimum for hits in ours)


def test_a_cache_shorter_than_the_prompts_differs_by_at_most_a_block_for_each(trace):
    (theirs,), ours = their_hits(trace, [20]), our_hits(trace, 20)
    assert agree(trace, 20, ours, theirs)
    assert not agree(trace, 20, ours, Hits(theirs.lru, theirs.optimum + 1))
    assert not agree(trace, 20, ours, Hits(ours.lru + 1, theirs.optimum))
