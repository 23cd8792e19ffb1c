"""One client's threads and registrations for one GPU."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ctxmem import _native
from ctxmem.client.gpu import cuda
from ctxmem.client.gpu.driver import Driver, Job, load_kernels

T = TypeVar("T")

# For gets, and as many for puts. One call takes at most half of them, so that one which waits for a
# cold tier does not hold up the others.
THREADS = 8
_PROBE_BYTES = 8


class Registration:
    """Holds the storage: a NIC would go on using its pages after they were freed."""

    def __init__(self, storage: Any) -> None:
        where: tuple[int, int] = storage.data_ptr(), storage.nbytes()
        dma_buf = cuda.export(*where)
        self.memory = _native.Memory(*where, *dma_buf) if dma_buf else _native.Memory(*where)
        self._storage = storage

    def __del__(self) -> None:
        vars(self).pop("memory", None)  # before the storage


class Device:
    """All GPU memory that it needs is allocated when it is made. Its calls raise CUDA's errors."""

    def __init__(self, native: _native.Client, gpu: int, tensor: Any) -> None:
        self._native, self._gpu = native, gpu
        self._gets = ThreadPoolExecutor(THREADS, "ctxmem-gpu-get")
        self._puts = ThreadPoolExecutor(THREADS, "ctxmem-gpu-put")
        # The last one used comes first, so that no more slots are pinned than are needed.
        self._idle: queue.LifoQueue[tuple[Driver, _native.GpuWorker]] = queue.LifoQueue()
        self.has_kernels = self._on_thread(lambda: self._prepare(tensor))

    def register(self, storage: Any) -> Registration:
        return self._on_thread(lambda: Registration(storage))

    def paths(self) -> list[_native.GpuPath]:
        """The path to each node that is up."""

        def ask() -> list[_native.GpuPath]:
            with self._worker(None) as (_, worker):
                return self._native.gpu_paths(worker)

        return self._on_thread(ask)

    def submit(self, job: Job, is_get: bool) -> list[Future[None]]:
        width = min(job.call.width(), THREADS // 2, len(os.sched_getaffinity(0)))
        threads = self._gets if is_get else self._puts
        return [threads.submit(self._work, job, is_get) for _ in range(width)]

    def close(self) -> None:
        self._puts.shutdown()
        self._gets.shutdown()
        # This unpins the workers' slots, which the caller's thread must not do.
        releasing = threading.Thread(target=self._release)
        releasing.start()
        releasing.join()

    def _on_thread(self, work: Callable[[], T]) -> T:
        def enter_and_work() -> T:
            cuda.enter_thread(self._gpu)
            return work()

        return self._gets.submit(enter_and_work).result()

    def _prepare(self, tensor: Any) -> bool:
        torch, kernels, direct = cuda.torch(), load_kernels(self._gpu), _native.GpuDirect()
        # On a stream of its own, this cannot be memory that a queued kernel of the engine's uses.
        with torch.cuda.stream(stream := torch.cuda.Stream(self._gpu)):
            words = tensor.new_empty(2 * THREADS * _PROBE_BYTES, dtype=torch.uint8)
        stream.synchronize()  # This also gives the thread the context that the export needs.
        self._probe_words = Registration(words.untyped_storage())
        for offset in range(0, len(words), _PROBE_BYTES):
            driver = Driver(self._gpu, kernels, words)
            self._idle.put((driver, _native.GpuWorker(driver, direct, words.data_ptr() + offset)))
        if folder := cuda.sysfs_folder(self._gpu):
            self._native.add_gpu(str(folder))
        return kernels is not None

    def _release(self) -> None:
        with contextlib.suppress(RuntimeError):  # A failed context takes its pins with it.
            cuda.enter_thread(self._gpu)
        self._idle = queue.LifoQueue()

    @contextlib.contextmanager
    def _worker(self, job: Job | None) -> Iterator[tuple[Driver, _native.GpuWorker]]:
        driver, _ = taken = self._idle.get()
        driver.job = job
        try:
            yield taken
        finally:
            driver.job = None
            self._idle.put(taken)

    def _work(self, job: Job, is_get: bool) -> None:
        if job.call.wait(0.0):
            return
        cuda.enter_thread(self._gpu)
        with self._worker(job) as (driver, worker):
            # A put must not read unfinished KV. A get waits only when it is about to write.
            if not is_get:
                driver.await_caller()
            self._native.run_on_gpu(job.call, worker)
