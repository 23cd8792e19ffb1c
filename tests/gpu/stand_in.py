"""Stands in for torch.cuda and libcuda, so that all of the client's GPU code runs on a CPU.

A "CUDA tensor" is host memory. Its streams run their work late, on threads of their own, and the
kernels run in Triton's interpreter. Whatever would go wrong on a real GPU is noted, and fails the
test: a thread on the wrong device, memory that is not pinned, or pinning during a graph's capture.
"""

import contextlib
import ctypes
import mmap
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import torch
from triton.runtime.interpreter import InterpretedFunction

from ctxmem.client.gpu import driver
from tests.support import POISON

_READ_ONLY, _RELAXED = 8, 2
_interpreter = threading.Lock()  # It keeps its state in globals.


def plain(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor)


class Stream:
    def __init__(self, seed):
        self._thread, self._random = ThreadPoolExecutor(1), random.Random(seed)
        self._last = self._thread.submit(int)

    def enqueue(self, work):
        self._thread.submit(time.sleep, self._random.choice([0, 0.004]))
        self._last = self._thread.submit(work)
        return self._last

    def synchronize(self):
        self._last.result()


class Event:
    def __init__(self, blocking=False):
        assert blocking, "a wait for this event would spin"

    def record(self, stream):
        self._reached = stream.enqueue(int)

    def query(self):
        return self._reached.done()

    def synchronize(self):
        self._reached.result()


class StandIn:
    real = False

    def __init__(self, monkeypatch, number=1, pci_address="0000:00:00.0"):
        self.number, self.mistakes = number, []
        self.allocations = self.launches = 0
        self.failing = set()  # of "allocate", "launch", "pin" and "pin read-only"
        self.pinned, self._memory = {}, {}
        self._thread, self._compute = threading.local(), Stream(0)
        self._thread.device = number  # The test's own thread is the engine's.
        self._Tensor = self._tensor_type()
        domain, bus, device = (int(part, 16) for part in pci_address[:-2].split(":"))
        facts = SimpleNamespace(pci_domain_id=domain, pci_bus_id=bus, pci_device_id=device)
        runtime = SimpleNamespace(cudaHostRegister=self._pin, cudaHostUnregister=self._unpin)
        for name, value in {
            "set_device": lambda number: setattr(self._thread, "device", number),
            "Stream": self._new_stream,
            "Event": Event,
            "stream": self._using,
            "current_stream": self._current_stream,
            "cudart": lambda: runtime,
            "check_error": self._check_error,
            "get_device_properties": lambda number: facts,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        library, run = ctypes.CDLL, InterpretedFunction.run
        monkeypatch.setattr(
            ctypes,
            "CDLL",
            lambda name: self._libcuda() if name == "libcuda.so.1" else library(name),
        )
        monkeypatch.setattr(InterpretedFunction, "run", lambda *a, **k: self._launch(run, *a, **k))
        driver.load_kernels.cache_clear()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        assert not self.mistakes
        assert not self.pinned, "memory has stayed pinned"

    def tensor(self, on_host):
        storage = on_host.untyped_storage()
        self._memory[storage.data_ptr()] = storage
        return on_host.as_subclass(self._Tensor)

    def poisoned(self, *shape):
        return self.tensor(torch.full(shape, POISON, dtype=torch.uint8))

    def read(self, tensor):
        """What the memory holds now, whatever is still queued."""
        return plain(tensor).numpy().copy()

    def later(self, tensor, values):
        """Queues a slow kernel, then a write, on the current stream. Returns what ends it."""
        ended = threading.Event()
        self._current_stream().enqueue(ended.wait)
        self._current_stream().enqueue(lambda: plain(tensor).copy_(torch.from_numpy(values)))
        return lambda: ended.set() or self._current_stream().synchronize()

    def _tensor_type(self):
        gpu = self

        class CudaTensor(torch.Tensor):
            is_cuda, device = True, torch.device("cuda", self.number)

            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                if function is torch.Tensor.copy_:
                    gpu._copy(*args)
                    return args[0]
                if function is torch.Tensor.new_empty and args[1] != 0:
                    gpu._call("allocate")
                    gpu.allocations += 1
                    return gpu.tensor(torch.empty(*args[1:], **kwargs))
                return super().__torch_function__(function, types, args, kwargs)

        return CudaTensor

    def _call(self, kind):
        if getattr(self._thread, "device", 0) != self.number:
            self.mistakes.append(f"{kind} on a thread whose device is GPU 0")
        if kind in self.failing:
            raise torch.OutOfMemoryError(f"CUDA error in {kind}")

    def _new_stream(self, number):
        self._call("stream")
        return Stream(self.launches)

    def _current_stream(self, number=None):
        return getattr(self._thread, "stream", None) or self._compute

    @contextlib.contextmanager
    def _using(self, stream):
        self._call("stream")
        before, self._thread.stream = getattr(self._thread, "stream", None), stream
        try:
            yield
        finally:
            self._thread.stream = before

    def _pin(self, address, size, flags):
        self._call("register")
        if not getattr(self._thread, "relaxed", False):
            self.mistakes.append("pinning would invalidate a graph that is being captured")
        if self.failing & {"pin", "pin read-only" if flags & _READ_ONLY else "pin"}:
            return 801
        self.pinned[address] = size, flags
        return 0

    def _unpin(self, address):
        self._call("unregister")
        del self.pinned[address]
        return 0

    def _check_error(self, code):
        if code:
            raise RuntimeError(f"CUDA error {code}")

    def _libcuda(self):
        def exchange_mode(mode):
            self._thread.relaxed = mode._obj.value == _RELAXED

        def export(file, address, size, kind, flags):
            self._call("export")
            assert address.value % mmap.PAGESIZE == size.value % mmap.PAGESIZE == 0
            file._obj.value = os.memfd_create("not-a-dma-buf")
            return 0

        return SimpleNamespace(
            cuThreadExchangeStreamCaptureMode=exchange_mode,
            cuPointerSetAttribute=lambda *_: 0,
            cuMemGetHandleForAddressRange=export,
        )

    def _reach(self, address, size, writing):
        """Notes it if the GPU could not touch those bytes."""
        ranges = [(start, storage.nbytes(), 0) for start, storage in self._memory.copy().items()]
        ranges += [(start, *rest) for start, rest in self.pinned.copy().items()]
        end = address + size
        for start, length, flags in sorted(ranges):
            if start <= address < start + length and not (writing and flags & _READ_ONLY):
                address = start + length
        if address < end:
            self.mistakes.append(f"the GPU cannot reach {address:#x}")
        return address >= end

    def _copy(self, target, source):
        self._call("launch")
        self.launches += 1
        target, source = plain(target), plain(source)

        def work():
            self._reach(source.data_ptr(), source.nbytes, False)
            self._reach(target.data_ptr(), target.nbytes, True)
            target.copy_(source)

        self._current_stream().enqueue(work)

    def _launch(self, run, kernel, table, *, grid, **options):
        self._call("launch")
        self.launches += 1

        def can_run():
            if not isinstance(table, int):
                return self._reach(table.data_ptr(), 8, True)
            if not self._reach(table, 32 * grid[0], True):
                return False
            rows = np.ctypeslib.as_array((ctypes.c_int64 * 4 * grid[0]).from_address(table))
            for source, target, shape, _ in rows.tolist():
                first, end, read = 0, shape, shape
                if kernel.fn.__name__ == "decode":
                    first, end, read = shape & 0xFFFF, shape >> 16 & 0xFFFF, shape >> 32 & 0xFFFF
                if not (
                    self._reach(source, read, False)
                    and self._reach(target + first, end - first, True)
                ):
                    return False
            return True

        def work():
            try:
                with _interpreter:
                    if can_run():
                        run(kernel, table, grid=grid, **options)
            except Exception as error:
                self.mistakes.append(error)
                raise

        self._current_stream().enqueue(work)
