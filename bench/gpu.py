"""`python -m bench.gpu`: gets and puts on CUDA pages, beside plain pinned copies."""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import click
import numpy as np
import torch

import ctxmem
from bench import markdown
from bench.stores.node import start_node
from ctxmem.client.gpu.driver import Driver

PARTS, RUNS = (1, 32, 80, 128), 3
BLOCK_BYTES = 80 * 32 << 10
GET_TARGET, PUT_TARGET = 0.85, 0.70
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def rate(size: int, work: Callable[[int], object]) -> float:
    """Returns the median GB/s, after one warm-up run."""
    seconds = []
    for run in range(1 + RUNS):
        start = time.perf_counter()
        work(run)
        if DEVICE == "cuda":
            torch.cuda.current_stream().synchronize()
        seconds.append(time.perf_counter() - start)
    return size / statistics.median(seconds[1:]) / 1e9


@contextlib.contextmanager
def decode_loop() -> Iterator[None]:
    """Keeps the GPU and the interpreter as busy as a decoding engine, on a stream of its own."""
    stopping, width = threading.Event(), 8192 if DEVICE == "cuda" else 256

    def decode() -> None:
        with torch.cuda.stream(torch.cuda.Stream() if DEVICE == "cuda" else None):  # type: ignore[no-untyped-call]
            weights = torch.zeros(width, width, dtype=torch.bfloat16, device=DEVICE)
            while not stopping.is_set():
                hidden = weights[:64]
                for _ in range(100):
                    hidden = hidden @ weights
                hidden[0, 0].item()

    thread = threading.Thread(target=decode)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def await_pinned_arena(client: ctxmem.Client, tensor: torch.Tensor) -> str:
    """Waits until the arena is pinned, or pinning has stopped. Returns the path."""
    if DEVICE == "cpu":
        return "host memory"
    pinned = None
    while (now := [a.pinned_bytes for a in client._connection.native.mapped_arenas()]) != pinned:
        pinned = now
        time.sleep(1)
    return client.gpu_path(tensor)


def measure(client: ctxmem.Client, source: Any, target: Any, parts: int) -> list[str]:
    blocks, random = len(source) // BLOCK_BYTES, np.random.default_rng()
    keys = random.integers(256, size=(1 + RUNS, blocks, 16), dtype=np.uint8)
    index = random.permutation(blocks)
    ours, theirs = (ctxmem.Pages(list(t.view(parts, blocks, -1)), index) for t in (source, target))
    cache = client.namespace("bench", "uint8", 16, BLOCK_BYTES)
    pinned = torch.zeros(len(source), dtype=torch.uint8, pin_memory=DEVICE == "cuda")
    get_limit = rate(len(source), lambda _: target.copy_(pinned, non_blocking=True))
    put_limit = rate(len(source), lambda _: pinned.copy_(source, non_blocking=True))
    put = rate(len(source), lambda run: cache.put(keys[run], ours))
    gets: list[ctxmem.Result] = []
    get = rate(len(source), lambda run: gets.append(cache.get(keys[run], theirs)))
    with mock.patch.object(Driver, "run", autospec=True, side_effect=Driver.run) as launches:
        cache.get(keys[0], theirs)
    if not torch.equal(source, target) or not all(result.ok.all() for result in gets):
        raise click.ClickException("blocks were lost or wrong")

    def cell(speed: float, limit: float, goal: float) -> str:
        return f"{speed:.1f} ({speed / limit:.0%}{'' if speed >= goal * limit else ', MISSED'})"

    return [
        cell(get, get_limit, GET_TARGET),
        cell(put, put_limit, PUT_TARGET),
        str(launches.call_count),
    ]


@click.command()
@click.option("--transport", type=click.Choice(["shm", "rdma", "tcp"]), default="shm")
@click.option("--blocks", type=click.IntRange(1), default=400, show_default=True)
def main(transport: str, blocks: int) -> None:
    """Without a GPU it uses host memory, which shows only that the benchmark runs."""
    size, rows = blocks * BLOCK_BYTES, []
    source = torch.randint(256, (size,), dtype=torch.uint8, device=DEVICE)
    target = torch.zeros_like(source)
    with (
        start_node((2 + RUNS) * size, "--policy", "lru") as node,
        ctxmem.connect(node.address, transport, timeout=30) as client,
    ):
        client.register(source)
        path = await_pinned_arena(client, client.register(target))
        for name, load in (("idle", contextlib.nullcontext), ("decoding", decode_loop)):
            with load():
                rows += [[name, str(n), *measure(client, source, target, n)] for n in PARTS]
    headings = ["GPU", "Parts", "Get, GB/s", "Put, GB/s", "Launches of a get"]
    click.echo(markdown.table(headings, rows))
    click.echo(
        f"\n{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'No GPU'}; {transport}; {path}. "
        f"In brackets is the share of a pinned copy under the same load; the targets are "
        f"{GET_TARGET:.0%} for gets and {PUT_TARGET:.0%} for puts."
    )


if __name__ == "__main__":
    main()
