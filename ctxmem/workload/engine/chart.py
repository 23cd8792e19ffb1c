"""The runs' times to first token, as an SVG that also stands alone."""

import math
from collections.abc import Sequence
from html import escape

from ctxmem.workload.engine.runs import Run, waits
from ctxmem.workload.plots import LEFT, TOP, across, axes, svg, up

_COLOURS = ("#8a93a3", "#e08a1e", "#2b7bd6", "#1b9e77", "#b0489c")
_STYLE = (
    "<style>svg text { fill: #7a8494; font: 13px sans-serif; text-anchor: middle; }"
    " svg text.y { text-anchor: end; } svg line { stroke: #8884; }</style>"
)
_MAX_POINTS = 500


def waits_chart(runs: Sequence[Run]) -> str:
    """Plots each run's distribution. A line ends below 100% if some of its requests failed."""
    all_waits = [waits(run.answers) for run in runs]
    logs = [[math.log10(max(t, 1e-3)) for t in each if math.isfinite(t)] for each in all_waits]
    low = math.floor(min((each[0] for each in logs if each), default=0))
    high = max(low + 1, math.ceil(max((each[-1] for each in logs if each), default=0)))

    def x(log: float) -> float:
        return across((log - low) / (high - low))

    ticks = [(x(power), f"{10.0**power:g} s") for power in range(low, high + 1)]
    marks = [_STYLE, *axes(ticks, "Time to first token", "{:.0%}".format, "Requests within it")]
    for number, (run, answered) in enumerate(zip(runs, logs, strict=True)):
        colour, step = _COLOURS[number % len(_COLOURS)], 1 + len(answered) // _MAX_POINTS
        ranks = range(len(answered), 0, -step)
        points = " ".join(f"{x(answered[r - 1]):.0f},{up(r / len(run.answers)):.0f}" for r in ranks)
        marks += [
            f'<polyline style="fill: none; stroke: {colour}; stroke-width: 2" points="{points}"/>',
            f'<text x="{LEFT + 10}" y="{TOP + 26 + 28 * number}" '
            f'style="fill: {colour}; text-anchor: start">{escape(run.label)}</text>',
        ]
    return svg("Time to first token", marks)
