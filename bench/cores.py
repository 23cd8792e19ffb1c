"""`python -m bench.cores`: a node's lookups and DRAM gets, with one client process to each core."""

import os
import time
from concurrent.futures import ProcessPoolExecutor

import click
import numpy as np

import ctxmem
from bench import markdown
from bench.stores.node import start_node
from ctxmem.workload.speed import MIB

KEYS, BLOCK_BYTES = 2000, 32 << 10


def client_rates(address: str, seed: int, start: float, seconds: float) -> tuple[float, float]:
    """Returns lookups a second and GB/s. All clients do each from the same moment on."""
    keys = np.random.default_rng(seed).integers(256, size=(KEYS, 16), dtype=np.uint8)
    buffer, rates = np.ones(KEYS * BLOCK_BYTES, np.uint8), []
    with ctxmem.connect(address, timeout=30) as client:
        cache = client.namespace("bench", "uint8", 16, BLOCK_BYTES)
        cache.put(keys, buffer)
        time.sleep(max(0.0, start - time.time()))
        for call in (lambda: cache.lookup(keys) == KEYS, lambda: cache.get(keys, buffer).ok.all()):
            calls, began = 0, time.time()
            while time.time() < began + seconds:
                if not call():
                    raise click.ClickException("blocks were lost")
                calls += 1
            rates.append(calls / (time.time() - began))
    return rates[0], rates[1] * buffer.nbytes / 1e9


@click.command()
@click.option("--seconds", type=click.FloatRange(0.1), default=2.0, show_default=True)
def main(seconds: float) -> None:
    cores, rows = len(os.sched_getaffinity(0)), []
    with start_node(cores * 80 * MIB) as node, ProcessPoolExecutor(cores) as processes:
        for count in sorted({cores, *(2**n for n in range(cores.bit_length()))}):
            start = time.time() + 2
            jobs = [
                processes.submit(client_rates, node.address, n, start, seconds)
                for n in range(count)
            ]
            lookups, speed = np.sum([job.result() for job in jobs], axis=0)
            rows.append([str(count), f"{lookups:,.0f}", f"{speed:.1f}"])
    click.echo(
        markdown.table(["Clients", f"Lookups of {KEYS:,} keys a second", "Gets, GB/s"], rows)
    )


if __name__ == "__main__":
    main()
