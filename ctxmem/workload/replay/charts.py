"""The report's plots, as SVG. Colours come from the page's style, by class."""

import math
from collections.abc import Sequence

from ctxmem.workload.plots import BOTTOM, LEFT, RIGHT, TOP, across, axes, svg, up
from ctxmem.workload.replay.simulation import CurvePoint
from ctxmem.workload.replay.summary import Interval
from ctxmem.workload.tables import duration, percent

_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200)
_MAX_TIME_TICKS = 8

CURVES = {"optimum": "Offline optimum", "lru": "LRU", "adaptive": "Adaptive"}
TIERS = {"hbm": "HBM", "dram": "DRAM", "flash": "Flash", "missed": "Missed"}


def capacity_chart(curve: Sequence[CurvePoint], capacity: int, hit_rate: float) -> str:
    """Plots hit rate against capacity. A ring marks this replay's own result."""
    low, high = (math.log(point.capacity_blocks) for point in (curve[0], curve[-1]))

    def x(blocks: int) -> float:
        return across((math.log(blocks) - low) / (high - low) if high > low else 0.5)

    top = min(math.ceil(5 * max(hit_rate, *(point.optimum for point in curve), 0.01)) / 5, 1)
    marks = []
    for name, label in CURVES.items():
        rates = [(point.capacity_blocks, getattr(point, name)) for point in curve]
        points = " ".join(f"{x(blocks):.1f},{up(rate / top):.1f}" for blocks, rate in rates)
        marks.append(f'<polyline class="{name}" points="{points}"/>')
        marks += [
            f'<circle class="{name}" cx="{x(blocks):.1f}" cy="{up(rate / top):.1f}" r="3.5">'
            f"<title>{label}, {blocks:,} blocks: {percent(rate)}</title></circle>"
            for blocks, rate in rates
        ]
    marks.append(
        f'<circle class="run" cx="{x(capacity):.1f}" cy="{up(hit_rate / top):.1f}" r="8">'
        f"<title>This replay: {percent(hit_rate)}</title></circle>"
    )
    ticks = [(x(point.capacity_blocks), f"{point.capacity_blocks:,}") for point in curve]
    frame = axes(ticks, "Node capacity in blocks", lambda part: f"{top * part:.0%}", "Hit rate")
    return svg("Hit rate against capacity", [*frame, *marks])


def tiers_chart(timeline: Sequence[Interval], seconds: float) -> str:
    marks, width = [], (RIGHT - LEFT) / len(timeline)
    for number, interval in enumerate(timeline):
        hits = vars(interval.hits)
        below = 0.0
        for name, count in (hits | {"missed": interval.blocks - sum(hits.values())}).items():
            if not count:
                continue
            share = count / interval.blocks
            below += share
            marks.append(
                f'<rect class="{name}" x="{LEFT + number * width + 0.5:.1f}" y="{up(below):.1f}" '
                f'width="{width - 1:.1f}" height="{share * (BOTTOM - TOP):.1f}"><title>'
                f"{TIERS[name]}, from {duration(interval.start_seconds)}: {count:,} blocks"
                "</title></rect>"
            )
    days = 86_400 * math.ceil(seconds / 86_400 / _MAX_TIME_TICKS)
    step = next((step for step in _TIME_STEPS if seconds <= step * _MAX_TIME_TICKS), days)
    ticks = [(across(at / seconds), duration(at)) for at in range(step, int(seconds) + 1, step)]
    frame = axes([(LEFT, "0"), *ticks], "Trace time", "{:.0%}".format, "Share of blocks")
    return svg("Tiers over time", [*frame, *marks])
