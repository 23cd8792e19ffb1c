"""Index, endurance, break-even and cost. `dataclasses.asdict` of a Plan is what `--json` prints."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ctxmem.types.capacity import (
    INDEX_BYTES_COLD,
    INDEX_BYTES_DRAM,
    LIVE_SHARE,
    MAX_BLOCKS,
    MAX_NODES,
    spare_bytes_for,
)
from ctxmem.workload.costs import DAY, GB, HOUR, MONTH, MonthlyCost, Prices
from ctxmem.workload.plan.hardware import Design, designs, lasting_flash
from ctxmem.workload.plan.shape import Shape
from ctxmem.workload.plan.traffic import TraceFindings, Traffic
from ctxmem.workload.replay.simulation import Bandwidths
from ctxmem.workload.tables import decimal_size, number

MAX_PREFIX_TOKENS = 2**24


@dataclass(frozen=True)
class Assumptions(Prices):
    checkpoint_tokens: int
    block_tokens: int  # the engines'
    latency_seconds: float
    bandwidths: Bandwidths
    write_bytes_per_s: float | None  # the write rate to flash; overrides the traffic's
    drives: int
    drive_bytes: float | None
    rated_dwpd: float = 1


@dataclass(frozen=True)
class IndexSize:
    """The index that it takes to fill the tiers."""

    block_bytes: float  # one rank's share of an engine's block
    entries: int
    memory_bytes: int  # beyond the arena, with the margin that a node leaves
    nodes: int  # more than one if the entries exceed what one node's index can have


@dataclass(frozen=True)
class Endurance:
    write_bytes_per_s: float
    capacity_bytes: float
    dwpd_striped: float
    dwpd_mirrored: float


@dataclass(frozen=True)
class BreakEven:
    """The points at which reloading beats recomputing. None means never, or a missing price."""

    bytes_per_s: float
    dram_tokens: int | None
    flash_tokens: int | None
    dram_keep_seconds: float | None
    flash_keep_seconds: float | None


@dataclass(frozen=True)
class Plan:
    modelled: bool
    token_bytes: int
    stored_token_bytes: float
    shape: Shape
    traffic: Traffic | None
    flash_provisioned_bytes: float | None
    index: IndexSize | None
    endurance: Endurance | None
    break_even: BreakEven
    monthly_cost: MonthlyCost | None
    trace: TraceFindings | None
    assumptions: Assumptions
    engines_freed: float | None  # of prefill
    designs: list[Design]
    problems: list[str]  # why the load cannot be served as it was described


def make_plan(
    shape: Shape, given: Assumptions, traffic: Traffic | None, findings: TraceFindings | None
) -> Plan:
    provisioned = traffic.flash_bytes / LIVE_SHARE if traffic else None
    flash = given.drives * given.drive_bytes if given.drive_bytes else provisioned or 0
    written = given.write_bytes_per_s or (traffic.write_bytes_per_s if traffic else 0)
    if traffic and given.write_bytes_per_s:
        traffic = replace(traffic, write_bytes_per_s=written, peak_write_bytes_per_s=None)
    endurance = None
    if written and flash:
        dwpd = written * DAY / flash
        endurance = Endurance(written, flash, dwpd, 2 * dwpd)
    token_bytes = shape.stored_token_bytes(given.checkpoint_tokens)
    block_bytes = token_bytes * given.block_tokens / shape.stored_shards
    sized, freed, cost = [], None, None
    if traffic:
        sized = designs(traffic, block_bytes, given.rated_dwpd)
        freed = given.engines_freed(traffic.hit_tokens_per_s, traffic.computed_tokens_per_s)
        if given.any_known:
            lasting = lasting_flash(written, given.rated_dwpd)
            bought = flash if given.drive_bytes or not flash else max(flash, lasting)
            cost = given.monthly_cost(traffic.dram_bytes, bought, freed)
    return Plan(
        modelled=True,
        token_bytes=shape.token_bytes,
        stored_token_bytes=token_bytes,
        shape=shape,
        traffic=traffic,
        flash_provisioned_bytes=provisioned,
        index=_index_size(block_bytes, traffic.dram_bytes if traffic else 0, flash),
        endurance=endurance,
        break_even=_break_even(shape, given),
        monthly_cost=cost,
        trace=findings,
        assumptions=given,
        engines_freed=freed,
        designs=sized,
        problems=list(_problems(traffic, given, sized)) if traffic else [],
    )


def _problems(traffic: Traffic, given: Assumptions, sized: list[Design]) -> Iterator[str]:
    link, flash = given.bandwidths.link, given.bandwidths.flash
    if (moved := max(traffic.read_bytes_per_s, traffic.write_bytes_per_s)) > link:
        yield (
            f"The load moves {decimal_size(moved)}/s, which one link of {decimal_size(link)}/s "
            f"cannot carry; it takes {math.ceil(moved / link):,}. See --link-bandwidth."
        )
    if (from_flash := traffic.flash_read_bytes_per_s or 0) > flash:
        yield (
            f"The load reads {decimal_size(from_flash)}/s from flash, "
            f"and the drives give {decimal_size(flash)}/s. See --flash-bandwidth."
        )
    drives = given.drives * (given.drive_bytes or math.inf)
    if (needed := traffic.flash_bytes / LIVE_SHARE) > drives:
        yield f"It needs {decimal_size(needed)} of flash; the drives have {decimal_size(drives)}."
    if traffic.flash_bytes and lasting_flash(traffic.write_bytes_per_s, given.rated_dwpd) > drives:
        yield (
            f"The drives would be written {number(traffic.write_bytes_per_s * DAY / drives)} times "
            f"a day, and are rated for {given.rated_dwpd:g}. See --dwpd."
        )
    busy = traffic.computed_tokens_per_s / given.prefill_tokens_per_s
    if given.engines is not None and busy > given.engines:
        yield f"Even with the cache, prefill takes {number(busy)} engines, not {given.engines:,}."
    if not any(design.works for design in sized):
        yield f"The load takes more than the {MAX_NODES} nodes that a cluster can have; split it."


def _index_size(block_bytes: float, dram: float, flash: float) -> IndexSize | None:
    if not (dram or flash):
        return None
    resident = round(dram / block_bytes)
    entries = max(1, resident, round(flash * LIVE_SHARE / block_bytes))
    size = resident * INDEX_BYTES_DRAM + (entries - resident) * INDEX_BYTES_COLD
    return IndexSize(block_bytes, entries, spare_bytes_for(size), math.ceil(entries / MAX_BLOCKS))


def _break_even(shape: Shape, given: Assumptions) -> BreakEven:
    def shortest_prefix(bandwidth: float) -> int | None:
        # Load time is concave in the token count, so loading wins for every prefix beyond the first
        # where it does. That allows bisection.
        def loading_wins(tokens: int) -> bool:
            loading = given.latency_seconds + shape.load_bytes(tokens) / bandwidth
            return bool(loading < tokens / given.prefill_tokens_per_s)

        tokens = bisect_left(range(MAX_PREFIX_TOKENS), True, key=loading_wins)
        return tokens if tokens < MAX_PREFIX_TOKENS else None

    def keep_seconds(price: float | None, live_share: float) -> float | None:
        if not price or given.engine_price is None:
            return None
        gigabytes = shape.stored_token_bytes(given.checkpoint_tokens) / GB / live_share
        return given.engine_price / HOUR / given.prefill_tokens_per_s / (gigabytes * price / MONTH)

    return BreakEven(
        bytes_per_s=shape.full_bytes * given.prefill_tokens_per_s,
        dram_tokens=shortest_prefix(given.bandwidths.link),
        flash_tokens=shortest_prefix(given.bandwidths.from_flash),
        dram_keep_seconds=keep_seconds(given.dram_price, 1),
        flash_keep_seconds=keep_seconds(given.flash_price, LIVE_SHARE),
    )
