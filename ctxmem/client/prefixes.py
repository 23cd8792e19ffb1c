"""A router's question: how much of a prompt is stored, and where."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from numpy.typing import ArrayLike

from ctxmem import _native
from ctxmem.errors import UsageError
from ctxmem.types.arguments import Keys, as_keys, as_text
from ctxmem.types.identity import Identity
from ctxmem.types.keys import chain_keys, salt_digest
from ctxmem.types.portable_keys import PortableChain

TIERS = ("dram", "peer", "flash", "object")  # in the order of the native LookupOutcome

_FRESH_SECONDS = 5.0  # for a model's list of namespaces
_MAX_MODELS = 1024
_MAX_SEARCHES = 8  # for one prompt: a model may be served in several ways at once

ListSpaces = Callable[[str, str, float | None], list[bytes]]
Search = Callable[[bytes, Keys, bool, float | None], tuple[int, dict[bytes, list[int]]]]


@dataclass(frozen=True)
class Prefix:
    """The stored start of a prompt."""

    tokens: int
    # The prefix's tokens that each node has, by their fastest tier. The first node has the most.
    holders: dict[str, dict[str, int]]


class _Space(NamedTuple):
    encoded: bytes
    block_tokens: int
    has_page_hashes: bool  # whether its keys are SGLang's, as portable ones are too
    is_primary: bool  # among an engine's shards and groups, which are stored and lost together

    @classmethod
    def decode(cls, encoded: bytes) -> "_Space":
        identity = Identity.decode(encoded)
        return cls(
            encoded,
            identity.block_tokens,
            identity.layout.startswith(("sglang/", "portable/")),
            _native.is_primary(encoded),
        )

    def keys(self, token_ids: ArrayLike, salt: str) -> Keys:
        if self.has_page_hashes:
            return PortableChain(self.block_tokens, salt).extend(token_ids)
        return chain_keys(token_ids, self.block_tokens, salt_digest(salt), None)


class PrefixFinder:
    """Thread-safe. `tenant` is what follows a namespace inside a node, and empty for a client."""

    def __init__(self, list_spaces: ListSpaces, search: Search) -> None:
        self._list_spaces, self._search = list_spaces, search
        self._known: dict[tuple[str, str], tuple[float, list[_Space]]] = {}

    def find(
        self,
        model: str,
        token_ids: ArrayLike | None,
        keys: ArrayLike | None,
        salt: str,
        prefetch: bool,
        deadline: float | None = None,
        tenant: str = "",
    ) -> Prefix:
        if (token_ids is None) == (keys is None):
            raise UsageError("give either token_ids or keys")
        if salt and keys is not None:
            raise UsageError("keys have their salt in them already")
        if not as_text(model, "model"):
            raise UsageError("model must not be empty")
        given = None if keys is None else as_keys(keys)
        give_up = None if deadline is None else time.monotonic() + deadline
        derived: dict[tuple[int, bool], Keys] = {}

        def search(space: _Space) -> Prefix:
            scheme, chain = (space.block_tokens, space.has_page_hashes), given
            if chain is None and token_ids is not None:
                if scheme not in derived:
                    derived[scheme] = space.keys(token_ids, salt)
                chain = derived[scheme]
            if chain is None or not len(chain):
                return Prefix(0, {})
            left = None if give_up is None else max(0.0, give_up - time.monotonic())
            found = self._search(space.encoded + tenant.encode(), chain, prefetch, left)
            return _prefix_of(*found, space.block_tokens)

        spaces = self._spaces(model, tenant, deadline)
        firsts = ([space for space in spaces if space.is_primary] or spaces)[:_MAX_SEARCHES]
        best = max(map(search, firsts), key=lambda prefix: prefix.tokens, default=Prefix(0, {}))
        for space in spaces if prefetch and best.tokens else ():
            if space not in firsts:
                search(space)
        return best

    def _spaces(self, model: str, tenant: str, deadline: float | None) -> list[_Space]:
        listed_at, spaces = self._known.get((model, tenant), (0.0, []))
        if not spaces or time.monotonic() > listed_at + _FRESH_SECONDS:
            listed = map(_Space.decode, self._list_spaces(model, tenant, deadline))
            spaces = [space for space in listed if space.block_tokens]
            if len(self._known) >= _MAX_MODELS:
                self._known.clear()
            self._known[model, tenant] = time.monotonic(), spaces
        return spaces


def _prefix_of(blocks: int, by_node: dict[bytes, list[int]], block_tokens: int) -> Prefix:
    holders = {
        node.decode(errors="replace"): {
            tier: count * block_tokens for tier, count in zip(TIERS, counts, strict=True) if count
        }
        for node, counts in sorted(by_node.items(), key=lambda item: -sum(item[1]))
    }
    return Prefix(blocks * block_tokens, holders)
