"""Whatever happens to the node, every request gets the tokens of an uncached run."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines.sglang.models import FLAGS
from tests.engines.sglang.server import PAGE, connect_flags, new_prompt, next_turn
from tests.support import eventually

pytestmark = pytest.mark.timeout(900)

PROMPTS = [new_prompt(seed) for seed in range(8)]


@pytest.fixture(scope="module")
def expected(model, server):
    with server(model()) as plain:
        return [plain.answer(prompt).tokens for prompt in PROMPTS]


def answer_all(live, meanwhile=lambda: None):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        answers = pool.map(live.generate, PROMPTS)
        meanwhile()
        answers = list(answers)
    live.forget()
    return answers


def hits_resume(live, expected):
    def all_hit():
        answers = answer_all(live)
        assert [answer.tokens for answer in answers] == expected
        return all(answer.loaded == 20 * PAGE for answer in answers)

    eventually(all_hit)


def test_the_node_is_absent_at_the_start(model, server, node, expected):
    node.kill()
    with server(model(), *connect_flags(node.address, timeout=2)) as live:
        assert answer_all(live) == [(tokens, 0) for tokens in expected]
        node.start()
        hits_resume(live, expected)


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_the_node_fails_during_requests(fault, transport, model, server, node, expected):
    def fail_once_loads_begin():
        eventually(lambda: node.counters()["get_hit_blocks_total"] > loaded)
        node.kill() if fault == "killed" else node.freeze()

    with server(model(), *connect_flags(node.address, timeout=2, transport=transport)) as live:
        hits_resume(live, expected)
        loaded = node.counters()["get_hit_blocks_total"]
        assert [answer.tokens for answer in answer_all(live, fail_once_loads_begin)] == expected
        assert answer_all(live) == [(tokens, 0) for tokens in expected]
        node.start() if fault == "killed" else node.thaw()
        hits_resume(live, expected)


def test_pages_on_flash_outlive_a_restart(model, server, start_node, expected, tmp_path):
    node = start_node("--flash", f"{tmp_path}:256MiB")
    with server(model(), *connect_flags(node.address)) as live:
        answer_all(live)
        assert node.terminate() == 0
        node.start()
        eventually(lambda: live.answer(new_prompt(99)).loaded)  # It has connected again.
        assert answer_all(live) == [(tokens, 20 * PAGE) for tokens in expected]


@pytest.mark.parametrize(
    ("kind", "ranks", "losses"),
    [
        ("mha", 1, [("kv", index) for index in range(21)]),
        ("mha", 2, [("kv", 0), ("kv", 18)]),
        ("window", 1, [("kv", 10), ("swa", 0), ("swa", -1)]),
        ("recurrent", 1, [("kv", -1), ("mamba", 0)]),
    ],
    ids=["mha", "two-ranks", "window", "recurrent"],
)
def test_a_page_is_gone_between_lookup_and_load(kind, ranks, losses, model, server, node, tmp_path):
    orders = tmp_path / "orders"
    losing = {"module_path": "tests.engines.sglang.losing", "class_name": "LosingStorage"}
    flags = connect_flags(node.address, orders=str(orders), **losing)
    with server(model(kind), *flags, *FLAGS[kind], "--tp-size", ranks) as live:
        for pool, index in losses:
            orders.write_text("[null, 0]")
            prompt = new_prompt(f"{pool}{index}")
            turn, _ = next_turn(prompt, live.answer(prompt))
            uncached = live.answer(turn, cache_salt="another user")

            missed = node.counters()["get_missed_blocks_total"]
            orders.write_text(json.dumps([pool, index]))
            answer = live.answer(turn)
            assert node.counters()["get_missed_blocks_total"] > missed
            assert answer.tokens == uncached.tokens
            assert answer.loaded == (index * PAGE if kind == "mha" else 0)
