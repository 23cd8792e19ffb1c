"""Mooncake Store's SSD offload, over shared memory, with the same DRAM, blocks and calls."""

from __future__ import annotations

import contextlib
import os
import time

import numpy as np

from bench.flash.rig import BLOCK_BYTES, CHAIN_BYTES, Rig, chain_keys, real_blocks, require, verify
from bench.stores.mooncake import Mooncake
from ctxmem.workload.speed import Bytes, Meter, Stats

NO_SPACE, NOT_FOUND = -200, -704


def measure(rig: Rig) -> Stats:
    os.environ["MOONCAKE_OFFLOAD_FILE_STORAGE_PATH"] = str(rig.directory)
    # Mooncake writes once per heartbeat, so its default of 10 s would measure only the wait.
    os.environ["MOONCAKE_OFFLOAD_HEARTBEAT_INTERVAL_SECONDS"] = "1"
    real = real_blocks()
    with contextlib.ExitStack() as stack:
        store = Mooncake(stack, rig.dram * 4 // 5, shm=True, flags=["--enable_offload=true"])
        slot = store.ring[:CHAIN_BYTES].reshape(real.shape)
        slot[:] = real
        # Mooncake has no flush and does not write a partly filled bucket, so keep putting until
        # enough is on disk. The extra puts also push the working set out of its DRAM.
        chain = 0
        with Meter(store.server_clocks) as meter:
            while _on_disk(rig) < rig.working_set:
                _put(store, slot, chain_keys(chain))
                chain += 1
            written = _on_disk(rig)
            os.sync()
        figures = meter.rates("put", written)
        for filler in range(chain, chain + rig.dram // CHAIN_BYTES + 1):
            _put(store, slot, chain_keys(filler))
        time.sleep(2)  # let its last writes finish
        rig.drop_page_cache()
        for name in ("get", "page_cache_get"):
            meter, found = Meter(store.server_clocks), 0
            for keys in map(chain_keys, range(rig.chains)):
                names, pointers = store.encode(keys), [block.ctypes.data for block in slot]
                with meter:
                    codes = store.client.batch_get_into(names, pointers, [BLOCK_BYTES] * len(keys))
                require(set(codes) <= {BLOCK_BYTES, NOT_FOUND}, f"Mooncake's get returned {codes}")
                hits = np.equal(codes, BLOCK_BYTES)
                verify(slot[hits], keys[hits], real[hits])
                found += int(hits.sum())
                slot.fill(0)
            figures |= meter.rates(name, found * BLOCK_BYTES)
        figures["lost_blocks"] = rig.chains * len(slot) - found
    return figures


def _put(store: Mooncake, slot: Bytes, keys: Bytes) -> None:
    """Puts with retries, since a full Mooncake refuses puts instead of making them wait."""
    slot[:, :16] = keys
    pending = dict(zip(store.encode(keys), (block.ctypes.data for block in slot), strict=True))
    while pending:
        sizes = [BLOCK_BYTES] * len(pending)
        codes = store.client.batch_put_from(list(pending), list(pending.values()), sizes)
        require(set(codes) <= {0, NO_SPACE}, f"Mooncake's put returned {set(codes)}")
        pending = dict(item for item, code in zip(pending.items(), codes, strict=True) if code)
        if pending:
            time.sleep(0.01)


def _on_disk(rig: Rig) -> int:
    return sum(path.stat().st_size for path in rig.directory.rglob("*.bucket"))
