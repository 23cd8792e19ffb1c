"""Pages in host memory whose layout is not that of a portable block."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

import ctxmem
from ctxmem import Status, _native
from ctxmem.types.arguments import Keys, as_integers

# A window is small enough to stay in the CPU's cache between its two copies.
_WINDOW_BYTES = 2 << 20
# After one of these, each further window would wait just as long and then fail too.
_HOPELESS = [Status.UNAVAILABLE, Status.DEADLINE, Status.BUSY]


class _Staging(threading.local):
    memory = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if len(self.memory) < size:
            self.memory = np.empty(size, np.uint8)
        return self.memory[:size]


_staging = _Staging()


class RepackedPages:
    """`rows` has each head's keys and values in a block's order, as (page, token, element)."""

    def __init__(self, rows: list[list[torch.Tensor]]) -> None:
        self._rows = rows  # they keep the memory alive
        first, slices, offset = rows[0][0], [], 0
        self._page_count, self._tokens, _ = first.shape
        self._element_bytes = size = first.element_size()
        for row in rows:
            token_bytes, at = sum(tensor.shape[2] for tensor in row) * size, offset
            for tensor in row:
                _check(tensor, first)
                strides = (stride * size for stride in tensor.stride())
                slices.append((tensor.data_ptr(), *strides, tensor.shape[2], at, token_bytes))
                at += tensor.shape[2] * size
            offset += self._tokens * token_bytes
        self._slices, self._block_bytes = np.array(slices, np.int64), offset

    def get(
        self, cache: ctxmem.Namespace, keys: Keys, pages: ArrayLike, cancelled: threading.Event
    ) -> ctxmem.Result:
        def move(window: slice, numbers: NDArray[np.int64], blocks: Any) -> ctxmem.Result:
            result = cache.get(keys[window], blocks)
            # A block that has failed leaves earlier bytes in the window, which may be another's.
            blocks.reshape(len(numbers), -1)[~result.ok] = 0
            self._repack(numbers, blocks, into_pages=True)
            return result

        return self._in_windows(len(keys), pages, move, cancelled)

    def put(
        self,
        cache: ctxmem.Namespace,
        keys: Keys,
        pages: ArrayLike,
        options: dict[str, Any],
        cancelled: threading.Event,
    ) -> ctxmem.Result:
        def move(window: slice, numbers: NDArray[np.int64], blocks: Any) -> ctxmem.Result:
            self._repack(numbers, blocks, into_pages=False)
            follows = window.start and options.get("chain", True)
            parent = {"parent": keys[window.start - 1]} if follows else {}
            return cache.put(keys[window], blocks, **options | parent)

        return self._in_windows(len(keys), pages, move, cancelled)

    def _in_windows(
        self,
        count: int,
        pages: ArrayLike,
        move: Callable[[slice, NDArray[np.int64], NDArray[np.uint8]], ctxmem.Result],
        cancelled: threading.Event,
    ) -> ctxmem.Result:
        numbers = as_integers(pages, "page numbers", 0, self._page_count - 1)
        whole = ctxmem.Result(
            np.full(count, Status.CANCELLED, np.uint8), np.zeros(count, np.uint32)
        )
        step = max(1, _WINDOW_BYTES // self._block_bytes)
        for start in range(0, count, step):
            if cancelled.is_set():
                break
            window = slice(start, min(count, start + step))
            blocks = _staging.take((window.stop - start) * self._block_bytes)
            result = move(window, np.ascontiguousarray(numbers[window]), blocks)
            whole.status[window], whole.sizes[window] = result.status, result.sizes
            if result.status[-1] in _HOPELESS:
                whole.status[window.stop :] = result.status[-1]
                break
        return whole

    def _repack(
        self, pages: NDArray[np.int64], blocks: NDArray[np.uint8], into_pages: bool
    ) -> None:
        shape = self._block_bytes, self._tokens, self._element_bytes
        _native.repack(self._slices, pages, blocks, *shape, into_pages)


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
