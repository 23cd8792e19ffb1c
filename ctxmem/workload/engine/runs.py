"""One run through an engine, as it is saved, and its figures."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, computed_field

from ctxmem.errors import UsageError
from ctxmem.workload.provenance import Provenance
from ctxmem.workload.records import read_records

Outcome = Literal["ok", "rejected", "failed", "timed out", "unreachable"]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=0, le=2**40)]


class Answer(BaseModel):
    """The result of one request. The last three fields are set only if the outcome is ok."""

    session: str
    started_seconds: Seconds
    resumed: bool
    prompt_tokens: Count
    reusable_tokens: Count
    outcome: Outcome = "ok"
    cause: str = ""
    ttft_seconds: Seconds = 0
    output_tokens: Count = 0
    cached_tokens: Count | None = None


class Summary(BaseModel):
    """A run's figures. One is None if it is unknown, or if a failed request makes it infinite."""

    answered: int
    failures: dict[str, int]
    ttft_mean_seconds: float | None
    ttft_p50_seconds: float | None
    ttft_p90_seconds: float | None
    ttft_p99_seconds: float | None
    worst_resumed_ttft_seconds: float | None
    output_tokens_per_s: float
    total_tokens_per_s: float
    recomputed_share: float | None
    floor_share: float | None
    cost_per_million_tokens: float | None


class Run(BaseModel):
    format: Literal[1] = 1
    label: str
    model: str
    source: str
    workload: str  # from Prompts.fingerprint
    length_scale: float
    time_scale: float
    page_tokens: Annotated[int, Field(ge=1)]
    price_per_hour: Seconds | None
    planned_requests: Count
    wall_seconds: Annotated[Seconds, Field(gt=0)]
    answers: list[Answer]
    provenance: Provenance | None = None  # release 0.1 did not save it

    @property
    def whole(self) -> bool:
        return sum(one.outcome == "ok" for one in self.answers) == self.planned_requests

    @computed_field  # type: ignore[prop-decorator]
    @property
    def summary(self) -> Summary:
        good = [one for one in self.answers if one.outcome == "ok"]
        prompt = sum(one.prompt_tokens for one in good)
        output = sum(one.output_tokens for one in good)
        # SGLang omits the count when it is 0. If no answer has one, the count is unknown rather
        # than 0.
        counted = any(one.cached_tokens is not None for one in good)
        cached = sum(one.cached_tokens or 0 for one in good)
        reusable = sum(one.reusable_tokens // self.page_tokens * self.page_tokens for one in good)
        times, cost = waits(self.answers), None
        if self.price_per_hour is not None and good:
            cost = self.price_per_hour * self.wall_seconds / 3600 / (prompt + output) * 1e6
        return Summary(
            answered=len(good),
            failures=Counter(str(one.outcome) for one in self.answers if one.outcome != "ok"),
            ttft_mean_seconds=_finite(sum(times) / len(times)) if times else None,
            ttft_p50_seconds=_percentile(times, 50),
            ttft_p90_seconds=_percentile(times, 90),
            ttft_p99_seconds=_percentile(times, 99),
            worst_resumed_ttft_seconds=_percentile(
                waits([a for a in self.answers if a.resumed]), 100
            ),
            output_tokens_per_s=output / self.wall_seconds,
            total_tokens_per_s=(prompt + output) / self.wall_seconds,
            recomputed_share=1 - cached / prompt if counted and prompt else None,
            floor_share=1 - reusable / prompt if prompt else None,
            cost_per_million_tokens=cost,
        )


def waits(answers: Sequence[Answer]) -> list[float]:
    """Returns the sorted times to first token. A failed request counts as infinite."""
    return sorted(one.ttft_seconds if one.outcome == "ok" else math.inf for one in answers)


def read_run(file: Path) -> Run:
    record = next(read_records(file), None)
    if record is None or not isinstance(record.value, dict) or "answers" not in record.value:
        raise UsageError(f"{file} is not a run that `ctxmem replay --engine` has saved")
    return record.parse(Run)


def _percentile(ordered: Sequence[float], percent: int) -> float | None:
    return _finite(ordered[math.ceil(percent * len(ordered) / 100) - 1]) if ordered else None


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
