"""The figures and the targets, as Markdown."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bench.markdown import table
from bench.vllm.cases import BASELINE, OURS, OWN_CACHE
from ctxmem.workload.speed import Stats

SOURCES = {
    "cold": "Cold",
    OWN_CACHE: "In vLLM's own cache",
    "dram": "From DRAM",
    "flash": "From flash",
}
COLD_OVERHEAD = 0.03


def figures_table(cases: Sequence[str], figures: Stats) -> str:
    def cell(name: str) -> str:
        if name not in figures:
            return ""
        return f"{figures[name]:,.1f} ± {figures[f'{name} spread']:,.1f}"

    rows = [[case, *(cell(f"{case} {source}") for source in SOURCES)] for case in cases]
    return table(["Time to first token, ms", *SOURCES.values()], rows)


def targets_table(cases: Sequence[str], figures: Stats) -> str:
    rows = [
        [case, target, f"{excess:+.1%}", "yes" if excess <= allowed else "**no**"]
        for case in cases
        if case in OURS
        for target, excess, allowed in _targets(case, cases, figures)
    ]
    return table(["Case", "Target", "Measured", "Met"], rows)


def _targets(case: str, cases: Sequence[str], figures: Stats) -> Iterator[tuple[str, float, float]]:
    excess = figures[f"{case} cold"] / figures[f"{BASELINE} cold"] - 1
    yield f"cold: under {COLD_OVERHEAD:.0%} over no connector", excess, COLD_OVERHEAD
    for source in ("dram", "flash"):
        peers = [peer for peer in cases if peer not in OURS and f"{peer} {source}" in figures]
        if peers:
            best, peer = min((figures[f"{peer} {source}"], peer) for peer in peers)
            excess = figures[f"{case} {source}"] / best - 1
            yield f"{source}: no slower than the best peer, {peer}", excess, 0
