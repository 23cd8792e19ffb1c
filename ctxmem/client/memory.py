"""The caller's memory, described for the native client."""

import copy
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ctxmem import _native
from ctxmem.client.gpu.cuda import gpu_of
from ctxmem.errors import UsageError
from ctxmem.types.arguments import as_integers

MAX_PARTS = 4096


class Placement(NamedTuple):
    """Where a call's blocks lie."""

    owner: Any  # keeps the memory alive; on a GPU, it is the parts' tensors
    parts: NDArray[np.int64]  # a row for each: address, stride, bytes a page
    pages: NDArray[np.int64] | None
    gpu: int | None = None
    # A row for each native HeadSlice, if the pages' layout is not that of their blocks.
    slices: NDArray[np.int64] | None = None


class Pages:
    """Blocks that lie in pieces in the caller's own pages, such as one piece a layer.

    The first axis of each part counts pages. Block i is `part[index[i]]` of each part in turn.
    """

    def __init__(self, parts: Sequence[Any], index: ArrayLike | None = None) -> None:
        if not 1 <= len(parts) <= MAX_PARTS:
            raise UsageError(f"a block has between 1 and {MAX_PARTS} parts, not {len(parts)}")
        self._gpu, *elsewhere = set(map(gpu_of, parts))
        if elsewhere:
            raise UsageError("the parts must all be in host memory, or all on one GPU")
        on_gpu = self._gpu is not None
        self._arrays = arrays = [(_gpu_pages if on_gpu else _host_pages)(p) for p in parts]
        if on_gpu:
            rows = [(t.data_ptr(), t.stride(0) * t.itemsize, t[:1].nbytes) for t in arrays]
        else:
            rows = [(a.ctypes.data, a.strides[0], a[:1].nbytes) for a in arrays]
        self._parts = np.array(rows, np.int64)
        self._pages = min(len(array) for array in arrays)
        self._block_bytes = int(self._parts[:, 2].sum())
        # Pages that overlap, as in a broadcast array, cannot each hold a block.
        self._writable = all(
            (on_gpu or array.flags.writeable) and (len(array) < 2 or abs(stride) >= size)
            for array, (_, stride, size) in zip(arrays, rows, strict=True)
        )
        self._index = None if index is None else self._checked(index)

    def select(self, index: ArrayLike) -> "Pages":
        """The same parts with another index; cheaper than describing them again."""
        selection = copy.copy(self)
        selection._index = self._checked(index)
        return selection

    def _checked(self, index: ArrayLike) -> NDArray[np.int64]:
        return as_integers(index, "page numbers", 0, self._pages - 1)

    def _place(self, blocks: int, block_bytes: int, writing: bool) -> Placement:
        available = self._pages if self._index is None else len(self._index)
        if available < blocks:
            raise UsageError(f"{blocks} blocks need as many pages, but there are {available}")
        if blocks and self._block_bytes != block_bytes:
            raise UsageError(f"the parts add up to {self._block_bytes} bytes, not {block_bytes}")
        index = None if self._index is None else self._index[:blocks]
        if writing and not self._writable:
            raise UsageError("a get needs pages that are writable and do not overlap")
        if writing and index is not None and len(set(index.tolist())) < blocks:
            raise UsageError("a get names the same page twice")
        return Placement(self._arrays, self._parts, index, self._gpu)


_NOT_PAGES = "each part needs a first axis of pages, each contiguous in memory"


def _host_pages(part: Any) -> Any:
    array = as_array(part)
    if not (array.ndim and array[:1].flags.c_contiguous):
        raise UsageError(_NOT_PAGES)
    return array


def _gpu_pages(part: Any) -> Any:
    if not (part.ndim and part[:1].is_contiguous()):
        raise UsageError(_NOT_PAGES)
    return part.detach()


def place(buffer: Any, blocks: int, block_bytes: int, last_size: int, writing: bool) -> Placement:
    if isinstance(buffer, Pages):
        return buffer._place(blocks, block_bytes, writing)
    if (gpu := gpu_of(buffer)) is not None:
        if not buffer.is_contiguous() or buffer.nbytes < blocks * block_bytes:
            raise UsageError(f"{blocks} blocks need {blocks * block_bytes} contiguous bytes")
        parts = np.array([(buffer.data_ptr(), block_bytes, block_bytes)], np.int64)
        return Placement([buffer.detach()], parts, None, gpu)
    array = as_contiguous(buffer)
    needed = (blocks - 1) * block_bytes + last_size if blocks else 0
    if array.nbytes < needed:
        raise UsageError(f"the buffer has {array.nbytes} bytes, but {blocks} blocks need {needed}")
    if writing and blocks and not array.flags.writeable:
        raise UsageError("a get needs a writable buffer")
    parts = np.array([(array.ctypes.data, block_bytes, block_bytes)], np.int64)
    return Placement(array, parts, None)


def as_contiguous(buffer: Any) -> NDArray[Any]:
    array = as_array(buffer)
    if not array.flags.c_contiguous:
        raise UsageError("the buffer must be contiguous; describe other layouts with ctxmem.Pages")
    return array


def as_array(memory: Any) -> NDArray[Any]:
    """A view of the same memory, never a copy."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(memory, torch.Tensor):
        if memory.device.type != "cpu":
            raise UsageError(f"tensors must be on the CPU or a CUDA device, not on {memory.device}")
        # NumPy lacks bfloat16 and fp8.
        same_size = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        memory = memory.detach().view(same_size.get(memory.element_size(), memory.dtype)).numpy()
    try:
        array = memory if isinstance(memory, np.ndarray) else np.asarray(memoryview(memory))
    except TypeError:
        raise UsageError(f"a {type(memory).__name__} is not a buffer") from None
    if array.dtype.hasobject:
        raise UsageError("an array of Python objects is not a buffer")
    return array


class Allocation:
    """Memory that a node can reach. It is freed with the last array that views it."""

    def __init__(self, size: int) -> None:
        self.memory = _native.Memory(max(1, size))
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.memory.address, False),
        }


class Registration:
    """Holds the caller's array: a NIC would go on using its pages after they were freed."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.memory = _native.Memory(array.ctypes.data, array.nbytes)
        self._array = array

    def __del__(self) -> None:
        del self.memory  # before the array
