"""Each case is an engine and the store behind it."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.vllm import mooncake
from tests.engines.vllm import direct
from tests.engines.vllm.tiering import ON_CPU, ctxmem_tier, forget
from tests.support import NodeProcess, eventually

STORE_BYTES = 1 << 30
POOL_BYTES = 128 << 20


@dataclass
class Case:
    connector: dict[str, Any] | None = None
    # The tiers that hits can come from, in the order measured, each with a function that moves the
    # blocks there.
    sources: dict[str, Callable[[], object]] = field(default_factory=dict)
    # Empties the engine's own caches.
    forget: Callable[[Any], object] = lambda engine: engine.reset()
    env: dict[str, str] = field(default_factory=dict)
    # Runs after each request.
    after_request: Callable[[], object] = lambda: None


def _as_stored() -> None:
    """Does nothing, for a source that already holds the blocks."""


def _forget_the_pool_too(engine: Any) -> None:
    forget(engine, poison=False)


def _node(stack: contextlib.ExitStack, folder: Path) -> Any:
    node = NodeProcess(folder, ["--dram", f"{STORE_BYTES}", "--flash", f"{folder / 'flash'}:16GiB"])
    stack.callback(node.kill)
    return node.start()


def _ctxmem(node: Any, connector: dict[str, Any]) -> Case:
    def restart() -> None:
        """A clean stop drains to flash, and a start leaves DRAM empty."""
        node.terminate()
        node.start()
        eventually(lambda: not node.counters().get("flash_volumes_loading", 0))

    def after_request() -> None:
        """Waits for write-behind to finish, since it would slow the next engine."""
        eventually(lambda: not node.counters()["dirty_bytes"])

    return Case(connector, {"dram": _as_stored, "flash": restart}, after_request=after_request)


def _direct(stack: contextlib.ExitStack, folder: Path) -> Case:
    node = _node(stack, folder)
    return _ctxmem(node, direct.connector(node))


def _tier(stack: contextlib.ExitStack, folder: Path) -> Case:
    node = _node(stack, folder)
    case = _ctxmem(node, ctxmem_tier(node.address, str(POOL_BYTES)))
    case.forget = _forget_the_pool_too
    return case


def _files(stack: contextlib.ExitStack, folder: Path, source: str) -> Case:
    """vLLM's own file tier. On a disk it reads with O_DIRECT, so the page cache does not help."""
    if source == "dram":
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
    tiers = [{"type": "fs", "root_dir": str(folder)}]
    extra = {**ON_CPU, "cpu_bytes_to_use": POOL_BYTES, "secondary_tiers": tiers}
    connector = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }
    return Case(connector, {source: _as_stored}, _forget_the_pool_too)


def _mooncake(stack: contextlib.ExitStack, folder: Path, mode: mooncake.Mode) -> Case:
    servers = mooncake.Servers(stack, folder, mode, STORE_BYTES)
    case = Case(servers.connector, {"dram": _as_stored}, env=servers.env)
    if mode == "offload":
        case.sources, case.after_request = {"flash": servers.push_to_disk}, servers.drop_page_cache
    return case


BASELINE = "none"
OWN_CACHE = "own"  # the source of a hit in the baseline: nothing is loaded
OURS = ("ctxmem-direct", "ctxmem-tier")
CASES: dict[str, Callable[[contextlib.ExitStack, Path], Case]] = {
    BASELINE: lambda stack, folder: Case(),
    "ctxmem-direct": _direct,
    "ctxmem-tier": _tier,
    "files-tmpfs": functools.partial(_files, source="dram"),
    "files-disk": functools.partial(_files, source="flash"),
    "mooncake": functools.partial(_mooncake, mode="standalone"),
    "mooncake-embedded": functools.partial(_mooncake, mode="embedded"),
    "mooncake-disk": functools.partial(_mooncake, mode="offload"),
}
