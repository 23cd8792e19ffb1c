"""Tells whether a worker's pages hold what the scheduler takes them to hold."""

import sys


class Steps:
    """A step that raises leaves pages unwritten, and saving those would poison every engine.

    vLLM asks for that step's saves all the same, from a `finally`, and may run the next step
    before the engine stops.
    """

    def __init__(self) -> None:
        self._intact = True
        self._current = self._ended = -1
        self._handled_before: BaseException | None = None

    def begin(self, number: int) -> None:
        self._intact &= number == self._ended + 1
        self._current, self._handled_before = number, sys.exc_info()[1]

    def end(self) -> None:
        if self.intact():
            self._ended = self._current

    def intact(self) -> bool:
        """Once false, it stays so."""
        self._intact &= sys.exc_info()[1] in (None, self._handled_before)
        return self._intact
