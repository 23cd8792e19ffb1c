"""Lets vLLM's tiered offloading run without a GPU. Runs in the engine's environment.

Only the copies between the KV cache and the host pool are replaced, since vLLM's need CUDA.
"""

from pathlib import Path

import numpy as np
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

import ctxmem

POISON = 0x41  # a large but finite number in each float type


class Spec(TieringOffloadingSpec):
    def get_manager(self):
        try:
            return super().get_manager()
        finally:  # the workers have mapped it, and a killed engine would leave it behind
            Path(f"/dev/shm/vllm_offload_{self._engine_id}.mmap").unlink(missing_ok=True)

    def get_worker(self, kv_caches):
        rank = 0 if self.replicated_layout else self.config.parallel.rank
        region = SharedOffloadRegion(
            self._engine_id,
            self.num_chunks,
            rank,
            self.kv_bytes_per_chunk,
            self.cpu_page_size_per_worker,
        )
        return Copier(kv_caches, region, self.blocks_per_chunk)


class Copier(OffloadingWorker):
    def __init__(self, caches, region, blocks_a_chunk):
        self._region, self._blocks_a_chunk, self._finished = region, blocks_a_chunk, []
        self._groups = caches.group_data_refs
        self.pages = [cache.tensor.numpy() for cache in caches.tensors]
        self._slots = [
            region.create_next_worker_view(cache.page_size_bytes * blocks_a_chunk)
            .unflatten(1, (blocks_a_chunk, -1))
            .numpy()
            for cache in caches.tensors
        ]

    def submit_store(self, job_id, device, host):
        for page, slot in self._pairs(device, host):
            np.copyto(slot, page)
        self._finished.append(TransferResult(job_id, True))
        return True

    def submit_load(self, job_id, host, device, expedited=False):
        for page, slot in self._pairs(device, host):
            np.copyto(page, slot)
        self._finished.append(TransferResult(job_id, True))
        return True

    def _pairs(self, device, host):
        blocks, chunks = iter(device.block_ids), iter(host.block_ids)
        for parts, count, first in zip(
            self._groups, device.group_sizes, device.block_indices, strict=True
        ):
            for position in range(first, first + count):
                block, within = next(blocks), position % self._blocks_a_chunk
                if position == first or not within:
                    chunk = next(chunks)
                for part in parts:
                    tensor = part.tensor_idx
                    yield self.pages[tensor][block], self._slots[tensor][chunk, within]

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        pass

    def shutdown(self):
        self._slots.clear()
        self._region.cleanup()


def empty_caches(driver, poison):
    """Leaves the secondary tier as the only cache. vLLM's own reset would stop its sharing."""
    driver.settle()
    assert driver.llm.reset_prefix_cache()
    pool = _manager(driver).primary_tier
    pool.reset_cache()
    if poison:
        np.asarray(pool.get_kv_memoryview()).fill(POISON)
        driver.llm.collective_rpc(_poison_pages)


def step_until_a_load(driver):
    """The lookup has been answered by then, and the load waits for `release_loads`."""
    (tier,) = _manager(driver).secondary_tiers
    driver.held_loads = []
    tier.submit_load = driver.held_loads.append
    while not driver.held_loads:
        assert driver.scheduler.has_requests(), "nothing was to be loaded"
        driver.step()


def release_loads(driver):
    (tier,) = _manager(driver).secondary_tiers
    del tier.submit_load
    for job in driver.held_loads:
        tier.submit_load(job)


def leftovers(driver):
    """What an idle engine still holds for its requests."""
    manager = _manager(driver)
    (tier,) = manager.secondary_tiers
    return [*manager._jobs, *tier._jobs, *tier._requests, *tier._lookups._lookups]


def watch_hints(driver):
    """From now on, notes each hint, the session's blocks at that time, and the node's answer."""
    send, driver.hints = ctxmem.Session.hint, []

    def noting(session, why):
        driver.hints.append((why, session.demote(), send(session, why)))

    ctxmem.Session.hint = noting


def hints(driver):
    return driver.hints


def _manager(driver):
    return driver.scheduler.connector.connector_scheduler.manager


def _poison_pages(_):
    for pages in get_kv_transfer_group().connector_worker.worker.pages:
        pages.fill(POISON)
