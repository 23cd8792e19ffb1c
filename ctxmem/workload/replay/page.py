"""A replay's report as a page."""

from collections.abc import Sequence

from ctxmem.workload.pages import legend, page, table_markup
from ctxmem.workload.replay import charts, report
from ctxmem.workload.replay.simulation import CurvePoint
from ctxmem.workload.replay.summary import Interval, Summary
from ctxmem.workload.tables import Table, percent


def render(summary: Summary, timeline: Sequence[Interval], curve: Sequence[CurvePoint]) -> str:
    paragraphs = report.introduction(summary)
    if models := summary.trace.models:
        paragraphs.insert(1, f"Its models, which count as one: {', '.join(models)}.")
    curve_rows = [
        [f"{point.capacity_blocks:,}", *map(percent, (point.adaptive, point.lru, point.optimum))]
        for point in curve
    ]
    curve_note = "Simulated, with the whole capacity as DRAM. The optimum knows the future"
    curve_note += ", and pools all HBM with the node." if summary.setup.engines.hbm_blocks else "."
    parts = [
        "<h2>Hit rate against capacity</h2>",
        legend(charts.CURVES | {"run": "This replay"}),
        charts.capacity_chart(curve, summary.setup.capacity_blocks, summary.hit_rate),
        table_markup(
            Table(["Blocks", "Adaptive", "LRU", "Offline optimum"], curve_rows, curve_note)
        ),
        "<h2>Tiers over time</h2>",
        legend(charts.TIERS),
        charts.tiers_chart(timeline, summary.trace.seconds),
    ]
    title = f"ctxmem replay: {summary.trace.source}"
    heading = f"ctxmem replay: {percent(summary.hit_rate)} of blocks hit"
    return page(title, heading, paragraphs, report.tables(summary), parts)
