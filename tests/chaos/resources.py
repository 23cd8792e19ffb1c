"""Nothing leaks, and nothing outgrows its bound."""

import statistics
from pathlib import Path

import psutil

from tests.chaos.cluster import DRAM, FLASH, OBJECT
from tests.support import eventually

# What the last third of a run may have beyond the middle third. The first is for warming up.
SLACK = {"MiB of memory": 16, "descriptors": 16, "mappings": 64}
# A node's memory rises for some ten minutes before it levels off.
LEAST_MINUTES = 30


def check_at_rest(cluster, node):
    def resting():
        counters = cluster.counters(node)
        busy = ("pins", "dram_reserved_bytes", "loading_bytes", "dirty_bytes")
        return counters and not any(counters[name] for name in busy) and counters

    try:
        counters = eventually(resting)
    except AssertionError:
        raise AssertionError(f"promise 4: {node.name} has {cluster.counters(node)}") from None
    assert counters["dram_free_bytes"] + counters["dram_bytes"] == DRAM, counters
    assert counters["flash_file_bytes"] <= FLASH, counters
    assert counters["object_file_bytes"] <= OBJECT, counters
    assert "Traceback" not in node.log(), node.log()


class Footprints:
    def __init__(self, holders):
        self._samples = {holder: [] for holder in holders}

    def measure(self):
        for holder, samples in self._samples.items():
            process = psutil.Process(holder.process.pid)
            mappings = Path(f"/proc/{process.pid}/maps").read_text().count("\n")
            samples.append((process.memory_info().rss >> 20, process.num_fds(), mappings))

    def check(self, minutes):
        """A run of a few rests is too short to tell."""
        grown = []
        for holder, samples in self._samples.items():
            if not (third := len(samples) // 3):
                return
            for what, series in zip(SLACK, zip(*samples, strict=True), strict=True):
                parts = series[:third], series[third:-third], series[-third:]
                first, middle, last = map(statistics.median_low, parts)
                print(f"{holder.name}, {what} in each third: {first}, {middle}, {last}")
                settled = what != "MiB of memory" or minutes >= LEAST_MINUTES
                grown += [f"{holder.name}'s {what}"] * (settled and last > middle + SLACK[what])
        assert not grown, f"promise 7: these keep growing: {grown}"
