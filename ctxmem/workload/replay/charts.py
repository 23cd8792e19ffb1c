"""The report's plots, as SVG. Colours come from the page's style, by class."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain

from ctxmem.workload.plots import BOTTOM, LEFT, RIGHT, TOP, across, axes, svg, up
from ctxmem.workload.replay.summary import Interval
from ctxmem.workload.tables import decimal_size, duration, percent

_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200)
_MAX_TIME_TICKS = 8

Point = tuple[float, float]  # a capacity in bytes, and its hit rate

CURVES = {"optimum": "Offline optimum", "lru": "LRU", "adaptive": "Adaptive"}
TIERS = {"hbm": "HBM", "dram": "DRAM", "flash": "Flash", "missed": "Missed"}


def capacity_chart(lines: Mapping[str, Sequence[Point]], rings: Mapping[str, Point]) -> str:
    """Plots a line for each name among CURVES, and a labelled ring on each point of `rings`."""
    every = [*chain.from_iterable(lines.values()), *rings.values()]
    sizes = sorted({size for size, _ in every})
    low, high = math.log(sizes[0]), math.log(sizes[-1])
    top = min(math.ceil(5 * max(0.01, *(rate for _, rate in every))) / 5, 1)

    def x(size: float) -> float:
        return across((math.log(size) - low) / (high - low) if high > low else 0.5)

    def circle(name: str, label: str, point: Point, radius: float) -> str:
        size, rate = point
        return (
            f'<circle class="{name}" cx="{x(size):.1f}" cy="{up(rate / top):.1f}" r="{radius}">'
            f"<title>{label}, {decimal_size(size)}: {percent(rate)}</title></circle>"
        )

    marks = []
    for name, line in lines.items():
        points = " ".join(f"{x(size):.1f},{up(rate / top):.1f}" for size, rate in line)
        marks.append(f'<polyline class="{name}" points="{points}"/>')
        marks += [circle(name, CURVES[name], point, 3.5) for point in line]
    marks += [circle("run", label, point, 8) for label, point in rings.items()]
    ticks = [(x(size), decimal_size(size)) for size in sizes]
    frame = axes(ticks, "Node capacity", lambda part: f"{top * part:.0%}", "Hit rate")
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
