"""Pins the arenas of the nodes on this host, so that a GPU can read blocks where they lie."""

import atexit
import logging
import threading

from ctxmem import _native
from ctxmem.client.gpu import cuda

log = logging.getLogger("ctxmem")

# The driver holds a lock while it pins, for which the engine's launches wait. So the pieces are
# small, and there is a pause after each.
PIECE_BYTES = 64 << 20
_PAUSE_SECONDS = 0.002
_IDLE_SECONDS = 0.5


class _Pinned:
    def __init__(self, arena: _native.MappedArena) -> None:
        self.arena = arena
        self.pieces: list[int] = []
        self.growing = True

    def pin_next(self) -> None:
        arena = self.arena
        start, size = arena.pinned_bytes, min(PIECE_BYTES, arena.size - arena.pinned_bytes)
        try:
            cuda.pin(arena.address + start, size, read_only=True)
        except RuntimeError as error:
            self.growing = False
            log.warning("cannot pin all of the node's arena, so gets take two copies: %s", error)
            return
        self.pieces.append(arena.address + start)
        arena.pinned_bytes = start + size
        self.growing = arena.pinned_bytes < arena.size

    def unpin(self) -> None:
        try:
            while self.pieces:
                cuda.unpin(self.pieces.pop())
        except RuntimeError as error:
            log.warning("cannot unpin a node's arena: %s", error)


class ArenaPinner:
    """Works in the background, since a large arena takes minutes. Until then, gets are staged."""

    def __init__(self, native: _native.Client, gpu: int) -> None:
        self._native, self._gpu = native, gpu
        self._closing, self._wanted = False, threading.Event()
        self._thread = threading.Thread(target=self._run, name="ctxmem-pin", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def look_now(self) -> None:
        self._wanted.set()

    def close(self) -> None:
        """No call may be running."""
        atexit.unregister(self.close)
        self._closing = True
        self._wanted.set()
        self._thread.join()

    def _run(self) -> None:
        cuda.enter_thread(self._gpu)
        known: dict[int, _Pinned] = {}
        while not self._closing:
            self._wanted.clear()
            self._follow(known)
            if growing := [pinned for pinned in known.values() if pinned.growing]:
                growing[0].pin_next()
            self._wanted.wait(_PAUSE_SECONDS if growing else _IDLE_SECONDS)
        for pinned in known.values():
            pinned.arena.pinned_bytes = 0
            pinned.unpin()

    def _follow(self, known: dict[int, _Pinned]) -> None:
        """Takes up new arenas. That of a lost node is let go once no connection has it."""
        current = {arena.address: arena for arena in self._native.mapped_arenas()}
        for address in current.keys() - known.keys():
            known[address] = _Pinned(current[address])
        for address in known.keys() - current.keys():
            if known[address].arena.abandoned():
                known[address].arena.pinned_bytes = 0
                known.pop(address).unpin()
