"""How time and memory grow with the load. See docs/performance.md."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import click
import numpy as np

import ctxmem
from bench import command, markdown
from bench.stores.node import Node, start_node
from ctxmem.workload.speed import GIB, MIB, MeasurementError, Stats

BLOCK_TOKENS, BLOCK_BYTES = 16, 1024
TURNS, TURN_TOKENS = 10, 1024
STOPPED_CLIENTS, TIMED_GETS = 32, 5000


def connect(node: Node, transport: str = "auto") -> ctxmem.Client:
    return ctxmem.connect(node.address, transport, timeout=60)


def converse(client: ctxmem.Client, name: str, turn_tokens: int) -> None:
    cache = client.namespace("load", "uint8", BLOCK_TOKENS, BLOCK_BYTES)
    keys = cache.keys(np.arange(TURNS * turn_tokens), salt=name)
    buffer = np.zeros((len(keys), BLOCK_BYTES), np.uint8)
    for turn in range(1, TURNS + 1):
        prompt = keys[: turn * turn_tokens // BLOCK_TOKENS]
        held = cache.lookup(prompt)
        loaded = cache.get(prompt[:held], buffer).ok
        stored = cache.put(prompt[held:], buffer, parent=prompt[held - 1] if held else None).ok
        if not (loaded.all() and stored.all()):
            raise MeasurementError("a block is missing")


def measure(clients: int, conversations: int, turn_tokens: int) -> Stats:
    with start_node(GIB) as node, contextlib.ExitStack() as stack:
        memory = node.process.memory_info().rss
        connected = [stack.enter_context(connect(node)) for _ in range(clients)]
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            talks = [
                pool.submit(converse, connected[n % clients], str(n), turn_tokens)
                for n in range(conversations)
            ]
        seconds = time.perf_counter() - start
        for talk in talks:
            talk.result()
        return {"s": seconds, "MiB": (node.process.memory_info().rss - memory) / MIB}


GROWTHS: dict[str, Callable[[int], Stats]] = {
    "26 and 256 clients, a conversation each": lambda n: measure(
        round(25.6 * n), round(25.6 * n), TURN_TOKENS
    ),
    "200 and 2,000 conversations": lambda n: measure(4, 200 * n, TURN_TOKENS),
    "One conversation of 1 and 10 million tokens": lambda n: measure(1, 1, 100_000 * n),
}


def stop_inside_gets(node: Node) -> None:
    """Starts gets that are too large for the socket buffers, then stops its own process."""
    buffer = np.empty(64 * MIB, np.uint8)
    caches = [
        connect(node, "tcp").namespace("big", "uint8", 1, MIB) for _ in range(STOPPED_CLIENTS)
    ]
    keys = caches[0].keys(np.arange(64))
    caches[0].put(keys, buffer)

    def read(cache: ctxmem.Namespace) -> None:
        while True:
            cache.get(keys, buffer)

    for cache in caches:
        threading.Thread(target=read, args=(cache,), daemon=True).start()
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGSTOP)


def beside_stopped_readers() -> Stats:
    with start_node(GIB) as node, connect(node, "tcp") as client:
        cache = client.namespace("load", "uint8", 1, 64 << 10)
        key, buffer = cache.keys([0]), client.alloc(cache.block_bytes)
        cache.put(key, buffer)

        def median_get_us() -> float:
            times = []
            for _ in range(TIMED_GETS):
                start = time.perf_counter()
                cache.get(key, buffer)
                times.append(time.perf_counter() - start)
            return statistics.median(times) * 1e6

        before = median_get_us()
        stopped = multiprocessing.get_context("fork").Process(target=stop_inside_gets, args=(node,))
        stopped.start()
        try:
            os.waitid(os.P_PID, stopped.pid or 0, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            beside = median_get_us()
            if not node.counters()["pins"]:
                raise MeasurementError("no client was stopped inside a get")
        finally:
            stopped.kill()
            stopped.join()
        while node.counters()["pins"]:
            time.sleep(0.05)
        return {"before": before, "beside": beside, "after": median_get_us()}


@click.command()
@command.runs_option
def main(runs: int) -> None:
    """Measure a node at a load and at ten times that, and beside clients that stop reading."""

    def median_of(measure_once: Callable[[], Stats], times: int = runs) -> Stats:
        return command.medians({"": [measure_once() for _ in range(times)]})[""]

    rows = []
    for name, growth in GROWTHS.items():
        usual, tenfold = (median_of(lambda: growth(n)) for n in (1, 10))  # noqa: B023
        cells = (f"{usual[u]:.2f}, {tenfold[u]:.2f}: {tenfold[u] / usual[u]:.1f}x" for u in usual)
        rows.append([name, *cells])
    click.echo(markdown.table(["", "Seconds", "The node's added memory, MiB"], rows))
    get = median_of(beside_stopped_readers, 3 * runs)  # more runs, since this is short and noisy
    click.echo(
        f"A 64 KiB get takes {get['beside']:.0f} µs beside {STOPPED_CLIENTS} clients that have "
        f"stopped reading, {get['before']:.0f} µs before and {get['after']:.0f} µs after."
    )


if __name__ == "__main__":
    main()
