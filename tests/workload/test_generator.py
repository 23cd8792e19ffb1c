import numpy as np
import pytest

from ctxmem.workload.traces.generator import generate
from ctxmem.workload.traces.schedule import schedule
from ctxmem.workload.traces.trace import Hint


@pytest.fixture(scope="module")
def sessions():
    return [turns for _, turns in generate(400).sessions()]


def within(values, low, high):
    return (values >= low) & (values <= high)


def test_sessions_arrive_as_a_poisson_process(sessions):
    gaps = np.diff([turns[0].time_ms for turns in sessions]) / 60_000
    assert gaps.mean() == pytest.approx(1 / 2.5, rel=0.15)
    assert gaps.std() == pytest.approx(1 / 2.5, rel=0.15)


def test_turns_are_mostly_short_and_fill_the_context(sessions):
    added, answers = [], []
    for turns in sessions:
        context = 0
        for turn in turns:
            added.append(turn.input_tokens - context)
            answers.append(turn.output_tokens)
            context = turn.input_tokens + turn.output_tokens
        assert 65_536 - 4400 < context <= 65_536
    for values, usual, long in (
        (added, (250, 600), (1500, 3500)),
        (answers, (40, 200), (400, 900)),
    ):
        values = np.array(values)
        assert (within(values, *usual) | within(values, *long)).all()
        assert within(values, *long).mean() == pytest.approx(0.1, abs=0.01)


def test_a_cohort_idles_for_a_quarter_of_an_hour_and_returns(sessions):
    idlers = 0
    for turns in sessions:
        for idle in np.flatnonzero(np.diff([turn.time_ms for turn in turns]) >= 900_000):
            idlers += 1
            assert 18 <= idle + 1 <= 22 and turns[idle].hint == Hint.PERSON
    assert idlers / len(sessions) == pytest.approx(0.3, abs=0.07)


def test_the_schedule_keeps_the_pause_and_the_seed_fixes_the_load():
    trace = schedule(generate(10, seed=1))
    assert trace.pause_ms.max() >= 900_000
    assert (trace.blocks == trace.input_tokens // 64).all()
    assert trace.time_ms.tolist() == schedule(generate(10, seed=1)).time_ms.tolist()
    assert trace.time_ms.tolist() != schedule(generate(10, seed=2)).time_ms.tolist()
