"""Pages in host memory whose layout is not that of a portable block."""

import numpy as np
import torch

import ctxmem
from ctxmem.client.memory import Placement


class ConvertedPages(ctxmem.Pages):
    """The client converts each block as it moves it. It takes only whole blocks."""

    def __init__(self, rows: list[list[torch.Tensor]]) -> None:
        """`rows` has each head's keys and values in a block's order, as (page, token, element)."""
        first, slices, offset = rows[0][0], [], 0
        pages, tokens, _ = first.shape
        size = first.element_size()
        for row in rows:
            token_bytes, at = sum(tensor.shape[2] for tensor in row) * size, offset
            for tensor in row:
                _check(tensor, first)
                strides = (stride * size for stride in tensor.stride())
                shape = tokens, tensor.shape[2], size
                slices.append((tensor.data_ptr(), *strides, *shape, at, token_bytes))
                at += tensor.shape[2] * size
            offset += tokens * token_bytes
        self._slices = np.array(slices, np.int64)
        self._arrays = [tensor for row in rows for tensor in row]
        self._parts = np.array([(0, 0, offset)], np.int64)
        self._pages, self._block_bytes, self._writable = pages, offset, True
        self._gpu = self._index = None

    def _place(self, blocks: int, block_bytes: int, writing: bool) -> Placement:
        return super()._place(blocks, block_bytes, writing)._replace(slices=self._slices)


def _check(tensor: torch.Tensor, first: torch.Tensor) -> None:
    _, tokens, elements = tensor.shape
    transposed = tensor.stride(1) == 1 and tokens % 16 == elements % 16 == 0
    alike = tensor.shape[:2] == first.shape[:2] and tensor.dtype == first.dtype
    usable = tensor.is_cpu and tensor.element_size() in (1, 2, 4)
    if not (alike and usable and (tensor.stride(2) == 1 or transposed)):
        raise ctxmem.UsageError(
            f"ctxmem's portable setting cannot convert {tensor.dtype} pages on {tensor.device} "
            f"with the shape {tuple(tensor.shape)} and the strides {tensor.stride()}"
        )
