"""The results as Markdown."""

from __future__ import annotations

from bench import markdown
from bench.flash import full_volume, latency, many_segments, startup
from bench.flash.rig import CHAIN_BLOCKS, CHAIN_BYTES, Rig
from bench.flash.targets import GET_OF_CEILING, GET_OF_FIO, PUT_SHARE, targets
from ctxmem.workload.speed import KIB, Stats

UNITS = {
    "_cpu_s_per_gb": ("CPU s/GB", ".2f"),
    "_ms_per_gb": ("ms/GB", ".1f"),
    "_gb_per_s": ("GB/s", ".2f"),
    "_percent": ("%", ".2f"),
    "_us": ("µs", ".0f"),
    "_mib": ("MiB", ".0f"),
    "_s": ("s", ".2f"),
    "": ("", "g"),
}

NOTES = {
    "cpu": "ceiling = cores / (1/a + 1/b + 1/c), over the one-core rates of decrypt, decode and "
    "copy for gets, and of copy, encode and encrypt for puts. Copy is memcpy.",
    "fio": "direct, sequential, libaio, as many bytes as the working set; the best shape counts.",
    "put": f"one thread, {CHAIN_BLOCKS} blocks ({CHAIN_BYTES / 1e6:.0f} MB) a call, through the "
    f"flush, on a {Rig.flash} tier that never has to reclaim. "
    f"Target: {PUT_SHARE} x min(fio write, put ceiling).",
    "cold-get": "the same calls, after a restart. `own` is into the caller's own memory, and the "
    "others into memory from `alloc`. "
    f"Target: {GET_OF_FIO} x fio read, or {GET_OF_CEILING} x get ceiling.",
    "costs-16KiB": "the node's CPU and its time under the GIL, for the working set in blocks of "
    "each size, from and into the caller's own memory. `gil` is the time from each take of the "
    "GIL to its release, and `gil cpu` the holder's CPU time in it.",
    "gil-control": "what the GIL's clock sees of a Python loop, of hashing that releases the GIL, "
    "and of a node that answers scrapes, each as a share of the process's CPU time.",
    "full-volume": f"conversations grow by {full_volume.TURN_BLOCKS} blocks of "
    f"{full_volume.BLOCK_BYTES // KIB} KiB a turn, and fill half (light: a quarter) of a "
    f"volume of {full_volume.VOLUME_OVER_DRAM}x the DRAM. `full` starts after "
    f"{full_volume.AGEING_VOLUMES}x its size has been written, and `empty` is the mean of a new "
    "volume before and one after. One run.",
    "many-segments": f"on tmpfs, beside a node with {many_segments.FEW} segments. The two take "
    f"turns for {many_segments.ROUNDS} rounds, while the other is stopped. One run.",
    "latency": f"gets of {latency.GET_BYTES // KIB} KiB, back to back (tight) or "
    f"{latency.PAUSES['spaced'] * 1e3:g} ms apart (spaced). Another process puts "
    f"{CHAIN_BLOCKS} blocks a call, at {latency.PACED_GB_PER_S} GB/s (paced) or without pause.",
    "latency-control": "the same on a node without flash, where nothing slows a saturating putter. "
    "One run.",
    "start-1m": f"blocks of {startup.BLOCK_BYTES} bytes, after a clean stop, with the node's files "
    "out of the page cache. The times include Python's start. The index is all the private "
    "memory that the node has beyond an empty one's.",
    "1tb": "a 1 TB tier that holds only the working set. One run.",
    "mooncake": "its bucket backend, with a 1 s heartbeat instead of 10 s. It neither compresses "
    "nor encrypts, and goes through the page cache. It writes once a heartbeat, so a small DRAM "
    "caps its puts; refused ones are retried, and the time ends with a sync. It is not restarted: "
    "later puts empty its DRAM. `get` starts with the page cache dropped, `page cache get` warm. "
    "It may evict a block before writing it; the rates count the blocks that it returns. "
    "One run.",
}


def figures_table(results: dict[str, Stats]) -> str:
    rows = []
    for case, figures in results.items():
        for name, value in figures.items():
            suffix = next(suffix for suffix in UNITS if name.endswith(suffix))
            unit, spec = UNITS[suffix]
            label = name.removesuffix(suffix).replace("_", " ")
            rows.append([case, label, f"{round(value, 3):{spec}} {unit}".strip()])
    return markdown.table(["case", "figure", "measured"], rows)


def notes(results: dict[str, Stats]) -> str:
    return "\n".join(f"- {case}: {NOTES[case]}" for case in results if case in NOTES)


def targets_table(results: dict[str, Stats]) -> str:
    rows = [
        [
            target.name,
            f"{target.measured:.2f}{target.unit}",
            f"{'≤' if target.at_most else '≥'} {target.bound:.2f}{target.unit}",
            "yes" if target.met else "**no**",
        ]
        for target in targets(results)
    ]
    return markdown.table(["figure", "measured", "target", "met"], rows)
