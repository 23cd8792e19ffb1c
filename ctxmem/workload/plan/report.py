"""A plan as tables."""

from itertools import pairwise

from ctxmem.sizes import format_size
from ctxmem.types.capacity import LIVE_SHARE, MAX_BLOCKS, MAX_NODES
from ctxmem.workload.costs import cost_table, describe_net
from ctxmem.workload.plan.estimates import Endurance, IndexSize, Plan
from ctxmem.workload.plan.hardware import (
    DRIVE_BYTES,
    DRIVES,
    KINDS,
    Design,
    lasting_flash,
)
from ctxmem.workload.plan.search import DRAM_GOAL, FLASH_GOAL
from ctxmem.workload.plan.traffic import RATIO_EDGES, Ratios, TraceFindings, Traffic
from ctxmem.workload.replay.report import (
    describe_baseline,
    describe_engines,
    describe_packing,
    describe_sampling,
    describe_trace,
)
from ctxmem.workload.tables import Table, count_of, decimal_size, duration, number, percent


def introduction(plan: Plan) -> list[str]:
    """The first paragraph is the conclusion, in one sentence."""
    lines = [_conclusion(plan), *plan.problems]
    lines += ["Every figure here is modelled, not measured.", f"Model: {plan.shape.description}."]
    if trace := plan.trace:
        block_bytes = plan.stored_token_bytes * trace.facts.block_tokens
        policy = f"Simulated with the {trace.setup.policy} policy."
        engines = describe_engines(trace.setup.engines, block_bytes)
        lines += [describe_trace(trace.facts, block_bytes), f"{policy} {engines}"]
    elif traffic := plan.traffic:
        served, computed = traffic.hit_tokens_per_s, traffic.computed_tokens_per_s
        lines.append(
            f"It assumes that the node serves {served / (served + computed):.1%} of the tokens "
            "that miss in HBM (--hit-rate), and that it reads them whole. A trace measures both."
        )
    return lines


def _conclusion(plan: Plan) -> str:
    if not plan.designs:
        tokens = plan.break_even.dram_tokens
        wins = f"beats recomputing from {tokens:,} tokens on" if tokens else "never beats prefill"
        size = format_size(round(plan.stored_token_bytes))
        return f"A token's KV takes {size}, and loading it from DRAM {wins}."
    nodes = " or ".join(count_of(one.nodes, one.kind) for one in plan.designs if one.works)
    gain = f"would save the prefill work of {number(plan.engines_freed)} engines"
    gain += describe_net(plan.monthly_cost)
    gain += describe_baseline(plan.trace.setup.engines) if plan.trace else ""
    if not plan.problems:
        return f"This load takes {nodes}, and the cache {gain}."
    remedy = f", though {nodes} could carry it and {gain}" if nodes else ""
    return f"This load cannot work as described{remedy}."


def describe_hardware() -> str:
    kinds = (
        f"{kind.name}s with {decimal_size(kind.memory_bytes)} and {kind.links}" for kind in KINDS
    )
    drives = f"up to {DRIVES} drives of {decimal_size(DRIVE_BYTES)}"
    return f"Modelled: {' or '.join(kinds)}, each with {drives}"


def _designs(designs: list[Design], rated_dwpd: float) -> Table:
    def cells(design: Design) -> list[str]:
        nodes = f"{design.nodes:,}" + ("" if design.works else " (too many)")
        each = [decimal_size(design.dram_bytes), str(design.drives), design.links]
        used = (design.nodes_by_limit.get(limit, 0) / design.nodes for limit in limits)
        return [nodes, *each, design.limit, *(f"{share:.0%}" for share in used)]

    limits = list(dict.fromkeys(limit for design in designs for limit in design.nodes_by_limit))
    labels = ["Nodes", "DRAM in each", "Drives in each", "Links of each", "Limit that binds"]
    labels += [f"Use of {limit}" for limit in limits]
    note = (
        f"Use is out of what a node can have, with {DRIVES} drives of {decimal_size(DRIVE_BYTES)} "
        f"that are rated for {rated_dwpd:g} DWPD. A DPU serves from flash. A node's CPU is "
        f"not modelled, there is no spare node, and a cluster has at most {MAX_NODES}."
    )
    rows = [list(row) for row in zip(labels, *map(cells, designs), strict=True)]
    return Table(["Hardware", *(design.kind for design in designs)], rows, note)


def tables(plan: Plan) -> list[Table]:
    parts = [_designs(plan.designs, plan.assumptions.rated_dwpd)] if plan.designs else []
    if plan.monthly_cost:
        parts.append(cost_table(plan.monthly_cost, plan.assumptions, plan.engines_freed or 0))
    parts.append(_cache(plan))
    if plan.trace:
        parts += _hit_rates(plan.trace)
    if plan.traffic:
        parts += [_capacity(plan.traffic, plan.assumptions.rated_dwpd), _bandwidth(plan.traffic)]
    if plan.index:
        parts.append(_index(plan.index, plan.assumptions.block_tokens))
    if plan.endurance:
        parts.append(_endurance(plan.endurance, bool(plan.assumptions.drive_bytes)))
    parts.append(_break_even(plan))
    if plan.trace and plan.trace.ratio_before:
        parts.append(_ratios(plan.trace))
    return parts


def _cache(plan: Plan) -> Table:
    shape, rows = plan.shape, [["A token", format_size(plan.token_bytes)]]
    if shape.gpu_token_bytes != shape.token_bytes:
        rows.append(["A token in the GPUs, with copies", format_size(shape.gpu_token_bytes)])
    if shape.window_bytes:
        rows.append(["Of which full attention", format_size(shape.full_bytes)])
        rows.append(["One whole window", format_size(shape.window_bytes * shape.window_tokens)])
    if shape.state_bytes:
        rows.append(["One recurrent state", format_size(shape.state_bytes)])
        label = f"A token, with a state every {plan.assumptions.checkpoint_tokens:,}"
        rows.append([label, format_size(round(plan.stored_token_bytes))])
    return Table(["KV cache", "Size"], rows)


def _hit_rates(trace: TraceFindings) -> list[Table]:
    rates = {
        "HBM alone": trace.hbm_alone_hit_rate,
        "Gain from the node": trace.gain_over_hbm,
        "Together": trace.hit_rate,
        "If nothing were evicted": trace.ideal_hit_rate,
    }
    rows = [[name, percent(rate)] for name, rate in rates.items()]
    packing = describe_packing(trace.setup.packing, trace.gain_from_packing)
    parts = [Table(["Blocks", "Hit rate"], rows, packing.strip())]
    if trace.sizes_tried:
        rows = [[decimal_size(t.capacity_bytes), percent(t.hit_rate)] for t in trace.sizes_tried]
        note = (
            f"DRAM is sized for {DRAM_GOAL:.0%} of the hits that a node could add, "
            f"and flash, unless it is given, for {FLASH_GOAL:.0%}."
        )
        note += describe_sampling("These rates", trace.sampling_step)
        parts.append(Table(["Sizes tried", "Hit rate"], rows, note))
    return parts


def _capacity(traffic: Traffic, rated_dwpd: float) -> Table:
    rows = [
        ["DRAM", decimal_size(traffic.dram_bytes)],
        ["Blocks on flash", decimal_size(traffic.flash_bytes)],
        ["Flash to hold them", decimal_size(traffic.flash_bytes / LIVE_SHARE)],
    ]
    note = f"Before compression. A node fills flash to {LIVE_SHARE:.0%} with live blocks."
    if traffic.flash_bytes:
        rows.append(
            [
                "Flash to bear the writes",
                decimal_size(lasting_flash(traffic.write_bytes_per_s, rated_dwpd)),
            ]
        )
        note += " Unless drives are given, the larger of the last two is priced."
    return Table(["Capacity", "Size"], rows, note)


def _index(index: IndexSize, block_tokens: int) -> Table:
    rows = [
        [f"An entry's block, of {block_tokens:,} tokens", format_size(round(index.block_bytes))],
        ["Entries to fill the tiers", f"{index.entries:,}"],
        ["Memory beyond DRAM", decimal_size(index.memory_bytes)],
    ]
    note = "With less memory, or a lower max_blocks, the index fills before the tiers do."
    if index.nodes > 1:
        note = (
            f"The index limits capacity: a node has at most {MAX_BLOCKS:,} entries, which fill "
            f"{MAX_BLOCKS / index.entries:.1%} of the tiers. Use {index.nodes:,} nodes, or blocks "
            f"of {block_tokens * index.nodes:,} tokens or more."
        )
    note += " Each rank's share of a block takes an entry (see --tp), and compression adds more."
    return Table(["Index", "Size"], rows, note)


def _bandwidth(traffic: Traffic) -> Table:
    rates = {
        "Written": traffic.write_bytes_per_s,
        "Written, busiest minute": traffic.peak_write_bytes_per_s,
        "Read": traffic.read_bytes_per_s,
        "Read, busiest minute": traffic.peak_read_bytes_per_s,
        "Read from flash": traffic.flash_read_bytes_per_s,
    }
    rows = [[name, f"{decimal_size(rate)}/s"] for name, rate in rates.items() if rate is not None]
    note = f"The node serves {number(traffic.hit_tokens_per_s)} tokens/s."
    return Table(["Bandwidth", "Rate"], rows, note)


def _endurance(endurance: Endurance, drives_given: bool) -> Table:
    rows = [
        ["Striped", f"{endurance.dwpd_striped:,.2f}"],
        ["Mirrored", f"{endurance.dwpd_mirrored:,.2f}"],
    ]
    note = (
        f"{decimal_size(endurance.write_bytes_per_s)}/s onto "
        f"{decimal_size(endurance.capacity_bytes)}, without write amplification."
    )
    note += "" if drives_given else " That is the least flash that holds the blocks."
    return Table(["Drive writes per day", "DWPD"], rows, note)


def _break_even(plan: Plan) -> Table:
    even, given = plan.break_even, plan.assumptions
    prefixes = (even.dram_tokens, even.flash_tokens)
    rows = [["Faster, from this many tokens", *(f"{n:,}" if n else "never" for n in prefixes)]]
    keeps = (even.dram_keep_seconds, even.flash_keep_seconds)
    if keeps != (None, None):
        cells = ("-" if seconds is None else duration(seconds) for seconds in keeps)
        rows.append(["Cheaper, if reused within", *cells])
    note = (
        f"Prefill at {number(given.prefill_tokens_per_s)} tokens/s equals loading a long prefix "
        f"at {decimal_size(even.bytes_per_s)}/s. A load waits {duration(given.latency_seconds)}, "
        f"then moves {decimal_size(given.bandwidths.link)}/s from DRAM or "
        f"{decimal_size(given.bandwidths.from_flash)}/s from flash."
    )
    return Table(["Reloading against recomputing", "DRAM", "Flash"], rows, note)


def _ratios(trace: TraceFindings) -> Table:
    columns = {"Before hits": trace.ratio_before}
    if trace.setup.engines.hbm_blocks:
        columns["After HBM's"] = trace.ratio_after_hbm
    columns["After all hits"] = trace.ratio_after

    def cells(ratios: Ratios) -> list[str]:
        figures = (ratios.overall, ratios.p10, ratios.p50, ratios.p90, ratios.p99)
        return [*map(number, figures), *map(percent, ratios.shares)]

    labels = ["Overall", "p10", "p50", "p90", "p99", f"Requests under {RATIO_EDGES[0]}"]
    labels += [f"from {low:,} to {high:,}" for low, high in pairwise(RATIO_EDGES)]
    labels.append(f"from {RATIO_EDGES[-1]:,}")
    rows = zip(labels, *(cells(ratios) for ratios in columns.values() if ratios), strict=True)
    note = "Tokens to prefill for each token to decode. Requests without output are left out."
    return Table(["Input-to-output ratio", *columns], [list(row) for row in rows], note)
