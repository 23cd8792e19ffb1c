"""The cases. Each is run as this module's main, in isolation.

Each node is in a network namespace of its own, behind a bridge. Mooncake runs on loopback.
"""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ctxmem
from bench import isolation, system
from bench.stores import mooncake
from bench.stores.node import Node, start_node
from ctxmem.workload import speed
from ctxmem.workload.speed import MIB, MeasurementError, Stats
from tests.hosts.etcd import EtcdProcess
from tests.hosts.network import Network
from tests.support.conversations import converse, count_whole, open_cache
from tests.support.waiting import eventually

SIZES = (1, 2, 4, 8)
CASES = ("mooncake", *(f"lookup-{size}" for size in SIZES), "replicas-1", "replicas-2", "outage")
KEYS, ROOT_KEYS, LOOKUPS = 2000, 200, 2000


@contextlib.contextmanager
def _cluster(size: int) -> Iterator[tuple[ctxmem.Client, list[Node], list[Any]]]:
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(contextlib.closing(Network()))
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        etcd = EtcdProcess(directory, network.add_host()).start()
        stack.callback(etcd.kill)
        hosts = [network.add_host() for _ in range(size)]
        flags = "--insecure", "--etcd", etcd.url
        nodes = [
            stack.enter_context(start_node(256 * MIB, *flags, host=h.ip, wrapper=h.wrapper))
            for h in hosts
        ]
        client = stack.enter_context(ctxmem.connect(nodes[0].address))
        eventually(lambda: len(client.nodes) == size)
        yield client, nodes, hosts


def _lookups(size: int) -> Stats:
    """Times lookups where every node has the root, and one has the rest of each conversation."""
    with _cluster(size) as (client, nodes, _):
        cache = open_cache(client, block_bytes=speed.LOOKUP_BLOCK_BYTES)
        chains = converse(cache, 4 * size, ROOT_KEYS, 1, KEYS - ROOT_KEYS)
        ours, theirs = speed.Meter(), speed.Meter([system.cpu_clock(n.process) for n in nodes])
        durations = []
        with theirs, ours:
            for number in range(LOOKUPS):
                start = time.perf_counter()
                found = cache.lookup(chains[number % len(chains)])
                durations.append(time.perf_counter() - start)
                if found != KEYS:
                    raise MeasurementError(f"a lookup found {found} of {KEYS} blocks")
        return speed.percentiles("lookup", iter(durations)) | {
            "client_cpu_us": ours.cpu / LOOKUPS * 1e6,
            "node_cpu_us": (theirs.cpu - ours.cpu) / size / LOOKUPS * 1e6,
        }


def _mooncake() -> Stats:
    with contextlib.ExitStack() as stack:
        store = mooncake.Mooncake(stack, 256 * MIB, shm=False)
        blocks = speed.Blocks(store, KEYS, speed.LOOKUP_BLOCK_BYTES)
        blocks.put()
        return speed.percentiles("lookup", blocks.lookups(KEYS, LOOKUPS))


def _survival(replicas: int) -> Stats:
    with _cluster(3) as (client, nodes, _):
        cache = open_cache(client, replicas=replicas)
        chains = converse(cache, 60, seed=None)
        held = [node.counters()["bytes"] for node in nodes]
        nodes[int(np.argmax(held))].process.kill()
        return {"imbalance": max(held) / min(held), "whole": count_whole(cache, chains)}


def _outage() -> Stats:
    with _cluster(3) as (client, _, hosts):
        cache = open_cache(client)
        chain = converse(cache, 6)[0]
        durations = []
        with hosts[1].cut_off():
            until = time.monotonic() + 10
            while (start := time.monotonic()) < until:
                cache.lookup(chain)
                durations.append(time.monotonic() - start)
        healed = time.monotonic()
        eventually(lambda: len(client.nodes) == 3)
        return {
            "rejoin_s": time.monotonic() - healed,
            "slowest_s": max(durations),
            "next_slowest_s": sorted(durations)[-2],
            "calls": len(durations),
        }


def run_case(case: str) -> Stats:
    match case.split("-"):
        case ["lookup", size]:
            return _lookups(int(size))
        case ["replicas", replicas]:
            return _survival(int(replicas))
    return _outage() if case == "outage" else _mooncake()


if __name__ == "__main__":
    isolation.child_main(run_case)
