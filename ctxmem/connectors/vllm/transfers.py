"""A worker's gets and puts. Any error in one is reported as failed blocks, and never raised."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import ctxmem
from ctxmem.connectors.portable import pieces
from ctxmem.connectors.vllm.messages import Blocks
from ctxmem.logs import limited

log = limited("ctxmem.requests")

Submit = Callable[[], pieces.Transfer]


class Transfer:
    """One get or put. If `submit` is None, all of its blocks count as failed."""

    def __init__(self, blocks: Blocks, submit: Submit | None) -> None:
        self.blocks = blocks
        self._pending = None
        try:
            self._pending = submit() if submit else None
        except ctxmem.Error as error:
            _log_failure(error)

    def done(self) -> bool:
        return self._pending is None or self._pending.done()

    def cancel(self) -> None:
        if self._pending is not None:
            self._pending.cancel()

    def failures(self) -> NDArray[np.intp]:
        """Waits, and returns the indices of the blocks that did not move."""
        try:
            if self._pending is not None:
                return np.flatnonzero(self._pending.result().status)
        except ctxmem.Error as error:
            self._pending = None
            _log_failure(error)
        return np.arange(len(self.blocks.pages))


def _log_failure(error: Exception) -> None:
    log.error("cannot move KV blocks: %s", error)
