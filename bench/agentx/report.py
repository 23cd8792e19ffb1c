"""The figures of the three cases, and the verdict."""

from __future__ import annotations

import statistics
from collections.abc import Callable

from bench import command, markdown
from bench.vllm import served
from ctxmem.workload.speed import Stats
from ctxmem.workload.tables import Table, number

CASES = ALONE, MOONCAKE, CTXMEM = "vLLM alone", "Mooncake", "ctxmem"

_ROWS: dict[str, Callable[[Stats], float]] = {
    "Time to first token, mean, s": lambda run: run["ttft_avg"],
    "p50": lambda run: run["ttft_p50"],
    "p90": lambda run: run["ttft_p90"],
    "p99": lambda run: run["ttft_p99"],
    "Tokens a second, in and out": lambda run: run["tokens_per_s"],
    "Prompt tokens": lambda run: run["prompt_tokens"],
    "Recomputed": lambda run: run["recomputed"],
    "Recomputed, %": lambda run: 100 * run["recomputed"] / run["prompt_tokens"],
}


def figures_table(samples: command.Samples) -> str:
    def cell(values: list[float]) -> str:
        least, most = number(min(values)), number(max(values))
        return number(statistics.median(values)) + (f" ({least} to {most})" * (least != most))

    rows = [
        [title, *(cell([figure(run) for run in samples[case]]) for case in CASES)]
        for title, figure in _ROWS.items()
    ]
    return markdown.table(["", *CASES], rows)


def verdict(samples: command.Samples) -> Table:
    medians = command.medians(samples)
    ours, theirs = (
        served.Compared(medians[case]["recomputed"], medians[case]["ttft_avg"])
        for case in (CTXMEM, MOONCAKE)
    )
    return served.against_mooncake(ours, theirs)
