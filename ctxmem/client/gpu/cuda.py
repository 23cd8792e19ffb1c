"""The calls into CUDA that are not about streams. A ROCm build of torch has the same ones."""

import contextlib
import ctypes
import mmap
import sys
from pathlib import Path
from typing import Any

PCI_DEVICES = Path("/sys/bus/pci/devices")

_DMA_BUF_HANDLE = 1  # CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
_SYNC_MEMOPS = 6  # CU_POINTER_ATTRIBUTE_SYNC_MEMOPS
_CAPTURE_MODE_RELAXED = 2
_PORTABLE, _MAPPED, _READ_ONLY = 1, 2, 8  # flags of cudaHostRegister


def torch() -> Any:
    return sys.modules["torch"]


def gpu_of(memory: object) -> int | None:
    """The number of the GPU that holds it, if it is a CUDA tensor."""
    if "torch" not in sys.modules or not isinstance(memory, torch().Tensor) or not memory.is_cuda:
        return None
    return int(memory.device.index)


def enter_thread(gpu: int) -> None:
    """Must come before any other CUDA call of a thread of ours.

    A thread starts on GPU 0, where its first call would make a context. And by default, pinning
    memory on any thread invalidates a CUDA graph that the engine is capturing.
    """
    torch().cuda.set_device(gpu)
    mode = ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED))
    if torch().version.hip is None:
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(mode)
    else:
        with contextlib.suppress(OSError):  # Some builds of torch rename their copy of HIP.
            ctypes.CDLL("libamdhip64.so").hipThreadExchangeStreamCaptureMode(mode)


def pin(address: int, size: int, read_only: bool = False) -> None:
    """Lets every GPU reach that host memory.

    Use it only on a thread of ours: after a failure, CUDA would report the error again at that
    thread's next torch kernel.
    """
    flags = _PORTABLE | _MAPPED | (_READ_ONLY if read_only else 0)
    torch().cuda.check_error(int(torch().cuda.cudart().cudaHostRegister(address, size, flags)))


def unpin(address: int) -> None:
    torch().cuda.check_error(int(torch().cuda.cudart().cudaHostUnregister(address)))


def sysfs_folder(gpu: int) -> Path | None:
    """None with a torch before 2.8, which does not tell a GPU's PCI address."""
    facts = torch().cuda.get_device_properties(gpu)
    if not hasattr(facts, "pci_bus_id"):
        return None
    return (
        PCI_DEVICES
        / f"{facts.pci_domain_id:04x}:{facts.pci_bus_id:02x}:{facts.pci_device_id:02x}.0"
    )


def export(address: int, size: int) -> tuple[int, int] | None:
    """Readies GPU memory for a NIC. Returns a new dma-buf and its address, if there is one."""
    if torch().version.hip is not None:  # Its peer-memory driver needs no set-up.
        return None
    driver = ctypes.CDLL("libcuda.so.1")
    start = address - address % mmap.PAGESIZE
    length = -((start - address - size) // mmap.PAGESIZE) * mmap.PAGESIZE
    file = ctypes.c_int(-1)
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
