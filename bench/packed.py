"""`python -m bench.packed`: what a packed namespace gains and costs, on real bf16 KV."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import click

import ctxmem
from bench import command, isolation, kv, markdown, system
from bench.dram import limits
from bench.flash.rig import (
    BLOCK_BYTES,
    CHAIN_BYTES,
    TIMEOUT,
    Rig,
    chain_keys,
    connect,
    flush,
    real_blocks,
    verify,
)
from bench.stores.mooncake import Mooncake
from bench.stores.node import start_node
from ctxmem.workload.speed import MIB, RING_BYTES, Bytes, Meter, Stats

CHAINS = 22  # nearly 1 GiB
SLOTS = RING_BYTES // CHAIN_BYTES
GB = CHAINS * CHAIN_BYTES / 1e9
LINK = "tbf rate 10gbit burst 2mb latency 20ms"
CASES = (
    *("held-plain", "held-packed", "link-bare", "link-plain", "link-packed"),
    *("host-mooncake", "host-plain", "host-packed", "cold-plain", "cold-packed"),
)

Move = Callable[[Bytes, int], object]  # a chain's keys, and its slot in the ring


class Ring:
    """The caller's own memory. It is larger than the CPU's caches, and every get is verified."""

    def __init__(self, memory: Bytes) -> None:
        self.real = real_blocks()
        self.slots = memory[: SLOTS * CHAIN_BYTES].reshape(SLOTS, *self.real.shape)

    def put(self, move: Move) -> float:
        seconds = 0.0
        for chain in range(CHAINS):
            slot = self.slots[chain % SLOTS]
            slot[:], slot[:, :16] = self.real, chain_keys(chain)
            with Meter() as meter:
                move(chain_keys(chain), chain % SLOTS)
            seconds += meter.wall
        return GB / seconds

    def get(self, move: Move) -> float:
        seconds = 0.0
        for first in range(0, CHAINS, SLOTS):
            chains = [chain_keys(chain) for chain in range(first, min(CHAINS, first + SLOTS))]
            self.slots.fill(0)
            with Meter() as meter:
                for slot, keys in enumerate(chains):
                    move(keys, slot)
            seconds += meter.wall
            for slot, keys in enumerate(chains):
                verify(self.slots[slot], keys, self.real)
        return GB / seconds


def moves(client: ctxmem.Client, ring: Ring, packed: bool) -> tuple[Move, Move]:
    cache = client.namespace(kv.MODEL, "bfloat16", kv.BLOCK_TOKENS, BLOCK_BYTES, packed=packed)
    return (
        lambda keys, slot: cache.put(keys, ring.slots[slot]),
        lambda keys, slot: cache.get(keys, ring.slots[slot]),
    )


def rates(ring: Ring, put: Move, get: Move) -> Stats:
    """The first get maps the pages that it reads, so the second is the one reported."""
    return {"put": ring.put(put), "first_get": ring.get(get), "get": ring.get(get)}


def mooncake_rates() -> Stats:
    with contextlib.ExitStack() as stack:
        store, blocks = Mooncake(stack, 2 * CHAINS * CHAIN_BYTES, shm=True), len(chain_keys(0))
        return rates(
            Ring(store.ring),
            lambda keys, slot: store.put(store.encode(keys), slot * blocks, BLOCK_BYTES),
            lambda keys, slot: store.get(store.encode(keys), slot * blocks, BLOCK_BYTES),
        )


def cold_cost(parent: str, ring: Ring, packed: bool) -> Stats:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        rig = Rig(Path(folder), 256 * MIB)
        with rig.start() as node, connect(node.address) as client:
            ring.put(moves(client, ring, packed)[0])
            flush(client)
            node.stop()
        rig.drop_page_cache()
        with rig.start() as node, connect(node.address) as client:
            cpu = system.cpu_clock(node.process)
            before, rate = cpu(), ring.get(moves(client, ring, packed)[1])
            return {"get": rate, "node_cpu": (cpu() - before) / GB}


def run_case(case: str, parent: str) -> Stats:
    what, kind = case.split("-")
    if what == "link":
        subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *LINK.split()], check=True)
    if kind == "bare":
        return {"get": limits.tcp(256 * MIB, 2)["get_1MiB_gb_per_s"]}
    if kind == "mooncake":
        return mooncake_rates()
    ring = Ring(system.private_memory(RING_BYTES))
    if what == "cold":
        return cold_cost(parent, ring, kind == "packed")
    dram, transport = (
        256 * MIB if what == "held" else 1280 * MIB,
        "tcp" if what == "link" else "shm",
    )
    with (
        start_node(dram, "--policy", "lru") as node,
        ctxmem.connect(node.address, transport, timeout=TIMEOUT) as client,
    ):
        put, get = moves(client, ring, kind == "packed")
        if what != "held":
            return rates(ring, put, get)
        ring.put(put)
        return {"blocks": node.counters()["dram_blocks"]}


@click.command()
@command.runs_option
@command.dir_option("A folder on the drive to read cold blocks from.")
def main(runs: int, parent: str) -> None:
    """Measure packed blocks beside plain ones, the link's own rate and Mooncake's shared memory."""
    command.prepare(["mooncake"], None)
    kv.real_kv()
    samples = command.sample(
        CASES,
        runs,
        ("held-plain", "held-packed"),
        lambda case: isolation.run_isolated("bench.packed", [case, parent], 300),
    )
    if set(samples) != set(CASES):
        raise click.ClickException("some cases have failed")
    got = command.medians(samples)

    def row(name: str, what: str, figure: str, other: str, target: str) -> list[str]:
        packed, beside = got[f"{what}-packed"][figure], got[f"{what}-{other}"][figure]
        figures = [f"{value:.3g}" for value in (packed, got[f"{what}-plain"][figure], beside)]
        return [name, *figures[:2], f"{other}: {figures[2]}", f"{packed / beside:.2f}x", target]

    rows = [
        row("Blocks of 1 MiB in 256 MiB", "held", "blocks", "plain", "at least 1.38x"),
        row("Get over 10 Gbit/s, GB/s", "link", "get", "bare", "at least 1.35x"),
        row("Same-host get, GB/s", "host", "get", "mooncake", "at least 1x"),
        row("Same-host put, GB/s", "host", "put", "mooncake", ""),
        row("Node CPU for a cold get, s/GB", "cold", "node_cpu", "plain", "at most 0.7x"),
        row("Cold get, GB/s", "cold", "get", "plain", ""),
    ]
    click.echo(markdown.table(["", "Packed", "Plain", "Beside", "Ratio", "Target"], rows))


if __name__ == "__main__":
    if len(sys.argv) == 4 and sys.argv[2] in CASES:
        isolation.child_main(run_case)
    else:
        main()
