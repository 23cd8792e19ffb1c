"""The servers behind vLLM's MooncakeStoreConnector."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from bench import system
from bench.stores.mooncake import find_package, holder_argv, master_argv
from bench.system import HOST
from ctxmem.workload.speed import MIB, MeasurementError
from tests.support import eventually, free_port

# In embedded mode, the store's memory is in the engine's own process and ends with it.
Mode = Literal["standalone", "embedded", "offload"]

FILLER_BYTES = 4 * MIB
HEARTBEAT_SECONDS = 1  # Mooncake writes once per heartbeat, by default every 10 s


def link_packages(folder: Path) -> Path:
    """Links Mooncake into `folder`, so that vLLM imports it but no other package of this venv."""
    folder.mkdir()
    parts = [Path(__file__).with_name("mooncake_on_cpu.py")]
    if package := find_package():
        parts += package.parent.glob("mooncake*")
    for part in parts:
        (folder / part.name).symlink_to(part)
    return folder


class Servers:
    """`connector` and `env` are for an engine that has `link_packages`' folder on its path."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        folder: Path,
        mode: Mode,
        capacity: int,
        master_flags: Sequence[str] = (),
    ) -> None:
        port, settings_file = free_port(), folder / "mooncake.json"
        self.env = {"MOONCAKE_CONFIG_PATH": str(settings_file)}
        self.connector = {
            "kv_connector": "MooncakeStoreConnector",
            "kv_connector_module_path": "mooncake_on_cpu",
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",  # by default an evicted block fails its request
            "kv_connector_extra_config": {"lookup_rpc_port": port},
        }
        self._disk, self._capacity, self._pushed = folder / "disk", capacity, False
        self._master = f"{HOST}:{port}"
        offload = ["--enable_offload=true"] if mode == "offload" else []
        stack.enter_context(system.server([*master_argv(port), *offload, *master_flags], port))
        if mode != "embedded":
            self._start_holder(stack, offload)
        settings = {
            "mode": "embedded" if mode == "embedded" else "standalone-store",
            "metadata_server": "P2PHANDSHAKE",
            "master_server_address": self._master,
            "protocol": "tcp",
            "global_segment_size": capacity if mode == "embedded" else 0,
            "local_buffer_size": 64 * MIB,
            "enable_offload": bool(offload),
        }
        settings_file.write_text(json.dumps(settings))

    def push_to_disk(self) -> None:
        """Evicts the blocks to disk with filler values, since Mooncake has no call for that."""
        if self._pushed:
            return
        client = importlib.import_module("mooncake.store").MooncakeDistributedStore()
        if client.setup(HOST, "P2PHANDSHAKE", 0, 64 * MIB, "tcp", "", self._master):
            raise MeasurementError("Mooncake's client did not start")
        with contextlib.closing(client):
            filler = bytes(FILLER_BYTES)
            for number in range(3 * self._capacity // 2 // FILLER_BYTES):
                # A full store refuses a put until it has written enough.
                eventually(lambda key=f"filler {number}": client.put(key, filler) == 0)
        written = None
        # Wait for its writes to stop, since they would slow the measurement.
        while written != (written := self._written()):
            time.sleep(3 * HEARTBEAT_SECONDS)
        os.sync()
        self._pushed = True

    def drop_page_cache(self) -> None:
        for path in self._disk.rglob("*.bucket"):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _written(self) -> int:
        return sum(path.stat().st_size for path in self._disk.rglob("*.bucket"))

    def _start_holder(self, stack: contextlib.ExitStack, flags: list[str]) -> None:
        self._disk.mkdir()
        port = free_port()
        argv = [
            "env",
            f"MOONCAKE_OFFLOAD_FILE_STORAGE_PATH={self._disk}",
            f"MOONCAKE_OFFLOAD_HEARTBEAT_INTERVAL_SECONDS={HEARTBEAT_SECONDS}",
            # With larger buckets, blocks that are put slowly never reach the disk.
            "MOONCAKE_OFFLOAD_BUCKET_KEYS_LIMIT=1",
            *holder_argv(port, self._master, self._capacity),
        ]
        stack.enter_context(system.server([*argv, *flags], port))
