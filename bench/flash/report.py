"""The results as Markdown."""

from __future__ import annotations

from bench import markdown
from bench.flash import latency, startup
from bench.flash.rig import CHAIN_BLOCKS, CHAIN_BYTES, Rig
from bench.flash.targets import CODEC_RATIO, SHARE, targets
from ctxmem.workload.speed import KIB, Stats

UNITS = {
    "_cpu_s_per_gb": ("CPU s/GB", ".2f"),
    "_gb_per_s": ("GB/s", ".2f"),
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
    f"Target: {SHARE} x min(fio write, put ceiling).",
    "cold-get": "the same calls, after a restart. "
    f"Target: {SHARE} x min({CODEC_RATIO} x fio read, get ceiling).",
    "latency": f"gets of {latency.GET_BYTES // KIB} KiB, back to back (tight) or "
    f"{latency.PAUSES['spaced'] * 1e3:g} ms apart (spaced). Another process puts "
    f"{CHAIN_BLOCKS} blocks a call, at {latency.PACED_GB_PER_S} GB/s (paced) or without pause.",
    "latency-control": "the same on a node without flash, where nothing slows a saturating putter.",
    "start-1m": f"blocks of {startup.BLOCK_BYTES} bytes, after a clean stop, with the node's files "
    "out of the page cache. The index is what a node without flash grows by for as many blocks; "
    "in cases with few blocks it is taken as 0.",
    "1tb": "a 1 TB tier that holds only the working set. One run.",
    "mooncake": "its bucket backend, with a 1 s heartbeat instead of 10 s. It neither compresses "
    "nor encrypts, and goes through the page cache. It writes once a heartbeat, so a small DRAM "
    "caps its puts; refused ones are retried, and the time ends with a sync. It is not restarted: "
    "later puts empty its DRAM. `get` starts with the page cache dropped, `page cache get` warm. "
    "It may evict a block before writing it; the rates count the blocks that it returns.",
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
