"""Nothing leaks, and nothing outgrows its bound."""

import contextlib
import statistics
from pathlib import Path

import psutil

from ctxmem.types.packing import PREFIX
from ctxmem.v1 import control_pb2 as pb
from tests.chaos import heap
from tests.chaos.cluster import DRAM, FLASH, OBJECT
from tests.support import eventually

# What the last third of a run may have beyond the middle third. The first is for warming up.
SLACK = {"KiB of heap": 6144, "descriptors": 16, "mappings": 64}
# A volume here has 64 segments. Each is open once to be read, and a few also to be written.
MAX_OPEN_SEGMENTS = 80
# The arena rounds a block up to this. Here only packed blocks have a size that needs it.
ALIGNMENT = 64
BUSY = ("pins", "dram_reserved_bytes", "loading_bytes", "dirty_bytes")


def count_packed(cluster, node):
    request, reply = pb.ListNamespacesRequest(), pb.ListNamespacesResponse
    listed = cluster.call(node, "ListNamespaces", request, reply, alone=True).namespaces
    return sum(one.blocks for one in listed if one.identity.dtype.startswith(PREFIX))


def check_at_rest(cluster, node):
    packed = count_packed(cluster, node)

    def resting():
        counters = cluster.counters(node)
        return counters and not any(counters[name] for name in BUSY) and counters

    try:
        counters = eventually(resting)
    except AssertionError:
        held = {name: cluster.counters(node).get(name) for name in BUSY}
        raise AssertionError(f"promise 4: {node.name} has {held}") from None
    padding = DRAM - counters["dram_free_bytes"] - counters["dram_bytes"]
    assert 0 <= padding <= (ALIGNMENT - 1) * min(packed, counters["dram_blocks"]), counters
    assert counters.get("flash_file_bytes", 0) <= FLASH, counters
    assert counters.get("object_file_bytes", 0) <= OBJECT, counters
    assert "Traceback" not in node.log(), node.log()


def count_descriptors(process):
    """Leaves out two kinds that come and go with the load, and checks their own bounds instead."""
    targets = []
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(str(link.readlink()))
    segments, rings = (sum(kind in each for each in targets) for kind in (".segment", "[io_uring]"))
    assert segments <= MAX_OPEN_SEGMENTS and rings <= process.num_threads(), "promise 7"
    return len(targets) - segments - rings


class Footprints:
    def __init__(self, holders):
        self._samples = {holder: [] for holder in holders}

    def measure(self):
        for holder, samples in self._samples.items():
            process = psutil.Process(holder.process.pid)
            mappings = Path(f"/proc/{process.pid}/maps").read_text().count("\n")
            samples.append(
                (heap.live_bytes(holder.heap) >> 10, count_descriptors(process), mappings)
            )

    def check(self):
        grown = []
        for holder, samples in self._samples.items():
            third = len(samples) // 3
            for what, series in zip(SLACK, zip(*samples, strict=True), strict=True):
                parts = series[:third], series[third:-third], series[-third:]
                first, middle, last = map(statistics.median_low, parts)
                print(f"{holder.name}, {what} in each third: {first}, {middle}, {last}")
                grown += [f"{holder.name}'s {what}"] * (last > middle + SLACK[what])
        assert not grown, f"promise 7: these keep growing: {grown}"
