"""A replay's report as a page."""

from collections.abc import Sequence

from ctxmem.workload.pages import Page, legend, table_markup
from ctxmem.workload.provenance import Provenance
from ctxmem.workload.replay import charts, report
from ctxmem.workload.replay.curves import Curve
from ctxmem.workload.replay.summary import Interval, Summary
from ctxmem.workload.tables import Table, decimal_size, percent


def render(summary: Summary, timeline: Sequence[Interval], curve: Curve, made: Provenance) -> str:
    conclusion, *paragraphs = report.introduction(summary)
    if models := summary.trace.models:
        paragraphs.append(f"The trace's models count as one: {', '.join(models)}.")
    lines = {
        name: [(one.capacity_blocks * summary.block_bytes, vars(one)[name]) for one in curve.points]
        for name in charts.CURVES
    }
    own = summary.setup.capacity_blocks * summary.block_bytes, summary.hit_rate
    figures = [
        "<h2>Hit rate against capacity</h2>",
        legend(charts.CURVES | {"run": "This replay"}),
        charts.capacity_chart(lines, {"This replay": own}),
        table_markup(_curve_table(summary, curve)),
        "<h2>Tiers over time</h2>",
        legend(charts.TIERS),
        charts.tiers_chart(timeline, summary.trace.seconds),
    ]
    facts = {"How this was made": made.facts()}
    return Page("replay", conclusion, paragraphs, report.tables(summary), figures, facts).html()


def _curve_table(summary: Summary, curve: Curve) -> Table:
    rows = [
        [
            decimal_size(point.capacity_blocks * summary.block_bytes),
            f"{point.capacity_blocks:,}",
            *map(percent, (point.adaptive, point.lru, point.optimum)),
        ]
        for point in curve.points
    ]
    note = "Simulated, with the whole capacity as DRAM. The optimum knows the future"
    note += ", and pools all HBM with the node." if summary.setup.engines.hbm_blocks else "."
    note += report.describe_sampling("The two policies' rates", curve.sampling_step)
    return Table(["Capacity", "Blocks", "Adaptive", "LRU", "Offline optimum"], rows, note)
