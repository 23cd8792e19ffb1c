"""SGLang's host pools, described as `ctxmem.Pages`."""

from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

import ctxmem

# The pool classes whose pages are known to hold all of their state, mapped to whether every
# tensor-parallel rank holds the same bytes. Subclasses are not accepted, since they add state such
# as scales.
_REPLICATED = {
    "MHATokenToKVPoolHost": False,
    "AsymmetricMHATokenToKVPoolHost": False,
    "MHATokenToKOnlyPoolHost": False,
    "MambaPoolHost": False,
    "MLATokenToKVPoolHost": True,
    "DSAIndexerPoolHost": True,
}
_EXTENTS = ("start_layer", "end_layer", "head_num", "head_dim")
_MLA_SPLIT_BUFFERS = ("k_buffer", "v_buffer", "index_k_buffer", "index_k_scale_buffer")


class HostPool:
    """One of the engine's pools. Raises UsageError for a pool that cannot be restored exactly."""

    def __init__(self, pool: Any) -> None:
        kind = type(pool).__name__
        if kind not in _REPLICATED:
            raise ctxmem.UsageError(f"ctxmem cannot store the pages of a {kind}")
        self.replicated = _REPLICATED[kind]
        self.recurrent = kind == "MambaPoolHost"
        # Under decode context parallelism, a rank holds its share of each page's tokens.
        self.dcp_size: int = getattr(pool, "dcp_size", 1)
        self.page_size: int = pool.page_size * self.dcp_size
        tensors = _tensors(pool)
        self.buffers = [tensor.view(torch.uint8).view(-1).numpy() for tensor in tensors]
        try:
            parts = _parts(pool, self.page_size, self.buffers)
        except (NotImplementedError, ValueError) as error:
            raise ctxmem.UsageError(f"ctxmem cannot store this {kind}: {error}") from None
        self.pages = ctxmem.Pages(parts)
        self.page_bytes = sum(part.shape[1] for part in parts)
        self.dtype = str(pool.dtype).removeprefix("torch.")
        self.layout: str = pool.layout
        self.geometry = {
            "kind": kind,
            "format": pool.storage_format_tag,
            "extents": [getattr(pool, name, None) for name in _EXTENTS],
            "dtypes": [str(tensor.dtype) for tensor in tensors],
            "parts": [part.shape[1] for part in parts],
        }

    def page_numbers(self, host_indices: torch.Tensor, count: int) -> NDArray[np.int64]:
        """`host_indices` has a slot for each token of `count` pages."""
        slots = host_indices.cpu().numpy()
        numbers: NDArray[np.int64] = slots[:: self.page_size] // self.page_size
        whole = numbers[:, None] * self.page_size + np.arange(self.page_size)
        if len(numbers) != count or not np.array_equal(slots, whole.ravel()):
            raise ctxmem.UsageError(f"{len(slots)} host slots do not make {count} whole pages")
        return numbers


def _tensors(pool: Any) -> list[torch.Tensor]:
    if hasattr(pool, "get_hybrid_pool_buffer"):
        tensors = pool.get_hybrid_pool_buffer()
    elif pool.layout == "page_first_kv_split":
        tensors = [getattr(pool, name) for name in _MLA_SPLIT_BUFFERS]
    else:
        tensors = [pool.kv_buffer]
    return [tensor for tensor in tensors if tensor is not None and tensor.numel()]


def _parts(pool: Any, size: int, buffers: list[NDArray[np.uint8]]) -> list[NDArray[np.uint8]]:
    """Returns strided views of the pool's pages, so that no get or put has to list pointers."""
    if not buffers:
        raise ValueError("it holds no memory")
    count = pool.size // pool.page_size

    def pointers(page: int) -> Any:
        return pool.get_page_buffer_meta(torch.arange(page * size, (page + 1) * size))

    (firsts, lengths), (seconds, _), (lasts, _) = pointers(0), pointers(1), pointers(count - 1)
    parts = []
    for first, second, last, length in zip(firsts, seconds, lasts, lengths, strict=True):
        stride = second - first
        if stride < length or last != first + (count - 1) * stride:
            raise ValueError("its pages are not evenly spaced")
        for buffer in buffers:
            start = buffer.ctypes.data
            if start <= first and last + length <= start + buffer.nbytes:
                parts.append(as_strided(buffer[first - start :], (count, length), (stride, 1)))
                break
        else:
            raise ValueError("its pages lie outside its buffers")
    return parts
