"""`python -m bench.gpu`: gets and puts on CUDA pages, beside plain pinned copies."""

import statistics
import time
from collections.abc import Callable

import click
import numpy as np
import torch

import ctxmem
from bench.stores.node import start_node

LAYERS, PAGE_BYTES, BLOCKS, RUNS = 32, 64 << 10, 512, 3
BLOCK_BYTES = LAYERS * PAGE_BYTES


def rate(work: Callable[[int], object]) -> float:
    """Returns the median GB/s, after one warm-up run."""
    seconds = []
    for run in range(1 + RUNS):
        start = time.perf_counter()
        work(run)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return BLOCKS * BLOCK_BYTES / statistics.median(seconds[1:]) / 1e9


@click.command()
@click.option("--transport", type=click.Choice(["shm", "rdma", "tcp"]), default="shm")
def main(transport: str) -> None:
    if not torch.cuda.is_available():
        raise click.ClickException("this needs a CUDA device")
    random = np.random.default_rng(0)
    source = torch.randint(256, (LAYERS, BLOCKS, PAGE_BYTES), dtype=torch.uint8, device="cuda")
    target, pinned = torch.zeros_like(source), source.cpu().pin_memory()
    keys = random.integers(256, size=(1 + RUNS, BLOCKS, 16), dtype=np.uint8)
    index = random.permutation(BLOCKS)
    with (
        start_node((2 + RUNS) * source.nbytes) as node,
        ctxmem.connect(node.address, transport) as client,
    ):
        cache = client.namespace("bench", "uint8", 16, BLOCK_BYTES)
        ours, theirs = (ctxmem.Pages(list(client.register(t)), index) for t in (source, target))
        put = rate(lambda run: cache.put(keys[run], ours))
        get = rate(lambda run: cache.get(keys[run], theirs))
        if not torch.equal(source, target) or not cache.exists(keys.reshape(-1, 16)).all():
            raise click.ClickException("blocks were lost or wrong")
        click.echo(f"{torch.cuda.get_device_name()}, {transport}, {client.gpu_path(target)}")
    for name, speed, limit in (
        ("get", get, rate(lambda _: target.copy_(pinned, non_blocking=True))),
        ("put", put, rate(lambda _: pinned.copy_(source, non_blocking=True))),
    ):
        click.echo(f"{name}: {speed:.1f} GB/s, {speed / limit:.0%} of a pinned copy (target 80%)")


if __name__ == "__main__":
    main()
