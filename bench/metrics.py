"""What watching a node costs, and what it takes when idle. See docs/performance.md."""

from __future__ import annotations

import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
import numpy as np

import ctxmem
from bench import system
from bench.stores.node import Node, start_node
from ctxmem.workload.speed import MIB

BLOCK_BYTES, BLOCKS, BATCH = 64 << 10, 8192, 32
WINDOW_SECONDS = 1  # each window has one scrape; Prometheus usually does one in 15 s
IDLE_SECONDS, USUAL_SCRAPE_SECONDS = 30, 15
SCRAPES = 200


@contextmanager
def scraped_once(node: Node) -> Iterator[None]:
    scraper = threading.Thread(target=node.counters)
    scraper.start()
    yield
    scraper.join()


def rate_of(turn: Callable[[int], None]) -> float:
    began, turns = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < WINDOW_SECONDS:
        turn(turns * BATCH % BLOCKS)
        turns += 1
    return turns * BATCH * BLOCK_BYTES / elapsed / 1e9


def measure_scraping(node: Node, client: ctxmem.Client, pairs: int) -> None:
    cache = client.namespace("bench", "uint8", 16, BLOCK_BYTES)
    keys, buffer = cache.keys(np.arange(BLOCKS * 16)), client.alloc(BATCH * BLOCK_BYTES)
    for first in range(0, BLOCKS, BATCH):
        cache.put(keys[first : first + BATCH], buffer, parent=keys[first - 1] if first else None)
    if not client.flush():
        raise click.ClickException("the node has not written the blocks")

    def turn(first: int) -> None:
        some = keys[first : first + BATCH]
        if cache.lookup(some) < BATCH or not cache.get(some, buffer).ok.all():
            raise click.ClickException("a block is missing")

    plain, scraped = [], []
    for _ in range(pairs):
        plain.append(rate_of(turn))
        with scraped_once(node):
            scraped.append(rate_of(turn))
    costs = [1 - watched / alone for watched, alone in zip(scraped, plain, strict=True)]
    error = statistics.stdev(costs) / len(costs) ** 0.5
    click.echo(f"Lookups and gets of 64 KiB blocks: {statistics.median(plain):.2f} GB/s")
    click.echo(f"A scrape a second costs {statistics.mean(costs):.2%} ± {error:.2%} (target 2%)")


def measure_idling(node: Node) -> None:
    cpu_seconds = system.cpu_clock(node.process)
    before = cpu_seconds()
    for _ in range(SCRAPES):
        node.counters()
    click.echo(f"A scrape takes {(cpu_seconds() - before) / SCRAPES * 1e3:.1f} ms of its CPU")
    before = cpu_seconds()
    for _ in range(IDLE_SECONDS // USUAL_SCRAPE_SECONDS):
        node.counters()
        time.sleep(USUAL_SCRAPE_SECONDS)
    click.echo(
        f"Idle, it takes {(cpu_seconds() - before) / IDLE_SECONDS:.2%} of a core (target 1%)"
    )


@click.command()
@click.option("--pairs", type=click.IntRange(2), default=40, show_default=True, help="Of windows.")
def main(pairs: int) -> None:
    """Measure a node with flash and one client."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        tiers = "--flash", f"{folder}/flash:2GiB", "--state", f"{folder}/state"
        with (
            start_node(1024 * MIB, *tiers) as node,
            ctxmem.connect(node.address, timeout=60) as client,
        ):
            node.counters()
            measure_scraping(node, client, pairs)
            measure_idling(node)


if __name__ == "__main__":
    main()
