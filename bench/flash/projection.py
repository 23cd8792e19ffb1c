"""The rates that larger machines would reach, worked out from the costs that were measured here."""

from __future__ import annotations

from typing import NamedTuple

from bench import markdown
from bench.flash import costs
from ctxmem.workload.speed import Stats


class Machine(NamedTuple):
    cores: int
    core_speed: float  # against a core of the machine that measured the costs
    network_gb_per_s: float
    flash_gb_per_s: float


MACHINES = {"Memory node": Machine(64, 1, 100, 55), "DPU": Machine(16, 1 / 3, 50, 55)}
# An engine looks its blocks up before it gets them.
CALLS = {"cold gets": "lookup_get", "puts": "put"}

ASSUMPTIONS = (
    "Worked out, not measured. Each rate is the least of four, in uncompressed GB/s: the network; "
    "the flash times the compression ratio; the cores over the node's CPU time for a GB; and one "
    "over its time under the GIL for a GB. It assumes that the work spreads evenly over all cores, "
    "that neither the store's lock nor memory bandwidth limits it, that the NIC moves the blocks "
    "at no cost to the cores, that drives write as fast as they read, and that nothing is "
    "reclaimed. "
) + " ".join(
    f"{name}: {one.cores} cores, each {one.core_speed:.2g}x as fast as one here, "
    f"{one.network_gb_per_s:g} GB/s of network and {one.flash_gb_per_s:g} of flash."
    for name, one in MACHINES.items()
)


def ceilings(machine: Machine, measured: Stats, call: str) -> dict[str, float]:
    """Returns the GB/s that each resource would allow by itself."""
    return {
        "network": machine.network_gb_per_s,
        "flash": machine.flash_gb_per_s * measured["compression_ratio"],
        "cores": machine.cores * machine.core_speed / measured[f"{call}_node_cpu_s_per_gb"],
        "GIL": machine.core_speed * 1e3 / measured[f"{call}_gil_ms_per_gb"],
    }


def table(results: dict[str, Stats]) -> str:
    """Returns no text if none of the cases that measure costs has run."""
    cases = [case for case in costs.CASES if case in results]
    if not cases:
        return ""

    def cell(machine: Machine, case: str, call: str) -> str:
        limit, rate = min(ceilings(machine, results[case], call).items(), key=lambda one: one[1])
        return f"{rate:.1f} GB/s, {limit}"

    rows = [
        [f"{name}, {label}", *(cell(machine, case, call) for case in cases)]
        for name, machine in MACHINES.items()
        for label, call in CALLS.items()
    ]
    headings = ["worked out: rate, and its limit", *(c.removeprefix("costs-") for c in cases)]
    return f"{markdown.table(headings, rows)}\n\n{ASSUMPTIONS}"
