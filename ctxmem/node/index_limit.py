"""How many entries the index may have, and whether that is what limits the node's capacity."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from ctxmem.node.config import Config
from ctxmem.sizes import format_size
from ctxmem.types.capacity import (
    INDEX_BYTES_COLD,
    INDEX_BYTES_DRAM,
    LIVE_SHARE,
    MAX_BLOCKS,
    index_budget,
    spare_bytes_for,
)
from ctxmem.types.findings import ok, warning
from ctxmem.v1.control_pb2 import Finding

# Earlier releases had this default, and entries of at least this size.
_FIXED_DEFAULT, _FIXED_DEFAULT_ENTRY_BYTES = 50_000_000, 118
_LEAST_DEFAULT = 65_536
# No block takes less room in any tier.
_LEAST_FOOTPRINT = 64
# The arena is assumed to hold no smaller blocks than this, when its entries' memory is set aside.
_SMALL_BLOCK = 4096
_DRAM_FILE_RECORD_BYTES = 80
# A cold block is described twice: in its extent's manifest and in its segment's footer.
_MANIFEST_BYTES = 128
_LEAST_NAME_BYTES, _NAME_BYTES_PER_ENTRY = 4 << 20, 32
# The blocks' mean size counts once they take this share of the index, and the index is said to
# be the limit if its entries would fill less than the second share of a tier.
_SAMPLE_SHARE, _ENOUGH_SHARE = 0.01, 0.9
_FULL_SHARE = 0.99

log = logging.getLogger(__name__)


class Limits(NamedTuple):
    entries: int
    name_bytes: int  # for the names of sessions and namespaces, beyond 64 bytes of each


def limits_of(config: Config, memory: int) -> Limits:
    """`memory` is what the machine or the cgroup has."""
    entries = config.max_blocks or _default_entries(config, memory - config.dram)
    # Names come out of the margin, so their allowance does not grow with a large default.
    named = config.max_blocks or min(entries, _FIXED_DEFAULT)
    name_bytes = min(config.capacity // 8, named * _NAME_BYTES_PER_ENTRY)
    return Limits(entries, max(_LEAST_NAME_BYTES, name_bytes))


def _default_entries(config: Config, spare: int) -> int:
    budget = index_budget(spare)
    resident_bytes = INDEX_BYTES_DRAM + (_DRAM_FILE_RECORD_BYTES if config.dram_file else 0)
    entries = budget // resident_bytes
    if config.persistent or config.demote_to:
        resident = min(entries, config.dram // _SMALL_BLOCK)
        entries = resident + (budget - resident * resident_bytes) // INDEX_BYTES_COLD
        # Whatever fitted in this memory under the fixed default must still open whole.
        entries = max(entries, min(_FIXED_DEFAULT, spare // _FIXED_DEFAULT_ENTRY_BYTES))
    if not config.demote_to:  # The size of the node behind is not known.
        # Each block may have a second entry, for a parent that is not stored.
        entries = min(entries, 2 * (config.dram + config.cold_capacity) // _LEAST_FOOTPRINT)
    return min(MAX_BLOCKS, max(_LEAST_DEFAULT, entries))


class Shortage(NamedTuple):
    """The index has too few entries to fill a tier with blocks like those that it holds."""

    tier: str
    footprint: float  # of the mean block, in that tier
    entries_needed: int
    full: bool


def shortage_of(config: Config, counters: Mapping[str, int]) -> Shortage | None:
    entries, limit = counters["index_entries"], counters["index_max_entries"]
    if entries < _SAMPLE_SHARE * limit:
        return None
    full, shortages = entries >= _FULL_SHARE * limit, []
    if blocks := counters["dram_blocks"]:
        unused = counters["dram_free_bytes"] + counters["dram_reserved_bytes"]
        footprint = max(_LEAST_FOOTPRINT, (counters["dram_capacity_bytes"] - unused) / blocks)
        shortages.append(Shortage("DRAM", footprint, int(config.dram / footprint), full))
    if blocks := counters["flash_blocks"] + counters["object_blocks"]:
        stored = counters["flash_stored_bytes"] + counters["object_stored_bytes"]
        footprint = stored / blocks + _MANIFEST_BYTES
        needed = int(config.cold_capacity * LIVE_SHARE / footprint)
        shortages.append(Shortage(_cold_tiers_of(config), footprint, needed, full))
    worst = max(shortages, key=lambda one: one.entries_needed, default=None)
    return worst if worst and limit < _ENOUGH_SHARE * worst.entries_needed else None


def check_index(config: Config, counters: Mapping[str, int]) -> Finding:
    limit = counters["index_max_entries"]
    if (shortage := shortage_of(config, counters)) is None:
        return ok("index", describe(config, limit))
    effect = "is full, and evicts blocks" if shortage.full else "will be full, and evict blocks,"
    detail = (
        f"the index {effect} with {limit / shortage.entries_needed:.1%} of {shortage.tier} in use: "
        f"it has {limit:,} entries, and blocks that take "
        f"{format_size(round(shortage.footprint))} need {shortage.entries_needed:,}"
    )
    return warning("index", detail, _remedy(config, shortage))


def describe(config: Config, limit: int) -> str:
    cold = config.cold_capacity * LIVE_SHARE
    tier = _cold_tiers_of(config) if cold > config.dram else "DRAM"
    smallest = max(_LEAST_FOOTPRINT, round(max(cold, config.dram) / limit))
    return (
        f"the index has room for {limit:,} blocks, which fill {tier} if they take "
        f"{format_size(smallest)} or more"
    )


def _cold_tiers_of(config: Config) -> str:
    return " and ".join(["flash"] * bool(config.flash) + ["the object tier"] * bool(config.object))


def _remedy(config: Config, shortage: Shortage) -> str:
    needed, larger = shortage.entries_needed, "give the engines larger blocks"
    if needed > MAX_BLOCKS:
        more = "raise max_blocks" if config.max_blocks else "give the node more memory"
        return (
            f"{larger}, or spread the capacity over more nodes; "
            f"for up to {MAX_BLOCKS:,} entries, {more}"
        )
    entry_bytes = INDEX_BYTES_DRAM if shortage.tier == "DRAM" else INDEX_BYTES_COLD
    memory = f"{format_size(spare_bytes_for(needed * entry_bytes))} of memory beyond dram"
    if config.max_blocks:
        return f"raise or remove max_blocks, for which the node needs {memory}; or {larger}"
    return f"give the node {memory}, if need be by lowering dram; or {larger}"


class ShortageLog:
    """Warns once when a shortage can be foreseen, and once when it begins."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._reported: bool | None = None

    def note(self, counters: Mapping[str, int]) -> None:
        shortage = shortage_of(self._config, counters)
        state = shortage.full if shortage else None
        if shortage and state != self._reported:
            finding = check_index(self._config, counters)
            log.warning("%s; %s", finding.detail, finding.remedy)
        self._reported = state
