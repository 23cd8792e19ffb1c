"""The results as Markdown tables."""

from __future__ import annotations

from collections.abc import Sequence

from bench import markdown
from bench.bar_chart import bar_chart
from bench.dram.cases import SPEED_CASES
from bench.dram.targets import TARGETS
from ctxmem.workload.speed import LOOKUP_COUNTS, SIZES, Stats

COLUMNS = {
    "put GB/s": ([f"put_{size}_gb_per_s" for size in SIZES], ".2f"),
    "get GB/s": ([f"get_{size}_gb_per_s" for size in SIZES], ".2f"),
    "put CPU s/GB": ([f"put_{size}_cpu_s_per_gb" for size in SIZES], ".2f"),
    "get CPU s/GB": ([f"get_{size}_cpu_s_per_gb" for size in SIZES], ".2f"),
    "one 64KiB get, p50 / p99 µs": (["one_get_p50_us", "one_get_p99_us"], ".0f"),
    f"lookup of {' / '.join(f'{count:,}' for count in LOOKUP_COUNTS)} keys, p50 µs": (
        [f"lookup_{count}_p50_us" for count in LOOKUP_COUNTS],
        ".0f",
    ),
}
_CHARTED = {
    "ctxmem-shm-owned": "ctxmem, shared memory",
    "mooncake-shm": "Mooncake, shared memory",
    "lmcache": "LMCache, inside the engine",
    "memcpy": "memcpy, one core",
    "ctxmem-tcp": "ctxmem, TCP",
    "valkey": "Valkey",
    "mooncake-tcp": "Mooncake, TCP",
    "tcp-2": "Bare TCP, two streams",
}


def figures_table(results: dict[str, Stats]) -> str:
    rows = [
        [case, *(_cell(results[case], names, spec) for names, spec in COLUMNS.values())]
        for case in SPEED_CASES
        if case in results
    ]
    return markdown.table([" / ".join(SIZES), *COLUMNS], rows)


def gets_chart(results: dict[str, Stats]) -> str:
    rates = {
        label: results[case]["get_1MiB_gb_per_s"]
        for case, label in _CHARTED.items()
        if case in results
    }
    return bar_chart("Gets of 1 MiB blocks, GB/s", rates)


def targets_table(results: dict[str, Stats]) -> str:
    rows, met = [], 0
    for target in TARGETS:
        value = target.measured(results)
        if value is None:
            continue
        met += target.met_by(value)
        unit = "x" if target.baseline else ""
        rows.append(
            [
                target.case,
                target.figure.removesuffix("_gb_per_s").removesuffix("_us").replace("_", " "),
                target.baseline or "",
                f"{value:.3f}{unit}",
                f"{'≤' if target.at_most else '≥'} {target.bound:g}{unit}",
                "yes" if target.met_by(value) else "**no**",
            ]
        )
    table = markdown.table(["case", "figure", "against", "measured", "target", "met"], rows)
    summary = f"Targets: {met} met, {len(rows) - met} missed, {len(TARGETS) - len(rows)} not run."
    return f"{table}\n\n{summary}" if rows else summary


def _cell(figures: Stats, names: Sequence[str], spec: str) -> str:
    if figures.keys().isdisjoint(names):
        return ""
    return " / ".join(format(figures[name], spec) if name in figures else "-" for name in names)
