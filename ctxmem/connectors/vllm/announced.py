"""Tracks the blocks announced to routers, and polls the node to learn which it has dropped."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from ctxmem.errors import Error
from ctxmem.types.arguments import Keys
from ctxmem.types.keys import split_keys

log = logging.getLogger("ctxmem")

Name = TypeVar("Name")
Exists = Callable[[Keys], NDArray[np.bool_]]

CAPACITY = 1 << 18
SWEEP_BLOCKS = 4096
SWEEP_PAUSE = 0.5


class AnnouncedBlocks(Generic[Name]):
    """Maps keys to the names that routers know them by. No method waits for the node.

    `exists` runs on a thread of its own. It may block, and must not count as a use of the blocks.
    """

    def __init__(self, exists: Exists, capacity: int = CAPACITY) -> None:
        self._exists, self._capacity = exists, capacity
        self._lock = threading.Lock()
        self._names: OrderedDict[bytes, Name] = OrderedDict()
        self._lost: dict[bytes, Name] = {}
        self._polling: set[bytes] = set()  # keys being polled, unless added again since
        self._closed = threading.Event()
        threading.Thread(target=self._sweep, name="ctxmem-sweep", daemon=True).start()

    def add(self, keys: Keys, names: Sequence[Name]) -> list[int]:
        """Records consecutive blocks that the node has. Returns the indices of the new ones."""
        added, flat = [], keys.tobytes()
        with self._lock:
            # Insert in reverse, so that at capacity a chain's tail is dropped before its head.
            for index in reversed(range(len(keys))):
                key = flat[16 * index : 16 * index + 16]
                self._polling.discard(key)
                if key in self._names:
                    self._names.move_to_end(key)
                else:
                    self._lost.pop(key, None)
                    self._names[key] = names[index]
                    added.append(index)
            while len(self._names) > self._capacity:
                self._drop([next(iter(self._names))])
        return added[::-1]

    def drop(self, keys: Keys | None = None) -> None:
        """Marks these blocks as lost, or all blocks if `keys` is None."""
        with self._lock:
            self._drop(list(self._names) if keys is None else map(bytes, keys))

    def take_lost(self) -> list[Name]:
        with self._lock:
            lost, self._lost = self._lost, {}
        return list(lost.values())

    def close(self) -> None:
        self._closed.set()

    def _drop(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if key in self._names:
                self._lost[key] = self._names.pop(key)

    def _sweep(self) -> None:
        unpolled: list[bytes] = []
        while not self._closed.wait(SWEEP_PAUSE):
            with self._lock:
                unpolled = unpolled or list(self._names)
                batch, unpolled = unpolled[:SWEEP_BLOCKS], unpolled[SWEEP_BLOCKS:]
                self._polling = set(batch)
            if not batch:
                continue
            keys = split_keys(b"".join(batch))
            try:
                missing = keys[~self._exists(keys)]
            except Error as error:  # the client has been closed
                log.debug("no longer watching for evictions: %s", error)
                return
            with self._lock:
                self._drop(self._polling.intersection(map(bytes, missing)))
