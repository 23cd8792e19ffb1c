"""Tracks whether every step has completed, so that a worker's pages are safe to save."""

import sys


class Steps:
    """A step that raises leaves pages unwritten, and saving those would corrupt other engines.

    vLLM still asks for that step's saves, from a `finally`, and may run the next step before the
    engine stops.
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
        """Returns whether no step has raised or been skipped. Once false, it stays false."""
        self._intact &= sys.exc_info()[1] in (None, self._handled_before)
        return self._intact
