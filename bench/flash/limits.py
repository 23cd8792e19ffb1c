"""The ceilings of the disk and the cores, measured without a store."""

from __future__ import annotations

import collections
import json
import os
import subprocess

import numpy as np
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from bench import kv, system
from bench.flash.rig import Rig, require
from ctxmem._native import TAG_BYTES, Codec, compress, decompress
from ctxmem.workload.speed import MIB, RING_BYTES, Meter, Stats

FIO_SHAPES = (("1M", 4), ("1M", 32), ("4M", 8))  # request size, depth
STAGES = {"get": ("decrypt", "decode", "copy"), "put": ("copy", "encode", "encrypt")}


def fio(rig: Rig) -> Stats:
    """Runs fio. Like the node, it writes a new file and syncs it at the end."""
    figures: Stats = {}
    for size, depth in FIO_SHAPES:
        for mode in ("write", "read"):
            argv = ["fio", "--name=bench", "--filename=fio", "--output-format=json", f"--rw={mode}"]
            argv += ["--direct=1", "--ioengine=libaio", "--end_fsync=1", f"--bs={size}"]
            argv += [f"--iodepth={depth}", f"--size={rig.working_set // MIB}M"]
            job = json.loads(subprocess.check_output(argv, cwd=rig.directory))["jobs"][0]
            rate, best = job[mode]["bw_bytes"] / 1e9, f"{mode}_gb_per_s"
            figures[f"{mode}_{size}x{depth}_gb_per_s"] = rate
            figures[best] = max(rate, figures.get(best, 0))
        (rig.directory / "fio").unlink()
        os.sync()
    return figures


def cpu() -> Stats:
    """Times each stage by itself on one core, in uncompressed bytes.

    As in the node, the compressed form between two stages is one buffer that stays in cache,
    and all else is cold.
    """
    real, count = kv.real_kv(), RING_BYTES // kv.BLOCK_BYTES
    client, arena, disk = (
        system.private_memory(count * kv.BLOCK_BYTES).reshape(count, -1) for _ in range(3)
    )
    np.take(real, range(count), axis=0, out=client, mode="wrap")
    packed, aead = system.private_memory(kv.BLOCK_BYTES), AESGCM(os.urandom(32))
    meters: dict[str, Meter] = collections.defaultdict(Meter)
    for source, block in zip(client, arena, strict=True):
        with meters["copy"]:
            np.copyto(block, source)
    sealed = []
    for number, block in enumerate(arena):
        with meters["encode"]:
            size = compress(Codec.BF16, block, packed) or 0
        sealed.append(disk[number, : size + TAG_BYTES])
        with meters["encrypt"]:
            aead.encrypt_into(_nonce(number), packed[:size].data, b"", sealed[-1].data)
    arena.fill(0)
    for number, block in enumerate(arena):
        plain = packed[: len(sealed[number]) - TAG_BYTES]
        with meters["decrypt"]:
            aead.decrypt_into(_nonce(number), sealed[number].data, b"", plain.data)
        with meters["decode"]:
            decompress(Codec.BF16, plain, block)
    require(np.array_equal(arena, client), "a block came back wrong")

    cost = {stage: meter.wall / (client.size / 1e9) for stage, meter in meters.items()}
    cores = len(os.sched_getaffinity(0))
    return {f"{stage}_gb_per_s": 1 / seconds for stage, seconds in cost.items()} | {
        f"{call}_ceiling_gb_per_s": cores / sum(cost[stage] for stage in stages)
        for call, stages in STAGES.items()
    }


def _nonce(number: int) -> bytes:
    return number.to_bytes(12, "little")
