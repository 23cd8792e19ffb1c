"""Runs all engines side by side and interleaves requests, so that noise affects all alike."""

from __future__ import annotations

import contextlib
import os
import random
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import psutil

from bench import isolation
from bench.stores import mooncake
from bench.vllm.cases import BASELINE, CASES, OWN_CACHE, Case
from bench.vllm.mooncake import link_packages
from ctxmem.workload.speed import MeasurementError, Stats
from tests.engines.vllm.harness import Launcher
from tests.support.waiting import eventually

BLOCK_TOKENS = 128
HIT_ROUNDS = 5
ANSWER_TOKENS = 4
KV_BYTES_A_TOKEN = 23_040


def finish_reset(engine: Any) -> None:
    """Sends a request too short to be cached, and is called for every connector alike.

    The benchmarks reset an engine only to evict its blocks. The first request after a reset waits
    for ctxmem to checksum the weights, which a hit after an eviction does not.
    """
    engine.answer([100], max_tokens=1)


class Comparison:
    def __init__(self, cases: dict[str, Case], engines: dict[str, Any], tokens: int) -> None:
        self._cases, self._engines, self._tokens = cases, engines, tokens
        self._expected: dict[tuple[int, bool], list[int]] = {}
        self._seconds: dict[str, list[float]] = defaultdict(list)
        self._order = random.Random(0)

    def run(self, prompts: int) -> Stats:
        for name in self._cases:
            self._warm_up(name)
        for prompt in range(prompts):
            for name in self._order.sample(list(self._cases), len(self._cases)):
                self._time(name, prompt, "cold")
                if name == BASELINE:
                    for _ in range(HIT_ROUNDS):
                        self._time(name, prompt, OWN_CACHE)
        for source in ("dram", "flash"):
            eligible = [name for name, case in self._cases.items() if source in case.sources]
            for _ in range(HIT_ROUNDS):
                for name in eligible:
                    self._cases[name].sources[source]()
                    self._warm_up(name)
                for prompt in range(prompts):
                    for name in self._order.sample(eligible, len(eligible)):
                        self._time(name, prompt, source)
        figures = {}
        for name, taken in self._seconds.items():
            median = statistics.median(taken)
            figures[name] = 1000 * median
            figures[f"{name} spread"] = 1000 * statistics.median(abs(t - median) for t in taken)
        return figures

    def _ask(self, name: str, seed: int, tokens: int, forget: bool = True) -> Any:
        # One token more than the full blocks: a hit leaves the least work that vLLM allows.
        prompt = random.Random(seed).choices(range(100, 20000), k=tokens + 1)
        engine, case = self._engines[name], self._cases[name]
        if forget:
            case.forget(engine)
            finish_reset(engine)
        reply = engine.answer(prompt, max_tokens=ANSWER_TOKENS)
        case.after_request()
        return reply

    def _warm_up(self, name: str) -> None:
        """Sends requests until one hits, which shows that the engine is connected."""
        eventually(lambda: self._ask(name, -1 << 20, BLOCK_TOKENS).cached or name == BASELINE)

    def _time(self, name: str, prompt: int, source: str) -> None:
        before = _bytes_from_disk()
        reply = self._ask(name, prompt, self._tokens, forget=source != OWN_CACHE)
        # A hit rounds differently from a prefill, so compare hits with hits and cold runs with cold
        # runs.
        if reply.tokens != self._expected.setdefault((prompt, source == "cold"), reply.tokens):
            raise MeasurementError(f"{name} gave other tokens than another engine ({source})")
        if reply.cached != (0 if source == "cold" else self._tokens):
            raise MeasurementError(f"{name} reused {reply.cached} tokens ({source})")
        # Require only half of the bytes, since they may be compressed.
        if source == "flash" and _bytes_from_disk() - before < self._tokens * KV_BYTES_A_TOKEN / 2:
            raise MeasurementError(f"{name} did not read its hit from a disk")
        self._seconds[f"{name} {source}"].append(reply.first_token_seconds)


def measure(directory: str, model: str, blocks: str, prompts: str, *names: str) -> Stats:
    """Median milliseconds by "CASE SOURCE", and their median deviation by "CASE SOURCE spread"."""
    folder, tokens = Path(directory), int(blocks) * BLOCK_TOKENS
    os.environ.update(mooncake.SETTINGS, UV_OFFLINE="1")  # this namespace has no network
    env = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(link_packages(folder / "packages"))}
    with contextlib.ExitStack() as stack:
        launcher = stack.enter_context(Launcher(folder, env=env))
        cases, engines = {}, {}
        for name in names:
            (folder / name).mkdir()
            cases[name] = case = CASES[name](stack, folder / name)
            engine = launcher.start(
                model,
                env=case.env,
                block_size=BLOCK_TOKENS,
                dtype="bfloat16",
                kv_cache_memory_bytes=128 << 20,
                kv_transfer_config=case.connector,
                max_model_len=tokens + BLOCK_TOKENS,
                max_num_batched_tokens=max(1024, tokens + BLOCK_TOKENS),
            )
            engines[name] = stack.enter_context(engine)
        return Comparison(cases, engines, tokens).run(int(prompts))


def _bytes_from_disk() -> int:
    """Returns the bytes read from disk by the engines and stores, which are our descendants."""
    processes = psutil.Process().children(recursive=True)
    return sum(process.io_counters().read_bytes for process in processes)


if __name__ == "__main__":
    isolation.child_main(measure)
