"""Moves blocks between a node and GPU memory that no NIC reaches, through two pinned slots."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from ctxmem import _native
from ctxmem.client.cuda import Event, Gpu
from ctxmem.client.memory import Placement, Registration, Transfer, place

SLOT_BYTES = 32 << 20

# Transfers some of the blocks between the node and host memory. Returns False to stop.
Move = Callable[[slice, Placement], bool]


class _Slot:
    def __init__(self, gpu: Gpu, size: int) -> None:
        self.host = gpu.pinned(size)
        # The slot must not be memory from `alloc`, since a timeout over shared memory remaps those
        # pages, and the GPU would go on using the old ones.
        self.registration = Registration(self.host.numpy())
        self.copied: Event | None = None

    def settle(self) -> None:
        if self.copied is not None:
            self.copied.synchronize()


class Ring:
    """While the GPU copies one slot, the node moves the other. For one thread."""

    def __init__(self, gpu: Gpu, announce: Callable[[_native.Memory], None]) -> None:
        self._gpu, self._announce = gpu, announce
        self._stream = gpu.new_stream()
        self._slots: list[_Slot] = []

    def run(self, transfer: Transfer, move: Move) -> None:
        """Whatever happens, the GPU has finished its copies when this returns."""
        parts, index = transfer.placement.owner, transfer.placement.pages
        block_bytes = sum(part.shape[1] for part in parts)
        if not self._slots or len(self._slots[0].host) < block_bytes:
            self._slots = [_Slot(self._gpu, max(SLOT_BYTES, block_bytes)) for _ in range(2)]
            for slot in self._slots:
                self._announce(slot.registration.memory)
        pages = range(transfer.blocks) if index is None else index.tolist()

        def copy(how: Callable[..., None], blocks: slice, slot: _Slot) -> None:
            rows = slot.host[: len(pages[blocks]) * block_bytes].view(-1, block_bytes)
            slot.copied = self._stream.enqueue(functools.partial(how, parts, pages[blocks], rows))

        def exchange(blocks: slice, slot: _Slot) -> bool:
            slot.settle()
            count = blocks.stop - blocks.start
            return move(blocks, place(slot.host, count, block_bytes, block_bytes, transfer.writing))

        windows = list(self._windows(transfer.blocks, block_bytes))
        try:
            if transfer.writing:
                for window in windows:
                    going = exchange(*window)
                    copy(_scatter, *window)
                    if not going:
                        break
            else:
                copy(_gather, *windows[0])
                for number, window in enumerate(windows, 1):
                    if number < len(windows):
                        copy(_gather, *windows[number])
                    if not exchange(*window):
                        break
        finally:
            for slot in self._slots:
                slot.settle()

    def _windows(self, blocks: int, block_bytes: int) -> Iterator[tuple[slice, _Slot]]:
        step = len(self._slots[0].host) // block_bytes
        for number, first in enumerate(range(0, blocks, step)):
            yield slice(first, min(first + step, blocks)), self._slots[number % 2]


# One DMA for the slot and one kernel for each part: a copy for each page would be launch-bound.
def _scatter(parts: list[Any], pages: list[int], rows: Any) -> None:
    index = _index(parts[0], pages)
    arrived = rows.to(parts[0].device, non_blocking=True)
    for part, columns in zip(parts, arrived.split([p.shape[1] for p in parts], 1), strict=True):
        part.index_copy_(0, index, columns)


def _gather(parts: list[Any], pages: list[int], rows: Any) -> None:
    import torch

    index = _index(parts[0], pages)
    rows.copy_(torch.cat([part.index_select(0, index) for part in parts], 1), non_blocking=True)


def _index(beside: Any, pages: list[int]) -> Any:
    import torch

    return torch.tensor(pages, device="cpu").to(beside.device, non_blocking=True)
