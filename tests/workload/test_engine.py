"""`ctxmem replay --engine` and `ctxmem compare`, against a stand-in for an engine."""

import json
import signal
import subprocess
import sys

import pytest

from ctxmem.workload.engine.prompts import Prompts
from ctxmem.workload.engine.runs import Answer, Run
from tests.support import WAIT_SECONDS, run_cli
from tests.workload.endpoint import shared_length
from tests.workload.support import agent_sessions, chains, read, request, session, write_lines

QUICK = ("--time-scale", 100_000, "--lanes", 1, "--page-tokens", 1)


@pytest.fixture
def trace(tmp_path):
    turns = [request(at, range(4 + 2 * n), stop="tool_use") for n, at in enumerate([0, 1, 2, 90])]
    return write_lines(tmp_path / "trace.jsonl", [session("<b>", *turns)])


def replay(endpoint, trace, *flags, name="run"):
    out = trace.with_name(f"{name}.json")
    done = run_cli("replay", trace, "--engine", endpoint.url, "--out", out, *QUICK, *flags)
    assert "Traceback" not in done.stderr
    return done, json.loads(out.read_text()) if out.exists() else None


@pytest.mark.parametrize("scale", [1, 0.25, 0.1, 1 / 64, 1 / 100, 2])
def test_prompts_keep_lengths_and_shared_prefixes(tmp_path, scale):
    trace = read(write_lines(tmp_path / "t.jsonl", agent_sessions(3, 12)))
    prompts = Prompts(trace, scale, 2**31, seed=0)
    tokens, blocks = [prompts.tokens(i) for i in range(len(trace))], chains(trace)
    for i in range(len(trace)):
        assert len(tokens[i]) == max(1, round(64 * len(blocks[i]) * scale))
        shared = [shared_length(tokens[i], old) for old in tokens[:i]]
        assert min(max(shared, default=0), len(tokens[i]) - 1) == prompts.reusable[i]
    assert tokens[0] == Prompts(trace, scale, 2**31, seed=0).tokens(0)
    assert tokens[0] != Prompts(trace, scale, 2**31, seed=1).tokens(0)
    assert all(10 <= token < 100 for token in Prompts(trace, scale, 100, 0).tokens(5))


def test_a_run_counts_what_the_engine_reports(endpoint, trace):
    done, run = replay(endpoint, trace, "--length-scale", 0.5, "--price", 2, "--hints")
    assert done.returncode == 0, done.stderr
    assert [len(prompt) for prompt in endpoint.prompts] == [128, 192, 256, 320]
    told = {"ctxmem_session": "<b>", "ctxmem_hint": "tool_call"}
    assert (endpoint.bodies[0]["max_tokens"], endpoint.bodies[0]["kv_transfer_params"]) == (5, told)
    summary, wall = run["summary"], run["wall_seconds"]
    assert summary["recomputed_share"] == summary["floor_share"] == pytest.approx(320 / 896)
    assert summary["worst_resumed_ttft_seconds"] == run["answers"][3]["ttft_seconds"] > 0
    assert summary["total_tokens_per_s"] == pytest.approx((896 + 20) / wall)
    assert summary["cost_per_million_tokens"] == pytest.approx(2 * wall / 3600 / 916 * 1e6)
    assert "cache was warm" in replay(endpoint, trace, "--length-scale", 0.5)[0].stdout


def test_a_lane_keeps_its_pauses(endpoint, trace):
    answers = replay(endpoint, trace, "--time-scale", 400)[1]["answers"]
    assert answers[3]["started_seconds"] - answers[2]["started_seconds"] >= 0.2


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        (400, "rejected"),
        (503, "failed"),
        ("cut", "failed"),
        ("error", "failed"),
        ("hold", "timed out"),
    ],
)
def test_a_failure_is_never_a_fast_answer(endpoint, trace, fault, outcome):
    endpoint.fault = lambda number: fault if number == 3 else None
    done, run = replay(endpoint, trace, "--timeout", "2s")
    assert done.returncode == 1
    assert outcome in done.stdout
    summary = run["summary"]
    assert (summary["answered"], summary["failures"]) == (3, {outcome: 1})
    assert summary["ttft_p50_seconds"] > 0
    assert {summary[f"{n}_seconds"] for n in ("ttft_mean", "ttft_p99", "worst_resumed_ttft")} == {
        None
    }


def test_an_engine_that_is_absent_or_too_small_is_one_sentence(endpoint, trace):
    endpoint.max_model_len = 325
    assert "give --length-scale 0.495 or less" in replay(endpoint, trace)[0].stderr
    assert "no model 'x', only m" in replay(endpoint, trace, "--model", "x")[0].stderr
    endpoint.close()
    done, run = replay(endpoint, trace)
    assert (done.returncode, run) == (1, None)
    assert "no engine answers" in done.stderr


def test_an_engine_that_dies_ends_the_run(endpoint, tmp_path):
    endpoint.fault = lambda number: endpoint.close()
    done, run = replay(endpoint, write_lines(tmp_path / "t.jsonl", agent_sessions(1, 30)))
    assert done.returncode == 1
    assert run["summary"]["failures"] == {"unreachable": 10}


def test_the_results_so_far_survive_ctrl_c(endpoint, trace):
    endpoint.fault, out = (
        lambda number: "hold" if number == 2 else None,
        trace.with_name("run.json"),
    )
    command = [sys.executable, "-m", "ctxmem", "replay", trace, "--engine", endpoint.url, *QUICK]
    with subprocess.Popen([*map(str, command), "--out", out], stdout=subprocess.PIPE) as process:
        assert endpoint.holding.wait(WAIT_SECONDS)
        process.send_signal(signal.SIGINT)
        assert b"cut short after 2 requests" in process.communicate(timeout=WAIT_SECONDS)[0]
    assert process.returncode == 130
    assert json.loads(out.read_text())["summary"]["answered"] == 2


def saved(folder, name, ttft, wall, **differences):
    answer = Answer(
        session="s", started_seconds=0, resumed=True, prompt_tokens=100, reusable_tokens=0,
        ttft_seconds=ttft, cached_tokens=0,
    )  # fmt: skip
    fields = {"label": "", "model": "<script>", "source": "t", "workload": "w", "length_scale": 1}
    fields |= {"time_scale": 1, "page_tokens": 16, "price_per_hour": 1, "planned_requests": 1}
    run = Run(**fields | differences, wall_seconds=wall, answers=[answer])
    (file := folder / f"{name}.json").write_text(run.model_dump_json(indent=1))
    return file


def test_compare_gives_ratios_only_for_the_same_work_done_whole(tmp_path):
    files = [
        saved(tmp_path, "alone", 4, 30),
        saved(tmp_path, "<i>cached", 1, 10),
        saved(tmp_path, "other", 1, 10, workload="x"),
        saved(tmp_path, "cut", 1, 10, planned_requests=2),
    ]
    done = run_cli("compare", *files, "--json", "--html", tmp_path / "page.html")
    _, cached, other, cut = (run["ratios"] for run in json.loads(done.stdout)["runs"])
    assert (cached["ttft_p99_seconds"], cached["total_tokens_per_s"]) == pytest.approx((0.25, 3))
    assert other == cut == {}
    page = (tmp_path / "page.html").read_text()
    assert (page.count("<polyline"), "<script" in page, "<i>" in page) == (4, False, False)
    shown = run_cli("compare", *files).stdout
    assert "1 s (0.25x)" in shown
    assert "other did other work" in shown


def test_compare_names_a_file_that_is_no_run(trace, tmp_path):
    done = run_cli("compare", saved(tmp_path, "a", 1, 1), trace)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "trace.jsonl is not a run" in done.stderr
