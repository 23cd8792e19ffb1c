"""`python -m bench.codec`"""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import click
import numpy as np
import torch

from bench import system
from bench.kv import real_kv
from ctxmem import _native
from ctxmem._native import Codec
from ctxmem.tiers import compression
from ctxmem.workload.speed import Bytes

Compress = Callable[[Bytes, Bytes], int | None]
Decompress = Callable[[Bytes, Bytes], object]


@click.command()
@click.option("--runs", type=click.IntRange(1), default=5, show_default=True, help="Runs a row.")
def main(runs: int) -> None:
    """Measure each codec on real KV, on one core, from memory to memory.

    Run it on an idle machine. It exits 1 if a byte comes back wrong.
    """
    load = os.getloadavg()[0]
    click.echo("| data | codec | ratio | compress GB/s | decompress GB/s |\n|---|---|---|---|---|")
    for label, dtype, blocks in _data():
        for name, compress, decompress in _codecs(dtype, thorough=label == "bfloat16"):
            click.echo(f"| {label} | {name} | {_measure(blocks, compress, decompress, runs)} |")
    click.echo(
        f"\nMedian of {runs}, in uncompressed bytes, load {load:.1f} at start. "
        "A dash: every block was turned away, to be stored raw."
    )


def _data() -> Iterator[tuple[str, str, Bytes]]:
    kv = real_kv()
    yield "bfloat16", "bfloat16", kv
    yield "bfloat16, vLLM layout", "bfloat16", real_kv("vllm")
    # Use a real fp16 run, since a cast from bf16 would leave three bits of each value zero.
    yield "float16", "float16", real_kv(dtype="float16")
    for dtype in ("float8_e4m3fn", "float8_e5m2"):
        cast = torch.from_numpy(kv).view(torch.bfloat16).to(getattr(torch, dtype))
        yield dtype, dtype, cast.view(torch.uint8).numpy()
    yield "random", "bfloat16", np.random.default_rng(0).integers(0, 256, kv.shape, np.uint8)


def _codecs(dtype: str, thorough: bool) -> Iterator[tuple[str, Compress, Decompress]]:
    auto = compression.choose("auto", dtype)
    for codec in dict.fromkeys([auto, Codec.ZSTD, Codec.LZ4]):
        name = codec.name.lower() + (" (auto)" if codec == auto else "")
        yield name, partial(_native.compress, codec), partial(_native.decompress, codec)
    if thorough:
        for kernel in _native.codec_kernels():
            encode = partial(_native.encode, _native.FloatFormat.BF16, kernel=kernel)
            decode = partial(_native.decode, _native.FloatFormat.BF16, kernel=kernel)
            yield f"bf16, {kernel} kernel", encode, decode
        yield "memcpy", _copy, _copy


def _copy(source: Bytes, out: Bytes) -> int:
    np.copyto(out, source)
    return len(out)


def _measure(data: Bytes, compress: Compress, decompress: Decompress, runs: int) -> str:
    blocks, stored, back = (system.private_memory(data.size).reshape(data.shape) for _ in range(3))
    np.copyto(blocks, data)
    down, up = [], []
    for _ in range(runs):
        back.fill(0)
        start = time.perf_counter()
        sizes = [compress(block, out) for block, out in zip(blocks, stored, strict=True)]
        down.append(blocks.size / (time.perf_counter() - start) / 1e9)
        shrunk = [index for index, size in enumerate(sizes) if size is not None]
        start = time.perf_counter()
        for index in shrunk:
            decompress(stored[index, : sizes[index]], back[index])
        up.append(len(shrunk) * len(data[0]) / (time.perf_counter() - start) / 1e9)
        if not all(np.array_equal(back[index], blocks[index]) for index in shrunk):
            raise click.ClickException("a block came back wrong")
    ratio = blocks.size / sum(size or len(data[0]) for size in sizes)
    decompressed = f"{statistics.median(up):.1f}" if shrunk else "-"
    return f"{ratio:.3f} | {statistics.median(down):.1f} | {decompressed}"


if __name__ == "__main__":
    main()
