"""What a client does with CUDA tensors. A CUDA error ends here, as a counted miss."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from ctxmem import _native
from ctxmem._native import GpuPath, Reach
from ctxmem.client.gpu import cuda
from ctxmem.client.gpu.arenas import ArenaPinner
from ctxmem.client.gpu.device import Device, Registration
from ctxmem.client.gpu.driver import Job
from ctxmem.errors import UsageError
from ctxmem.logs import limited

log = logging.getLogger("ctxmem")
error_log = limited("ctxmem.gpu")

_MAX_QUEUED = 4096
_DIRECT_PATHS = {Reach.BY_ADDRESS: "peermem", Reach.BY_DMA_BUF: "dma-buf"}


class GpuTransfers:
    def __init__(self, native: _native.Client) -> None:
        self._native = native
        self._lock = threading.Lock()
        self._room = threading.Semaphore(_MAX_QUEUED)
        self._devices: dict[int, Device] = {}
        self._pinner: ArenaPinner | None = None
        # None stands for a storage that could not be registered, and is staged.
        self._registered: dict[int, Registration | None] = {}
        self._unfinished: set[_native.Call] = set()

    def register(self, tensor: Any) -> None:
        storage = tensor.untyped_storage()
        if storage.data_ptr() in self._registered:
            return
        self._registered[storage.data_ptr()] = None
        try:
            registration = self._device(tensor).register(storage)
        except RuntimeError as error:
            return self._count(error)
        self._registered[storage.data_ptr()] = registration
        self._native.announce(registration.memory)
        if len(self._registered) == 1:
            log.info("GPU memory is registered; its path is now %s", self.path(tensor))

    def unregister(self, tensor: Any) -> None:
        if tensor.untyped_storage().data_ptr() not in self._registered:
            raise UsageError("that buffer is not registered")
        del self._registered[tensor.untyped_storage().data_ptr()]

    def path(self, tensor: Any) -> str:
        """The slowest path that any node needs."""
        try:
            paths = set(self._device(tensor).paths())
        except RuntimeError as error:
            self._count(error)
            return "staged"
        if self._pinner:
            self._pinner.look_now()
        direct = "staged"
        if registration := self._registered.get(tensor.untyped_storage().data_ptr()):
            self._native.announce(registration.memory)
            direct = _DIRECT_PATHS.get(registration.memory.reach(), direct)
        if not paths or GpuPath.STAGED in paths or (GpuPath.DIRECT in paths and direct == "staged"):
            return "staged"
        return "mapped" if GpuPath.MAPPED in paths else direct

    def start(
        self, call: _native.Call, tensors: Sequence[Any], is_get: bool, has_deadline: bool
    ) -> None:
        """Runs the call after the work that the caller has queued on its current stream."""
        try:
            device, streams = self._device(tensors[0]), cuda.torch().cuda
            ready = streams.Event(blocking=True)
            ready.record(streams.current_stream(tensors[0].device.index))
        except RuntimeError as error:
            self._count(error)
            return call.fail()
        self._room.acquire()
        self._unfinished.add(call)
        remaining = set(device.submit(Job(call, ready, has_deadline, tensors), is_get))

        def end(thread: Future[None]) -> None:
            if error := thread.exception():
                self._count(error)
                call.fail()
            with self._lock:
                remaining.remove(thread)
                if not remaining:
                    self._unfinished.discard(call)
                    self._room.release()

        for thread in list(remaining):
            thread.add_done_callback(end)

    def close(self) -> None:
        for call in list(self._unfinished):
            call.cancel()
        while self._devices:
            self._devices.popitem()[1].close()
        if self._pinner:
            self._pinner.close()
        self._pinner = None
        self._registered.clear()

    def _device(self, tensor: Any) -> Device:
        gpu = int(tensor.device.index)
        with self._lock:
            if gpu not in self._devices:
                self._devices[gpu] = Device(self._native, gpu, tensor)
            if self._devices[gpu].has_kernels and not self._pinner:
                self._pinner = ArenaPinner(self._native, gpu)
            return self._devices[gpu]

    def _count(self, error: BaseException) -> None:
        self._native.count_gpu_error()
        error_log.warning("blocks miss, since the GPU has failed: %r", error)
