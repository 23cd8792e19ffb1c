"""All that the client asks of CUDA. It uses torch only if the caller has imported it."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable
from typing import Any, Protocol

_DMA_BUF_HANDLE = 1  # CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
_SYNC_MEMOPS = 6  # CU_POINTER_ATTRIBUTE_SYNC_MEMOPS


class Event(Protocol):
    def synchronize(self) -> None: ...


class Stream(Protocol):
    def enqueue(self, work: Callable[[], object]) -> Event:
        """The tensor operations in `work` run in order. The event follows them."""


class Gpu(Protocol):
    def mark(self) -> Event:
        """Follows all that the caller has queued on its current stream."""

    def new_stream(self) -> Stream: ...

    def pinned(self, size: int) -> Any:
        """A uint8 tensor in host memory that the GPU copies to and from by DMA."""

    def export(self, address: int, size: int) -> tuple[int, int] | None:
        """Readies memory for a NIC. Returns a new dma-buf and its address, if there is one."""


def gpu_of(memory: object) -> Gpu | None:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(memory, torch.Tensor) or not memory.is_cuda:
        return None
    return _cuda_device(memory.device.index)


def byte_rows(tensor: Any, rows: int, row_bytes: int, stride: int) -> Any:
    """A uint8 view of the tensor's memory."""
    start = tensor.storage_offset() * tensor.itemsize
    view = tensor.new_empty(0, dtype=sys.modules["torch"].uint8)
    return view.set_(tensor.untyped_storage(), start, (rows, row_bytes), (stride, 1))


class _CudaStream:
    def __init__(self, index: int) -> None:
        self._cuda = sys.modules["torch"].cuda
        self._stream = self._cuda.Stream(index)

    def enqueue(self, work: Callable[[], object]) -> Event:
        with self._cuda.device(self._stream.device), self._cuda.stream(self._stream):
            work()
        return _record(self._stream)


class _CudaDevice:
    def __init__(self, index: int) -> None:
        self._index = index
        self._torch = sys.modules["torch"]

    def mark(self) -> Event:
        return _record(self._torch.cuda.current_stream(self._index))

    def new_stream(self) -> Stream:
        return _CudaStream(self._index)

    def pinned(self, size: int) -> Any:
        with self._torch.cuda.device(self._index):
            return self._torch.empty(size, dtype=self._torch.uint8, device="cpu", pin_memory=True)

    def export(self, address: int, size: int) -> tuple[int, int] | None:
        if self._torch.version.cuda is None:  # ROCm, whose peer-memory driver needs no set-up
            return None
        driver = ctypes.CDLL("libcuda.so.1")
        start = address - address % mmap.PAGESIZE
        length = -((start - address - size) // mmap.PAGESIZE) * mmap.PAGESIZE
        file = ctypes.c_int(-1)
        with self._torch.cuda.device(self._index):
            self._torch.cuda.synchronize()  # makes the device's context this thread's
            # Otherwise a finished CUDA copy need not be visible to the NIC.
            driver.cuPointerSetAttribute(
                ctypes.byref(ctypes.c_uint(1)), _SYNC_MEMOPS, ctypes.c_uint64(address)
            )
            failed = driver.cuMemGetHandleForAddressRange(
                ctypes.byref(file),
                ctypes.c_uint64(start),
                ctypes.c_size_t(length),
                _DMA_BUF_HANDLE,
                ctypes.c_uint64(0),
            )
        return None if failed else (file.value, start)


_cuda_device = functools.cache(_CudaDevice)


def _record(stream: Any) -> Event:
    event: Event = stream.record_event(sys.modules["torch"].cuda.Event(blocking=True))
    return event
