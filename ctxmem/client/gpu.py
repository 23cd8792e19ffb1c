"""Gets and puts on CUDA tensors: by GPUDirect RDMA where a NIC reaches them, else staged."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import numpy as np

from ctxmem import _native
from ctxmem._native import Reach, Transport
from ctxmem.client import cuda
from ctxmem.client.memory import Placement, Transfer
from ctxmem.client.results import Call
from ctxmem.client.ring import Ring
from ctxmem.errors import UsageError
from ctxmem.types.status import Status

log = logging.getLogger("ctxmem")

_MAX_QUEUED = 4096
# From the slowest to the fastest.
_PATHS = {
    Reach.NONE: "staged",
    Reach.UNASKED: "staged",
    Reach.BY_ADDRESS: "peermem",
    Reach.BY_DMA_BUF: "dma-buf",
}


class GpuCall:
    def __init__(self, transfer: Transfer, deadline: float | None) -> None:
        self._start = transfer.start
        self._give_up = None if deadline is None else time.monotonic() + deadline
        self._statuses = np.full(transfer.blocks, Status.CANCELLED, np.uint8)
        self._sizes = np.zeros(transfer.blocks, np.uint32)
        self._cancelled = False
        self.future: futures.Future[None]

    def move(self, blocks: slice, placement: Placement) -> bool:
        if self._cancelled:
            return False
        call = self._start(blocks, placement, self._time_left(), True)
        self._statuses[blocks] = np.frombuffer(call.statuses(), np.uint8)
        self._sizes[blocks] = np.frombuffer(call.sizes(), np.uint32)
        # Each further window would wait just as long and then fail too, so none is started.
        for why in (Status.UNAVAILABLE, Status.DEADLINE, Status.BUSY):
            if why in self._statuses[blocks]:
                self._statuses[blocks.stop :] = why
                return False
        return True

    def wait(self, timeout: float | None, /) -> bool:
        left = self._time_left()
        if left is not None and (timeout is None or left <= timeout) and not self._wait(left):
            if self.future.cancel():  # it was still queued behind other calls
                self._statuses[:] = Status.DEADLINE
            timeout = None if timeout is None else timeout - left
        return self._wait(timeout)

    def cancel(self) -> None:
        self._cancelled = True
        self.future.cancel()

    def statuses(self) -> bytearray:
        if not self.future.cancelled():
            self.future.result()  # a CUDA error must not pass for a hit
        return bytearray(self._statuses.tobytes())

    def sizes(self) -> bytearray:
        return bytearray(self._sizes.tobytes())

    def _wait(self, timeout: float | None) -> bool:
        return self.future.done() or bool(futures.wait([self.future], timeout).done)

    def _time_left(self) -> float | None:
        return None if self._give_up is None else max(0.0, self._give_up - time.monotonic())


class _Registration:
    """Holds the storage: a NIC would go on using its pages after they were freed."""

    def __init__(self, gpu: cuda.Gpu, storage: Any) -> None:
        where: tuple[int, int] = storage.data_ptr(), storage.nbytes()
        dma_buf = gpu.export(*where)
        self.memory = _native.Memory(*where, *dma_buf) if dma_buf else _native.Memory(*where)
        self._storage = storage

    def __del__(self) -> None:
        del self.memory  # before the storage


class GpuTransfers:
    """Each GPU has a thread and a ring for gets, and others for puts. Each keeps its order."""

    def __init__(self, native: Callable[[], _native.Client]) -> None:
        self._native = native
        self._lock = threading.Lock()
        self._room = threading.Semaphore(_MAX_QUEUED)
        self._registered: dict[int, _Registration] = {}
        self._threads: dict[tuple[cuda.Gpu, bool], futures.ThreadPoolExecutor] = {}
        self._rings: dict[tuple[cuda.Gpu, bool], Ring] = {}
        self._unfinished: set[GpuCall] = set()
        self._reported: set[str] = set()

    def register(self, tensor: Any) -> None:
        gpu, storage = cuda.gpu_of(tensor), tensor.untyped_storage()
        if gpu and storage.data_ptr() not in self._registered:
            self._registered[storage.data_ptr()] = _Registration(gpu, storage)
        self.path([tensor])

    def unregister(self, tensor: Any) -> None:
        if self._registered.pop(tensor.untyped_storage().data_ptr(), None) is None:
            raise UsageError("that buffer is not registered")

    def path(self, tensors: Sequence[Any]) -> str:
        """The slowest path that any of the tensors needs."""
        native, reaches = self._native(), []
        for address in {tensor.untyped_storage().data_ptr() for tensor in tensors}:
            registration = self._registered.get(address)
            if registration is None or native.transport() is not Transport.RDMA:
                return "staged"
            if registration.memory.reach() is Reach.UNASKED:
                native.announce(registration.memory)
            reaches.append(registration.memory.reach())
        return next(path for reach, path in _PATHS.items() if reach in reaches)

    def run(self, transfer: Transfer, deadline: float | None, wait: bool) -> Call:
        self._native()  # refuses if the client is closed
        gpu = transfer.placement.gpu
        assert gpu is not None
        call, computed, queue = GpuCall(transfer, deadline), gpu.mark(), (gpu, transfer.writing)
        self._room.acquire()
        with self._lock:
            if queue not in self._threads:
                self._threads[queue] = futures.ThreadPoolExecutor(1, "ctxmem-gpu")
            call.future = self._threads[queue].submit(self._work, queue, transfer, call, computed)
            self._unfinished.add(call)
        call.future.add_done_callback(lambda _: self._forget(call))
        if wait:
            try:
                call.wait(None)
            except KeyboardInterrupt:  # the buffer is the caller's again once this returns
                call.cancel()
                call.wait(None)
                raise
        return call

    def close(self) -> None:
        with self._lock:
            unfinished, threads = list(self._unfinished), list(self._threads.values())
        for call in unfinished:
            call.cancel()
        for thread in threads:
            thread.shutdown()
        self._rings.clear()
        self._registered.clear()

    def _forget(self, call: GpuCall) -> None:
        with self._lock:
            self._unfinished.discard(call)
        self._room.release()

    def _work(
        self, queue: tuple[cuda.Gpu, bool], transfer: Transfer, call: GpuCall, computed: cuda.Event
    ) -> None:
        if not transfer.blocks:
            return
        # A put must not read unfinished KV, nor a get overwrite pages that a kernel still uses.
        computed.synchronize()
        path = self.path(transfer.placement.owner)
        if path not in self._reported:
            self._reported.add(path)
            log.info("GPU memory: %s", path)
        if path != "staged":
            call.move(slice(0, transfer.blocks), transfer.placement)
            return
        if queue not in self._rings:
            self._rings[queue] = Ring(queue[0], lambda memory: self._native().announce(memory))
        self._rings[queue].run(transfer, call.move)
