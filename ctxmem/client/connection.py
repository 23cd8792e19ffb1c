"""The Python side of one native client: its lifetime, its log and its background calls."""

import logging
import os
import threading
from collections.abc import Callable
from typing import TypeVar

from ctxmem import _native
from ctxmem._native import Call
from ctxmem.client.gpu.transfers import GpuTransfers
from ctxmem.client.memory import Placement
from ctxmem.client.results import Pending
from ctxmem.errors import UsageError

T = TypeVar("T")

log = logging.getLogger("ctxmem")


class Connection:
    def __init__(self, native: _native.Client) -> None:
        self._native: _native.Client | None = native
        # The submitted calls are kept by process and thread, so that no lock is needed and a forked
        # child sees none of its parent's.
        self._submitted: dict[tuple[int, int], list[Call]] = {}
        self._gpu = GpuTransfers(native)

    @property
    def native(self) -> _native.Client:
        if self._native is None:
            raise UsageError("the client is closed")
        return self._native

    @property
    def gpu(self) -> GpuTransfers:
        if self._native is None:
            raise UsageError("the client is closed")
        return self._gpu

    def relay_log(self) -> None:
        native = self._native
        for level, text in native.take_log() if native else ():
            log.log(level, "%s", text.decode(errors="replace"))

    def started(
        self, call: Call, at: Placement, is_get: bool, deadline: float | None, wait: bool
    ) -> Call:
        """The native client has started a call on host memory, but only made one on a GPU's."""
        if at.gpu is not None:
            self.gpu.start(call, at.owner, is_get, deadline is not None)
            if wait:
                call.wait(None)
        self.relay_log()
        return call

    def pending(self, call: Call, finish: Callable[[Call], T]) -> Pending[T]:
        """Keeps the call running even if the caller drops what this returns."""
        calls = self._submitted.setdefault((os.getpid(), threading.get_ident()), [])
        while calls and calls[0].wait(0.0):
            del calls[0]
        calls.append(call)
        self.relay_log()
        return Pending(call, finish)

    def close(self) -> None:
        self._gpu.close()
        self.relay_log()
        native, self._native = self._native, None
        if native is not None:
            native.close()
        self._submitted.clear()
