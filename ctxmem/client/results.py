"""What calls return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from ctxmem._native import Call
from ctxmem.errors import UsageError
from ctxmem.types.arguments import as_deadline
from ctxmem.types.status import Status

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Result:
    """For each block of a get or put: its `Status`, and its bytes (0 unless it is ok)."""

    status: NDArray[np.uint8]
    sizes: NDArray[np.uint32]

    @property
    def ok(self) -> NDArray[np.bool_]:
        return np.logical_not(self.status)


class Pending(Generic[T]):
    """A call that runs in the background. Leave its buffer alone until it is done."""

    def __init__(self, call: Call, finish: Callable[[Call], T]) -> None:
        self._call, self._finish = call, finish

    def done(self) -> bool:
        return self._call.wait(0.0)

    def result(self, timeout: float | None = None) -> T:
        """Waits for the call. A TimeoutError leaves it running."""
        if not self._call.wait(as_deadline(timeout)):
            raise TimeoutError("the call is still running")
        return self._finish(self._call)

    def cancel(self) -> None:
        """Starts no more of its blocks. Those under way finish first."""
        self._call.cancel()


def prefix_of(call: Call) -> int:
    return call.statuses().count(Status.OK)


def presence_of(call: Call) -> NDArray[np.bool_]:
    return result_of(call).ok


def result_of(call: Call) -> Result:
    statuses = call.statuses()
    if Status.TOO_LARGE in statuses:
        raise UsageError("a block is larger than the node's memory: start it with a larger --dram")
    return Result(np.frombuffer(statuses, np.uint8), np.frombuffer(call.sizes(), np.uint32))
