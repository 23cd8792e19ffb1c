"""`vllm serve` for a trace: the sizes of its caches, and the store behind it."""

from __future__ import annotations

import json
import math
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

import ctxmem
from bench import command, isolation
from bench.stores.mooncake import SETTINGS
from bench.stores.node import CTXMEM, Node, start_node
from bench.system import HOST
from bench.vllm import mooncake
from ctxmem.workload.speed import MIB
from ctxmem.workload.tables import Table
from ctxmem.workload.traces import files, generator
from ctxmem.workload.traces.trace import Recording, Trace
from tests.engines.support import MODEL, engine_env
from tests.engines.vllm.harness import BLOCK, download
from tests.engines.vllm.server import serving

MIN_WORKING_SET_RATIO = 3  # the least ratio of the working set to the engine's cache
DRAM_SHARE = 0.4  # of the working set
VALUE_BYTES = {"float32": 4, "bfloat16": 2}

dtype_option = click.option(
    "--dtype",
    type=click.Choice(list(VALUE_BYTES)),
    default="float32",
    help="bfloat16 is faster on a CPU that has it, and far slower on others.",
)


@dataclass(frozen=True)
class Sizes:
    engine_tokens: int
    token_bytes: int
    dram_bytes: int


@dataclass(frozen=True)
class Store:
    """What an engine needs to reach a store. The default is an engine alone."""

    flags: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    node: Node | None = None


class Compared(NamedTuple):
    recomputed: float
    mean_ttft: float


def kv_bytes(layers: int, dtype: str) -> int:
    """Returns the size of a token's KV in that many layers of SmolLM2-135M."""
    return layers * 2 * 3 * 64 * VALUE_BYTES[dtype]


def prepare() -> None:
    """Installs the engine and the model, and then leaves the network."""
    command.prepare(["mooncake"], None)
    isolation.restart_isolated(lambda: (engine_env("vllm"), download(MODEL)))


def read_or_generate(traces: Path | None, sessions: int) -> Recording:
    if traces is None:
        return generator.generate(sessions, 0, generator.BLOCK_TOKENS)
    try:
        return files.read_trace(files.trace_files([traces]))
    except ctxmem.Error as error:
        raise click.ClickException(str(error)) from error


def working_set(trace: Trace) -> float:
    """Returns how many blocks were used before and will be again, averaged over the requests."""
    first, last = np.full(len(trace.parent), len(trace)), np.zeros(len(trace.parent))
    for request, leaf in enumerate(trace.leaf.tolist()):
        chain = trace.chain(leaf)
        first[chain], last[chain] = np.minimum(first[chain], request), request
    return float((last - first).sum() / len(trace))


def sizes_for(
    trace: Trace, scale: float, longest: int, token_bytes: int, dram_share: float = DRAM_SHARE
) -> Sizes:
    """Gives the engine just room for `longest` tokens, and the store a share of the working set."""
    live = working_set(trace) * trace.block_tokens * scale
    engine_tokens = (math.ceil(longest / BLOCK) + 1) * BLOCK  # vLLM keeps one page to itself
    dram_mib = int(dram_share * live * token_bytes / MIB)  # whole, so that both stores get the same
    click.echo(
        f"{len(trace)} requests at a scale of {scale:g}. The working set of {live:,.0f} tokens is "
        f"{live / engine_tokens:.1f}x the engine's {engine_tokens:,}. "
        f"DRAM, {dram_mib} MiB, holds {dram_share:.0%} of it."
    )
    if live < MIN_WORKING_SET_RATIO * engine_tokens:
        raise click.ClickException(f"that is under {MIN_WORKING_SET_RATIO}x; give more --sessions")
    return Sizes(engine_tokens, token_bytes, dram_mib * MIB)


def ctxmem_store(
    stack: ExitStack, sizes: Sizes, flash: bool = False, prefetch: bool = True
) -> Store:
    folder = _folder(stack)
    (config := folder / "node.toml").write_text(f"prefetch = {json.dumps(prefetch)}")
    flags = ["--config", str(config), "--state", str(folder / "state")]
    flags += ["--flash", f"{folder}/flash:8GiB"] if flash else []
    node = stack.enter_context(start_node(sizes.dram_bytes, *flags))
    printed = subprocess.check_output(
        [*CTXMEM, "connect", "vllm", "--node", node.address, "--json"]
    )
    return Store(json.loads(printed)["args"], node=node)


def mooncake_store(stack: ExitStack, sizes: Sizes) -> Store:
    """Mooncake with its default policy, in the engine's own process, which is its fastest mode."""
    folder, flags = _folder(stack), ["--minloglevel=2"]
    servers = mooncake.Servers(stack, folder, "embedded", sizes.dram_bytes, flags)
    path = {"PYTHONPATH": str(mooncake.link_packages(folder / "packages"))}
    flag = f"--kv-transfer-config={json.dumps(servers.connector)}"
    return Store([flag], SETTINGS | servers.env | path)


def start_engine(stack: ExitStack, sizes: Sizes, store: Store, log: Path, *flags: str) -> str:
    """Returns the engine's URL."""
    memory = f"--kv-cache-memory-bytes={sizes.engine_tokens * sizes.token_bytes}"
    length = f"--max-model-len={sizes.engine_tokens - BLOCK}"
    port = stack.enter_context(serving(log, memory, length, *store.flags, *flags, **store.env))
    return f"http://{HOST}:{port}"


def against_mooncake(ours: Compared, theirs: Compared) -> Table:
    recomputed, ttft = (our / their for our, their in zip(ours, theirs, strict=True))
    rows = [
        ["Tokens recomputed", f"{recomputed:.2f}x", "under 1x", "yes" if recomputed < 1 else "no"],
        ["Mean time to first token", f"{ttft:.2f}x", "1x", "yes" if ttft <= 1 else "no"],
    ]
    return Table(["ctxmem against Mooncake, same DRAM", "Measured", "Target", "Reached"], rows)


def _folder(stack: ExitStack) -> Path:
    return Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
