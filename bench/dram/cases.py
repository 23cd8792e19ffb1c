"""The cases. Each is run as this module's main, in isolation."""

from __future__ import annotations

import contextlib
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import ctxmem
from bench import isolation, system
from bench.dram import limits, memory
from bench.stores import mooncake, valkey
from bench.stores.node import Node, start_node
from ctxmem.cluster.authority import Authority
from ctxmem.workload import speed

SPEED_CASES = (
    "ctxmem-shm",
    "mooncake-shm",
    "ctxmem-shm-owned",
    "ctxmem-shm-parts",
    "ctxmem-shm-owned-parts",
    "lmcache",
    "memcpy",
    "ctxmem-tcp",
    "ctxmem-tls",
    "mooncake-tcp",
    "valkey",
    "tcp-1",
    "tcp-2",
)
MEMORY_CASES = ("payload", "index")
CASES = SPEED_CASES + MEMORY_CASES


def run_case(case: str, gib: str, valkey_server: str) -> speed.Stats:
    working_set = int(gib) * speed.GIB
    with contextlib.ExitStack() as stack:
        match case.split("-"):
            case ["ctxmem", transport]:
                return _ctxmem(working_set, transport)
            case ["ctxmem", transport, *buffer]:
                return _ctxmem(working_set, transport, "owned" in buffer, "parts" in buffer)
            case ["mooncake", transport]:
                store = mooncake.Mooncake(stack, working_set, shm=transport == "shm")
                return speed.measure(store, working_set)
            case ["valkey"]:
                return speed.measure(valkey.Valkey(stack, valkey_server), working_set)
            case ["memcpy"]:
                return limits.memcpy(working_set)
            case ["tcp", streams]:
                return limits.tcp(working_set, int(streams))
            case ["payload"]:
                return memory.payload_share()
            case ["index"]:
                return memory.index_cost()
    raise ValueError(f"unknown case {case}")


@contextlib.contextmanager
def _connected(dram: int, transport: str) -> Iterator[tuple[Node, ctxmem.Client]]:
    if transport != "tls":
        with start_node(dram) as node, ctxmem.connect(node.address, transport) as client:
            yield node, client
        return
    with tempfile.TemporaryDirectory() as directory:
        authority = Authority.create("bench")
        ca, cert, key, token, config = (Path(directory, name) for name in "abcde")
        ca.write_text(authority.pem.cert)
        for file, text in zip((cert, key), authority.issue("node", [system.HOST]), strict=True):
            file.write_text(text)
        token.write_text(secret := secrets.token_hex())
        config.write_text(
            f'[tls]\ncert = "{cert}"\nkey = "{key}"\n[tenants.bench]\ntoken_file = "{token}"'
        )
        with (
            start_node(dram, "--config", str(config)) as node,
            ctxmem.connect(node.address, "tcp", secret, ca) as client,
        ):
            yield node, client


def _ctxmem(
    working_set: int, transport: str, owned: bool = False, parts: bool = False
) -> speed.Stats:
    sizes = ("1MiB", "8MiB") if parts else tuple(speed.SIZES)
    # The peers are emptied between sizes and never evict, so the node has room for all of them.
    dram = (len(sizes) * working_set + speed.RING_BYTES) * 17 // 16
    with _connected(dram, transport) as (node, client):
        ring = np.empty(speed.RING_BYTES, np.uint8) if owned else client.alloc(speed.RING_BYTES)
        store = (speed.PagedStore if parts else speed.ClientStore)(client, ring)
        store.server_clocks = [system.cpu_clock(node.process)]
        return speed.measure(store, working_set, sizes, latencies=not (owned or parts))


if __name__ == "__main__":
    isolation.child_main(run_case)
