"""What the cases share: a node on a drive, and chains of real KV to move."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import ctxmem
from bench import kv, system
from bench.stores.node import Node, start_node
from ctxmem.workload.speed import MIB, Bytes, MeasurementError

# The model's KV is cut into blocks of the size that a case needs. A chain is all of it.
CHAIN_BYTES = kv.TOKENS // kv.BLOCK_TOKENS * kv.BLOCK_BYTES
BLOCK_BYTES = MIB
CHAIN_BLOCKS = CHAIN_BYTES // BLOCK_BYTES
OVERFILL = 5
TIMEOUT = 60  # a slow call must show as slow, not as a miss


@dataclass(frozen=True)
class Rig:
    directory: Path
    dram: int
    flash: str = "64GiB"
    drives: int = 1
    settings: str = ""  # TOML
    wrapper: Sequence[str] = ()
    many_segments: int = 450_000

    @property
    def chains(self) -> int:
        return -(-OVERFILL * self.dram // CHAIN_BYTES)

    @property
    def working_set(self) -> int:
        return self.chains * CHAIN_BYTES

    @property
    def drive_directories(self) -> list[Path]:
        return [self.directory / f"flash{number}" for number in range(self.drives)]

    @property
    def state(self) -> Path:
        return self.directory / "state"

    def start(self, await_drives: bool = True) -> contextlib.AbstractContextManager[Node]:
        self.directory.mkdir(exist_ok=True)
        config = self.directory / "ctxmem.toml"
        config.write_text(self.settings)
        flags = ["--config", str(config), "--state", str(self.state)]
        for drive in self.drive_directories:
            flags += ["--flash", f"{drive}:{self.flash}"]
        return start_node(self.dram, *flags, wrapper=self.wrapper, await_drives=await_drives)

    def drop_page_cache(self) -> None:
        for path in self.directory.rglob("*"):
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def connect(address: str) -> ctxmem.Client:
    return ctxmem.connect(address, transport="shm", timeout=TIMEOUT)


def namespace(client: ctxmem.Client, block_bytes: int = BLOCK_BYTES) -> ctxmem.Namespace:
    return client.namespace(
        model=kv.MODEL, dtype="bfloat16", block_tokens=kv.BLOCK_TOKENS, block_bytes=block_bytes
    )


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise MeasurementError(otherwise)


def flush(client: ctxmem.Client) -> None:
    require(client.flush(), "the flush was false")


def real_blocks(block_bytes: int = BLOCK_BYTES) -> Bytes:
    return kv.real_kv().reshape(-1, block_bytes)


def chain_keys(chain: int, count: int = CHAIN_BLOCKS) -> Bytes:
    return np.random.default_rng(chain).integers(0, 256, (count, 16), np.uint8)


def verify(blocks: Bytes, keys: Bytes, real: Bytes) -> None:
    """Checks that each block is real KV that starts with its key, which detects misplaced ones."""
    stamped = np.array_equal(blocks[:, :16], keys)
    rest = np.array_equal(blocks[:, 16:].view(np.uint64), real[:, 16:].view(np.uint64))
    require(stamped and rest, "a get returned bytes other than those put")


class Chains:
    """A buffer of `count` chains.

    It holds them all at once. A pause to refill or check it would give the node's background work
    time that is not measured. With `own_memory` it is the caller's own, as an engine's is, and
    otherwise it comes from `client.alloc`.
    """

    def __init__(
        self,
        client: ctxmem.Client,
        count: int,
        block_bytes: int = BLOCK_BYTES,
        own_memory: bool = False,
    ) -> None:
        self.cache, self.real = namespace(client, block_bytes), real_blocks(block_bytes)
        allocate = system.private_memory if own_memory else client.alloc
        self.slots = allocate(count * CHAIN_BYTES).reshape(count, *self.real.shape)
        # Get one block into every slot, so that the node's first touch of each page is not timed.
        key = np.zeros((1, 16), np.uint8)
        require(self.cache.put(key, self.slots[0, 0]).ok.all(), "a put was refused")
        for slot in self.slots[:1] if own_memory else self.slots:
            require(self.cache.get(key.repeat(len(slot), 0), slot).ok.all(), "a get missed")
        flush(client)

    def attach(self, client: ctxmem.Client) -> None:
        """Switches to another client. This needs `own_memory`."""
        self.cache = namespace(client, self.cache.block_bytes)

    def fill(self, chains: list[Bytes]) -> None:
        for keys, slot in self._pairs(chains):
            slot[:] = self.real
            slot[:, :16] = keys

    def put(self, chains: list[Bytes]) -> None:
        for keys, slot in self._pairs(chains):
            require(self.cache.put(keys, slot).ok.all(), "a put was refused")

    def lookup(self, keys: Bytes) -> None:
        require(self.cache.lookup(keys) == len(keys), "a lookup missed")

    def get(self, chains: list[Bytes], lookup: bool = False) -> None:
        for keys, slot in self._pairs(chains):
            if lookup:
                self.lookup(keys)
            require(self.cache.get(keys, slot).ok.all(), "a get missed")

    def verify_and_clear(self, chains: list[Bytes]) -> None:
        for keys, slot in self._pairs(chains):
            verify(slot, keys, self.real)
            slot.fill(0)

    def _pairs(self, chains: list[Bytes]) -> Iterator[tuple[Bytes, Bytes]]:
        return zip(chains, self.slots, strict=True)
