"""One thread's stream, through which the native client has the GPU copy and decode."""

import bisect
import ctypes
import functools
import logging
import mmap
import time
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ctxmem import _native
from ctxmem.client.gpu import cuda

log = logging.getLogger("ctxmem")

_ROW_FIELDS = 4
_ROW_BYTES = 8 * _ROW_FIELDS
_POLL_SECONDS = 0.0005


class Job(NamedTuple):
    call: _native.Call
    ready: Any  # an event behind the work that the caller had queued
    has_deadline: bool
    tensors: Sequence[Any]


class Driver:
    """Make it and use it only on threads that have entered its GPU. See native's GpuDriver."""

    def __init__(self, gpu: int, kernels: ModuleType | None, probe_words: Any) -> None:
        self._kernels, self._probe_words = kernels, probe_words
        self._stream = cuda.torch().cuda.Stream(gpu)
        # A stream's own wait would spin on a core that the engine needs.
        self._copied = cuda.torch().cuda.Event(blocking=True)
        self.has_kernels = kernels is not None
        self.job: Job | None = None

    pin, unpin = staticmethod(cuda.pin), staticmethod(cuda.unpin)

    def await_caller(self) -> bool:
        """Waiting here, and not on the stream, leaves nothing queued when a call gives up."""
        assert self.job is not None
        call, ready, has_deadline, _ = self.job
        if not has_deadline:
            ready.synchronize()
        while has_deadline and call.going() and not ready.query():
            time.sleep(_POLL_SECONDS)
        return call.going()

    def run(self, table: int, copies: int, units: int) -> None:
        with cuda.torch().cuda.stream(self._stream):
            try:
                if self._kernels is None:
                    self._copy_each(table, copies)
                    return
                if copies:
                    self._kernels.copy[(copies,)](table, num_warps=8)
                if units:
                    self._kernels.decode[(units,)](table + copies * _ROW_BYTES)
            finally:
                self._copied.record(self._stream)
                self._copied.synchronize()

    def _copy_each(self, table: int, copies: int) -> None:
        tensors = [self._probe_words, *(self.job.tensors if self.job else ())]
        storages = {t.untyped_storage().data_ptr(): whole_storage(t) for t in tensors}
        starts = sorted(storages)

        def bytes_at(address: int, size: int) -> Any:
            start = starts[bisect.bisect(starts, address) - 1]
            if start <= address < start + len(storages[start]):
                return storages[start][address - start :][:size]
            return cuda.torch().from_numpy(_host_array(address, size))

        rows = _host_array(table, copies * _ROW_BYTES).view(np.int64).reshape(-1, _ROW_FIELDS)
        for source, target, size, _ in rows.tolist():
            bytes_at(target, size).copy_(bytes_at(source, size), non_blocking=True)


def whole_storage(tensor: Any) -> Any:
    """A uint8 view of all the memory that the tensor is a view of."""
    return tensor.new_empty(0, dtype=cuda.torch().uint8).set_(tensor.untyped_storage())


def _host_array(address: int, size: int) -> Any:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


@functools.cache
def load_kernels(gpu: int) -> ModuleType | None:
    """Compiles and loads the kernels, so that no later call needs memory on the GPU for them.

    Returns None if they cannot be used. The thread must have entered that GPU.
    """
    torch = cuda.torch()
    page = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.int64)
    address, stream = page.ctypes.data, torch.cuda.Stream(gpu)
    cuda.pin(address, page.nbytes)
    try:
        from ctxmem.client.gpu import kernels

        with torch.cuda.stream(stream):
            kernels.store_own_address[(1,)](torch.from_numpy(page))
            stream.synchronize()
            if page[0] != address:
                raise RuntimeError("the GPU sees host memory at other addresses")
            # A copy of no bytes, and a chunk that is found to be malformed at its first word.
            page[1 : 2 * _ROW_FIELDS] = address, 0, 0, address, address, 0, 0
            kernels.copy[(1,)](address, num_warps=8)
            kernels.decode[(1,)](address + _ROW_BYTES)
    except Exception as error:  # noqa: BLE001 (Triton fails in many ways, as without a C compiler)
        log.warning("without Triton's kernels, GPU memory is copied page by page: %r", error)
        return None
    finally:
        stream.synchronize()
        cuda.unpin(address)
    return kernels
