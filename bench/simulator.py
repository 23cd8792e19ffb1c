"""`python -m bench.simulator TRACES`"""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
from kvcache_sim.cpp_backend import run_cpp_sweep
from kvcache_sim.trace import TraceData

import ctxmem
from bench import markdown
from ctxmem.workload.replay.outcome import Setup
from ctxmem.workload.replay.simulation import optimal_hit_rate, simulate
from ctxmem.workload.traces.files import read_trace, trace_files
from ctxmem.workload.traces.generator import generate
from ctxmem.workload.traces.schedule import schedule
from ctxmem.workload.traces.trace import Trace

PERCENTS = (1, 2, 5, 10, 25)  # of a trace's unique blocks


@dataclass(frozen=True)
class Hits:
    """Blocks that hit over the whole trace."""

    lru: int
    optimum: int


def our_hits(trace: Trace, capacity: int) -> Hits:
    setup = Setup(capacity, policy="lru")
    optimum = round(optimal_hit_rate(trace, setup) * int(trace.blocks.sum()))
    return Hits(int(simulate(trace, setup).hits.sum()), optimum)


def their_hits(trace: Trace, capacities: Sequence[int]) -> list[Hits]:
    """Has kvcache-simulator count what we count.

    It counts tokens, so each block gets one. It also counts only after a warm-up that fills the
    cache, so that is one request whose blocks never return.
    """
    filler = len(trace.parent) + np.arange(max(capacities))
    ids, starts = array("I"), [0]
    for prompt in (filler, *map(trace.chain, trace.leaf[trace.blocks > 0].tolist())):
        ids.frombytes(prompt.astype(np.uint32).tobytes())
        starts.append(len(ids))
    requests = len(starts) - 1
    theirs = TraceData(
        ids=ids,
        tokens=array("H", [1]) * len(ids),
        request_starts=starts,
        block_size=1,
        request_count=requests,
        unique_raw_blocks=len(trace.parent) + len(filler),
        total_input_tokens=len(ids),
        average_input_tokens=len(ids) / requests,
        parse_errors=0,
        skipped_records=0,
    )
    policies = ["lru", "optimal"]
    sweep = run_cpp_sweep(theirs, capacities=list(capacities), policies=policies, warmup_requests=1)
    return [Hits(*(sweep.results[p, size].hitTokens for p in policies)) for size in capacities]


def agree(trace: Trace, capacity: int, ours: Hits, theirs: Hits) -> bool:
    """After a prompt longer than the cache, their LRU may hold one block less than would fit."""
    too_long = int(np.count_nonzero(trace.blocks > capacity))
    return ours.optimum == theirs.optimum and 0 <= ours.lru - theirs.lru <= too_long


def _traces(folder: Path | None) -> Iterator[tuple[str, Trace]]:
    for path in sorted(folder.glob("[!.]*")) if folder else ():
        if path.is_dir():
            yield path.name, schedule(read_trace(trace_files([path])))
    yield "generated", schedule(generate())


@click.command()
@click.argument(
    "folder",
    metavar="[TRACES]",
    required=False,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
def main(folder: Path | None) -> None:
    """Check the simulator's LRU and optimum against kvcache-simulator, and exit 1 if they differ.

    TRACES has a folder for each trace.
    """
    rows, all_agree = [], True
    try:
        for name, trace in _traces(folder):
            capacities = [max(len(trace.parent) * percent // 100, 1) for percent in PERCENTS]
            for capacity, theirs in zip(capacities, their_hits(trace, capacities), strict=True):
                ours = our_hits(trace, capacity)
                all_agree &= agree(trace, capacity, ours, theirs)
                counts = (capacity, ours.lru, theirs.lru, ours.optimum, theirs.optimum)
                rows.append([name, *(f"{count:,}" for count in counts)])
    except ctxmem.Error as error:
        raise click.ClickException(str(error)) from error
    headings = ["trace", "blocks", "LRU's hits", "theirs", "the optimum's hits", "theirs"]
    click.echo(markdown.table(headings, rows))
    if not all_agree:
        raise click.ClickException("the simulators disagree")


if __name__ == "__main__":
    main()
