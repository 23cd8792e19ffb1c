"""Which weights an engine's keys stand for, once they are no longer those that it started with."""

import logging
import secrets
from collections.abc import Callable, Sequence

from ctxmem.connectors.vllm.identity import digest
from ctxmem.connectors.vllm.messages import Weights

log = logging.getLogger("ctxmem")


class Epoch:
    """`name` goes into every key. It is empty for the weights that the namespace names.

    It is None while vLLM's pages may hold KV of earlier weights, and nothing is then cached.
    """

    def __init__(self, loaded_alike: bool, on_change: Callable[[], None]) -> None:
        self.name: str | None = ""
        self.pages_are_empty = True  # nothing has been computed or loaded since the last reset
        self._on_change = on_change
        self._version: str | None = None  # the operator's name for the weights
        self._version_is_new = False
        if not loaded_alike:
            self.name = _private("the ranks cannot tell that they have loaded the same weights")

    def suspend(self) -> None:
        if self.name is not None:
            log.warning("the weights have changed: ctxmem is off until the connector is reset")
            self._switch(None)

    def make_private(self) -> None:
        self._switch(_private("the weights have changed"))

    def set_version(self, version: str) -> None:
        self._version, self._version_is_new = version, True

    def review(self, ranks: Sequence[Weights]) -> None:
        """Decides the name from what each rank says of its weights."""
        changed = any(rank.changed for rank in ranks)
        if changed and not self._version_is_new:
            self._version = None
        self._version_is_new = False
        if changed or self.name is None:
            if not self.pages_are_empty:
                return self.suspend()
            if self._version is None:
                return self.make_private()
        elif not self.name or self._version is None:
            return
        # The checksums keep apart two jobs that both call their weights "step-1".
        name = digest([self._version, [rank.checksum for rank in ranks]])
        if name != self.name:
            log.info("ctxmem shares the blocks of the weights %r from now on", self._version)
            self._switch(name)

    def _switch(self, name: str | None) -> None:
        self.name = name
        self._on_change()


def _private(reason: str) -> str:
    log.warning(
        "%s: this engine's blocks are its own until its weights are given a version", reason
    )
    return secrets.token_hex(16)
