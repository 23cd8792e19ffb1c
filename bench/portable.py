"""A portable load against a native one: `python -m bench.portable`."""

from __future__ import annotations

import contextlib
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

import ctxmem
from bench.vllm.measure import finish_reset
from ctxmem.connectors.portable.model import Model
from ctxmem.connectors.portable.pieces import Layer, Pieces
from ctxmem.workload.speed import MeasurementError
from tests.engines.support import MODEL
from tests.engines.vllm.direct import connector
from tests.engines.vllm.harness import Launcher, download
from tests.support import NodeProcess

TARGET, ROUNDS = 1.2, 15
LAYERS, HEADS, WIDTH = 32, 8, 128  # those of Llama 3.1 8B
TOKENS, PROMPT_TOKENS, BLOCK_TOKENS = 4096, 1024, 128


def median_times(*loads: Callable[[], float]) -> list[float]:
    """Takes turns, so that the machine's drift affects all alike."""
    rounds = [[load() for load in loads] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def copies(client: ctxmem.Client, block_tokens: int, on_cpu: bool) -> list[float]:
    """Times gets into host memory that is laid out as vLLM's pages are, on a GPU or a CPU."""
    count = TOKENS // block_tokens
    kv = torch.randint(1 << 15, (LAYERS, count, HEADS, block_tokens, 2 * WIDTH), dtype=torch.int16)
    views = kv[..., :WIDTH], kv[..., WIDTH:]
    if on_cpu:
        halves = kv.view(LAYERS, count, HEADS, 2, -1)
        keys_first = halves[:, :, :, 0].view(LAYERS, count, HEADS, WIDTH, -1).transpose(3, 4)
        views = keys_first, halves[:, :, :, 1].view(LAYERS, count, HEADS, -1, WIDTH)
    model = Model("bench", f"on_cpu={on_cpu}", "bfloat16", {}, LAYERS, HEADS, {})
    pieces = Pieces(client, model, [Layer(n, (views[0][n], views[1][n])) for n in range(LAYERS)])
    native = client.namespace(model.weights, "bfloat16", block_tokens, kv[:, 0].nbytes)
    keys, order, expected = native.keys(range(TOKENS)), np.random.permutation(count), kv.clone()
    pages = ctxmem.Pages([layer.view(count, -1) for layer in kv]).select(order)
    native.put(keys, pages)
    pieces.submit_put(keys, order).result()

    def timed(get: Callable[[], ctxmem.Result]) -> float:
        kv.zero_()
        start = time.perf_counter()
        result, seconds = get(), time.perf_counter() - start
        if not (result.ok.all() and torch.equal(kv, expected)):
            raise MeasurementError("a get did not return what was put")
        return seconds

    return median_times(
        lambda: timed(lambda: native.submit_get(keys, pages).result()),
        lambda: timed(lambda: pieces.submit_get(keys, order).result()),
    )


def first_tokens(node: Any, folder: Path) -> list[float]:
    prompt = random.Random(0).choices(range(100, 20000), k=PROMPT_TOKENS + 1)
    sizes = {"block_size": BLOCK_TOKENS, "max_model_len": 2048, "kv_cache_memory_bytes": 128 << 20}

    def hit(engine: Any) -> float:
        engine.reset()
        finish_reset(engine)
        reply = engine.answer(prompt, max_tokens=1)
        if reply.cached != PROMPT_TOKENS:
            raise MeasurementError(f"only {reply.cached} tokens were reused")
        return float(reply.first_token_seconds)

    with Launcher(folder) as launcher, contextlib.ExitStack() as stack:
        engines = []
        for portable in (False, True):
            transfer = connector(node, portable=portable)
            engine = launcher.start(
                download(MODEL), dtype="bfloat16", kv_transfer_config=transfer, **sizes
            )
            engines.append(stack.enter_context(engine))
            engine.answer(prompt, max_tokens=1)
        return median_times(lambda: hit(engines[0]), lambda: hit(engines[1]))


@click.command(help=__doc__)
def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        node = NodeProcess(Path(folder), ["--dram", "3GiB"])
        stack.callback(node.kill)
        client = stack.enter_context(ctxmem.connect(node.start().address))
        rows = {
            "vLLM's first token, on the CPU": first_tokens(node, Path(folder)),
            "The load alone, into a GPU's layout": copies(client, 16, on_cpu=False),
            "The load alone, into the CPU's layout": copies(client, BLOCK_TOKENS, on_cpu=True),
        }
    click.echo(f"| Median of {ROUNDS} | Native, ms | Portable, ms | Ratio | At most {TARGET}x |")
    click.echo("|---|---|---|---|---|")
    for name, (native, portable) in rows.items():
        ratio = portable / native
        verdict = "yes" if ratio <= TARGET else "**no**"
        click.echo(
            f"| {name} | {native * 1e3:.1f} | {portable * 1e3:.1f} | {ratio:.2f}x | {verdict} |"
        )


if __name__ == "__main__":
    main()
