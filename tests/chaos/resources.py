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
# A timeout moves part of a client's buffer to a new file, of which the client keeps at most 64. The
# others are a crowd's 24 buffers, and the staging of its connections.
SHARED_FILE, MAX_SHARED_FILES = "/memfd:ctxmem ", 128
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
    """Leaves out three kinds that come and go with the load, and checks their own bounds."""
    targets = []
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(str(link.readlink()))
    kinds = ".segment", "[io_uring]", SHARED_FILE
    segments, rings, shared = (sum(kind in each for each in targets) for kind in kinds)
    assert segments <= MAX_OPEN_SEGMENTS and rings <= process.num_threads(), "promise 7"
    assert shared <= MAX_SHARED_FILES, "promise 7"
    return len(targets) - segments - rings - shared


def count_mappings(process):
    """Leaves out the clients' shared files, and checks their own bound instead."""
    lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    inodes = [line.split()[4] for line in lines if SHARED_FILE in line]
    assert len(set(inodes)) <= MAX_SHARED_FILES, "promise 7"
    return len(lines) - len(inodes)


class Footprints:
    def __init__(self, holders):
        self._samples = {holder: [] for holder in holders}

    def measure(self):
        for holder, samples in self._samples.items():
            process = psutil.Process(holder.process.pid)
            kib = heap.live_bytes(holder.heap) >> 10
            samples.append((kib, count_descriptors(process), count_mappings(process)))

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
