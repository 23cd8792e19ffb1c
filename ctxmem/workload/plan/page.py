"""A plan as a page."""

from ctxmem.workload.pages import Page, legend
from ctxmem.workload.plan import report
from ctxmem.workload.plan.estimates import Plan
from ctxmem.workload.provenance import provenance
from ctxmem.workload.replay.charts import capacity_chart


def render(plan: Plan) -> str:
    conclusion, *paragraphs = report.introduction(plan)
    figures = []
    if plan.trace and (tried := plan.trace.sizes_tried):
        line = [(size.capacity_bytes, size.hit_rate) for size in tried]
        held = {"DRAM": plan.trace.setup.held_in_dram, "Flash": plan.trace.setup.flash_blocks}
        block_bytes = plan.stored_token_bytes * plan.trace.facts.block_tokens
        chosen = {
            tier: min(line, key=lambda point: abs(point[0] - blocks * block_bytes))
            for tier, blocks in held.items()
            if blocks
        }
        figures = [
            "<h2>Hit rate against capacity</h2>",
            legend({"run": "The sizes chosen"}),
            capacity_chart({plan.trace.setup.policy or "adaptive": line}, chosen),
        ]
    facts = {"How this was made": provenance(report.describe_hardware()).facts()}
    return Page("plan", conclusion, paragraphs, report.tables(plan), figures, facts).html()
