import json

import pytest

from bench.agentx import aiperf, workload
from bench.agentx.__main__ import computed_tokens
from bench.vllm.served import Compared, against_mooncake
from ctxmem.workload.speed import MeasurementError
from ctxmem.workload.traces.files import read_trace, trace_files
from ctxmem.workload.traces.generator import generate
from ctxmem.workload.traces.schedule import schedule


def by_session(trace, column):
    return sorted(column[trace.session == n].tolist() for n in range(len(trace.session_names)))


def test_a_scaled_trace_has_a_token_for_each_block_and_shorter_pauses(tmp_path):
    trace = workload.select(generate(6, 0), sessions=5, turns=4, lanes=5)
    workload.write(trace, 10, tmp_path)
    scaled = schedule(read_trace(trace_files([tmp_path])))
    assert len(scaled.session_names) == 5
    assert by_session(scaled, scaled.input_tokens) == by_session(trace, trace.blocks)
    assert scaled.pause_ms.sum() == pytest.approx(trace.pause_ms.sum() / 10, abs=len(trace))


def test_sessions_with_too_long_a_prompt_are_passed_over(monkeypatch):
    whole = workload.select(generate(6, 0), sessions=6, turns=4, lanes=6)
    monkeypatch.setattr(workload, "MAX_BLOCKS", whole.blocks.max() - 1)
    rest = workload.select(generate(6, 0), sessions=6, turns=4, lanes=6)
    longest = whole.session_names[whole.session[whole.blocks.argmax()]]
    assert rest.session_names == [name for name in whole.session_names if name != longest]


def test_every_step_of_the_engine_is_counted():
    log = (
        "2 context requests, 100 context tokens, 3 generation requests, 3 generation tokens\n"
        "Avg generation throughput: 9.0 tokens/s\n"
        "0 context requests, 0 context tokens, 5 generation requests, 5 generation tokens\n"
    )
    assert computed_tokens(log) == 108


def test_a_run_with_a_failed_request_gives_no_figures(tmp_path):
    (export := tmp_path / "export.json").write_text(json.dumps({"request_count": {"avg": 9}}))
    with pytest.raises(MeasurementError, match="9 of 10 requests"):
        aiperf.read_figures(export, 10)


@pytest.mark.parametrize(
    ("ours", "reached"), [(Compared(9, 2), ["yes", "yes"]), (Compared(10, 2.1), ["no", "no"])]
)
def test_the_target_is_fewer_tokens_and_no_slower_a_first_one(ours, reached):
    assert [row[-1] for row in against_mooncake(ours, Compared(10, 2)).rows] == reached
