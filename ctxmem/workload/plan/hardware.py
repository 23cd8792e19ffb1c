"""How many nodes of each kind a load takes, and which of a node's limits decides that."""

import math
from dataclasses import dataclass

from ctxmem.types.capacity import INDEX_BYTES_COLD, LIVE_SHARE, MAX_BLOCKS, MAX_NODES, index_budget
from ctxmem.workload.costs import DAY
from ctxmem.workload.plan.traffic import Traffic

DRIVES, DRIVE_BYTES, DRIVE_READ_BYTES_PER_S = 8, 15e12, 55e9 / 8


@dataclass(frozen=True)
class NodeKind:
    name: str
    memory_bytes: float
    arena_bytes: float  # the most of that which may hold blocks; the index needs the rest
    link_bytes_per_s: float
    links: str
    # Whether it keeps in DRAM what the plan puts there. If not, it serves everything from flash.
    keeps_dram: bool


KINDS = (
    NodeKind("memory node", 1e12, 0.9e12, 100e9, "2 x 400G", keeps_dram=True),
    NodeKind("DPU", 32e9, 12e9, 50e9, "400G", keeps_dram=False),
)


@dataclass(frozen=True)
class Design:
    kind: str
    nodes: int
    dram_bytes: float  # these three are for each node
    drives: int
    links: str
    limit: str  # that takes the most nodes
    nodes_by_limit: dict[str, float]
    works: bool  # whether one cluster can have so many nodes


def lasting_flash(write_bytes_per_s: float, rated_dwpd: float) -> float:
    """Returns the bytes of flash whose rated endurance bears these writes."""
    return write_bytes_per_s * DAY / rated_dwpd


def designs(traffic: Traffic, block_bytes: float, rated_dwpd: float) -> list[Design]:
    return [_design(kind, traffic, block_bytes, rated_dwpd) for kind in KINDS]


def _design(kind: NodeKind, traffic: Traffic, block_bytes: float, rated_dwpd: float) -> Design:
    """Links and drives are sized for the busiest minute, and endurance for the mean."""
    read = traffic.peak_read_bytes_per_s or traffic.read_bytes_per_s
    written = traffic.peak_write_bytes_per_s or traffic.write_bytes_per_s
    held = max(traffic.flash_bytes, traffic.dram_bytes)
    on_flash, from_flash = held, read
    if kind.keeps_dram:
        on_flash = traffic.flash_bytes
        if traffic.flash_read_bytes_per_s is not None and traffic.read_bytes_per_s:
            from_flash *= traffic.flash_read_bytes_per_s / traffic.read_bytes_per_s
    drives = {
        "flash capacity": on_flash / LIVE_SHARE / DRIVE_BYTES,
        "flash bandwidth": (from_flash + written) / DRIVE_READ_BYTES_PER_S,
        "endurance": lasting_flash(traffic.write_bytes_per_s, rated_dwpd) / DRIVE_BYTES,
    }
    drives = drives if on_flash else {}
    index_bytes = index_budget(int(kind.memory_bytes - kind.arena_bytes))
    needs = {
        "DRAM": traffic.dram_bytes / kind.arena_bytes if kind.keeps_dram else 0,
        "link": max(read, written) / kind.link_bytes_per_s,
        "index": held / block_bytes / min(MAX_BLOCKS, index_bytes // INDEX_BYTES_COLD),
        **{limit: count / DRIVES for limit, count in drives.items()},
    }
    limit = max(needs, key=needs.__getitem__)
    nodes = max(1, math.ceil(needs[limit]))
    return Design(
        kind=kind.name,
        nodes=nodes,
        dram_bytes=traffic.dram_bytes / nodes if kind.keeps_dram else kind.arena_bytes,
        drives=math.ceil(max(drives.values(), default=0) / nodes),
        links=kind.links,
        limit=limit,
        nodes_by_limit=needs,
        works=nodes <= MAX_NODES,
    )
