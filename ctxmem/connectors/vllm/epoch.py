"""Which weights an engine's keys stand for, once they are no longer those that it started with."""

import logging
import secrets
from collections.abc import Callable, Mapping, Sequence

from ctxmem.connectors.vllm.identity import digest
from ctxmem.connectors.vllm.messages import Handshake, WeightStatus

log = logging.getLogger("ctxmem")


# In a prefill engine's kv_transfer_params: which weights have computed the KV that it hands over.
STAMP_PARAM = "ctxmem_weights"


class Epoch:
    """With `caches_meanwhile`, an engine that is suspended stores blocks for its own use."""

    def __init__(
        self,
        handshakes: Sequence[Handshake],
        on_change: Callable[[], None],
        caches_meanwhile: bool = False,
    ) -> None:
        self.pages_are_empty = True  # nothing has been computed or loaded since the last reset
        self.review_is_due = False
        self._on_change = on_change
        self._name: str | None = ""  # None: the weights have changed, and have no name yet
        self._is_suspended = False  # vLLM's pages may hold KV of other weights
        self._caches_meanwhile = caches_meanwhile
        self._name_meanwhile: str | None = None
        self._version: str | None = None  # the operator's name for the weights
        self._version_is_new = False
        self._reviews = 0
        engines = [identity.engine for each in handshakes for identity in each.identities.values()]
        self._weights = engines[0].weights
        if len({(engine.weights, engine.draft) for engine in engines}) > 1:
            self._name = _private("the ranks cannot tell that they have loaded the same weights")
        self._first_name = self._name

    @property
    def name(self) -> str | None:
        """It goes into every key, and is empty for the weights that the namespace names.

        While it is None, nothing is cached.
        """
        return self._name_meanwhile if self._is_suspended else self._name

    def stamp(self) -> str:
        return digest([self._weights, secrets.token_hex() if self.name is None else self.name])

    def check_handover(self, params: Mapping[str, object]) -> None:
        """Another connector is about to load KV from a prefill engine that gave these params."""
        if not self._is_suspended and params.get(STAMP_PARAM) != self.stamp():
            self._suspend("a prefill engine with other weights, or without ctxmem, has sent KV")
        self.pages_are_empty = False

    def note_update(self, reviews: int) -> None:
        """A worker has updated its weights after that many reviews. A later review knows more."""
        if reviews >= self._reviews:
            self._suspend("the weights have changed")

    def set_version(self, version: str) -> None:
        self._version, self._version_is_new = version, True

    def review(self, ranks: Sequence[WeightStatus]) -> None:
        """Decides the name from what each rank says of its weights."""
        self._reviews += 1
        before = self.name
        if any(rank.changed for rank in ranks):
            self._name, self._version = None, self._version if self._version_is_new else None
        self._version_is_new = False
        if self.pages_are_empty:
            self._is_suspended = False
        elif any(rank.changed or rank.updated for rank in ranks):
            self._suspend("the weights have changed")
        if self._is_suspended:
            return
        if all(rank.original for rank in ranks):
            self._name = self._first_name
        elif self._version is not None:
            # The checksums keep apart two jobs that both call their weights "step-1".
            self._name = digest([self._version, [rank.checksum for rank in ranks]])
            if self._name != before:
                log.info("ctxmem shares the blocks of the weights %r from now on", self._version)
        elif self._name is None:
            self._name = _private("the weights have changed")
        if self.name != before:
            self._on_change()

    def _suspend(self, reason: str) -> None:
        if not self._is_suspended:
            log.warning("%s: ctxmem shares no blocks until the connector is reset", reason)
        self._is_suspended = True
        self._name_meanwhile = secrets.token_hex(16) if self._caches_meanwhile else None
        self._on_change()


def _private(reason: str) -> str:
    log.warning("%s: this engine's blocks are its own until its weights have a version", reason)
    return secrets.token_hex(16)
