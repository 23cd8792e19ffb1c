"""`python -m bench.retention TRACES`"""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import click

import ctxmem
from bench import markdown
from ctxmem.workload.replay.outcome import Engines, Setup
from ctxmem.workload.replay.simulation import hit_rate, optimal_hit_rate
from ctxmem.workload.traces.files import read_trace, trace_files
from ctxmem.workload.traces.generator import generate
from ctxmem.workload.traces.schedule import schedule
from ctxmem.workload.traces.trace import Trace

LRU_TOLERANCE = 0.1  # points from the reference figure
MAX_BELOW_LRU = 0.5
NEON_LANES = 16
SWEEP_PERCENTS = (0.5, 1, 2, 5, 10, 25)  # of a trace's unique blocks
HBM_SWEEP_PERCENTS = (1, 2, 5, 10)
ENGINES, ALL_HBM_PERCENT = 4, 2


@dataclass(frozen=True)
class Target:
    trace: str
    blocks: int
    lru: float
    adaptive: float
    hinted: float | None


TARGETS = (
    Target("weka", 19_042, 14.1, 35, 36.5),
    Target("weka", 38_084, 42.7, 55, 57),
    Target("weka", 95_211, 85.0, 84.5, 86.5),
    Target("mooncake", 4_826, 10.6, 13, None),
)


@dataclass(frozen=True)
class Hits:
    """Hit rates in percent."""

    lru: float
    adaptive: float
    hinted: float | None

    @property
    def margin(self) -> float:
        return min(rate for rate in (self.adaptive, self.hinted) if rate is not None) - self.lru


@click.command()
@click.argument("folder", metavar="TRACES", type=click.Path(exists=True, path_type=Path))
@click.option("--no-sweep", is_flag=True, help="Print only the table of targets.")
def main(folder: Path, no_sweep: bool) -> None:
    """Compare the retention policy with its targets, and with LRU at many sizes.

    TRACES has a folder for each trace. The targets are for those named weka and mooncake;
    docs/replay.md says where they come from.
    """
    try:
        traces = dict(_traces(folder))
    except ctxmem.Error as error:
        raise click.ClickException(str(error)) from error
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        headings = ["trace", "blocks", "LRU", "adaptive", "with hints", "offline optimum"]
        rows = pool.map(lambda target: _target_row(target, traces.get(target.trace)), TARGETS)
        click.echo(f"## Hit rate in percent (target)\n\n{markdown.table(headings, rows)}")
        if no_sweep:
            return
        for title, routings, percents in (
            ("Against LRU", [None], SWEEP_PERCENTS),
            (
                f"Against LRU, behind {ENGINES} engines whose HBM totals {ALL_HBM_PERCENT}%",
                ["sticky", "random"],
                HBM_SWEEP_PERCENTS,
            ),
        ):
            cases = [(n, r, p) for n in traces for r in routings for p in percents]
            hits = pool.map(lambda case: _sweep_case(traces[case[0]], *case[1:]), cases)
            click.echo(f"\n## {title}\n\n{_sweep_report(cases, hits)}")


def _traces(folder: Path) -> Iterator[tuple[str, Trace]]:
    for path in sorted(folder.glob("[!.]*")):
        if not path.is_dir():
            continue
        recording = read_trace(trace_files([path]))
        if path.name == "neon":
            yield path.name, schedule(recording, NEON_LANES)
        else:
            yield path.name, schedule(recording)
        if path.name == "weka":
            yield "weka, real gaps", schedule(recording, max_gap=math.inf)
    yield "generated", schedule(generate())


def _hits(trace: Trace, setup: Setup) -> Hits:
    return Hits(
        100 * hit_rate(trace, replace(setup, policy="lru")),
        100 * hit_rate(trace, setup),
        100 * hit_rate(trace, replace(setup, hints=True)) if trace.hint.any() else None,
    )


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def _target_row(target: Target, trace: Trace | None) -> list[str]:
    if trace is None:
        return [target.trace, f"{target.blocks:,}", "no such folder", "", "", ""]

    def at_least(rate: float | None, goal: float | None) -> str:
        if rate is None or goal is None:
            return ""
        return f"{rate:.2f} ({goal:g}, {_verdict(rate >= goal)})"

    setup = Setup(target.blocks)
    hits = _hits(trace, setup)
    return [
        target.trace,
        f"{target.blocks:,}",
        f"{hits.lru:.2f} ({target.lru:g}, {_verdict(abs(hits.lru - target.lru) <= LRU_TOLERANCE)})",
        at_least(hits.adaptive, target.adaptive),
        at_least(hits.hinted, target.hinted),
        f"{100 * optimal_hit_rate(trace, setup):.2f}",
    ]


def _sweep_case(trace: Trace, routing: str | None, percent: float) -> Hits:
    def blocks(percent: float) -> int:
        return max(math.floor(percent * len(trace.parent) / 100), 1)

    engines = Engines(ENGINES, blocks(ALL_HBM_PERCENT / ENGINES), routing) if routing else Engines()
    return _hits(trace, Setup(blocks(percent), engines=engines))


def _sweep_report(cases: Sequence[tuple[str, str | None, float]], results: Iterable[Hits]) -> str:
    rows, worst = [], math.inf
    for (name, routing, percent), hits in zip(cases, results, strict=True):
        worst = min(worst, hits.margin)
        rates = (hits.lru, hits.adaptive, hits.hinted)
        rows.append(
            [
                f"{name}, {routing}" if routing else name,
                f"{percent:g}%",
                *("" if rate is None else f"{rate:.2f}" for rate in rates),
                f"{hits.margin:+.2f}, {_verdict(hits.margin >= -MAX_BELOW_LRU)}",
            ]
        )
    headings = ["trace", "of unique blocks", "LRU", "adaptive", "with hints", "least margin"]
    verdict = (
        f"Never more than {MAX_BELOW_LRU} points below LRU: {_verdict(worst >= -MAX_BELOW_LRU)}"
    )
    return f"{markdown.table(headings, rows)}\n\n{verdict}, with {worst:+.2f} at worst."


if __name__ == "__main__":
    main()
