"""The calls on blocks."""

import contextlib
from collections import OrderedDict
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import Unpack

from ctxmem._native import Call, LookupKind
from ctxmem.client.connection import Connection
from ctxmem.client.memory import place
from ctxmem.client.results import Pending, Result, prefix_of, presence_of, result_of
from ctxmem.errors import UsageError
from ctxmem.types import arguments, packing
from ctxmem.types.arguments import Keys, as_deadline, as_keys, as_parent, as_span
from ctxmem.types.identity import Identity
from ctxmem.types.keys import Extra, chain_keys, salt_digest

Span = tuple[int, int]

_REMEMBERED_SALTS = 4096


class PutOptions(TypedDict, total=False):
    parent: ArrayLike | bytes | None
    chain: bool
    sizes: ArrayLike | None
    session: str | None
    ttl: float | None
    salt: str | None
    deadline: float | None


class Namespace:
    """The blocks of one model, layout and shard. Made by `Client.namespace`; thread-safe.

    `deadline` bounds a whole call, in seconds. A buffer is contiguous memory in which block i
    lies at `i * block_bytes`, or a `Pages`.
    """

    def __init__(
        self, connection: Connection, identity: Identity, replicas: int, packed: bool
    ) -> None:
        self._connection, self._replicas = connection, replicas
        self._packing = packing.format_of(identity.dtype) if packed else None
        self._identity = identity
        self._space = (packing.packed_identity(identity) if self._packing else identity).encode()
        self.block_bytes = int(identity.block_bytes)
        self.block_tokens = int(identity.block_tokens)
        self._salt_by_first_key: OrderedDict[bytes, str] = OrderedDict()

    def keys(
        self,
        token_ids: ArrayLike,
        salt: str = "",
        parent: ArrayLike | bytes | None = None,
        extra: Extra | None = None,
    ) -> Keys:
        """A key for each full block. `parent` continues a chain, and has its salt in it already.

        `extra` maps a block's number in this call to whatever else shapes it, such as the hash
        of an image.
        """
        start = salt_digest(salt) if parent is None else as_parent(parent).tobytes()
        keys = chain_keys(token_ids, self.block_tokens, start, extra)
        if salt and len(keys):
            self._salt_by_first_key[keys[0].tobytes()] = salt
            if len(self._salt_by_first_key) > _REMEMBERED_SALTS:
                with contextlib.suppress(KeyError):
                    self._salt_by_first_key.popitem(last=False)
        return keys

    def lookup(self, keys: ArrayLike, *, deadline: float | None = None) -> int:
        """How many of the keys, from the first on, are stored."""
        return prefix_of(self._lookup(keys, LookupKind.PREFIX, deadline, wait=True))

    def exists(
        self, keys: ArrayLike, *, peek: bool = False, deadline: float | None = None
    ) -> NDArray[np.bool_]:
        """A `peek` does not count as a use of the blocks."""
        return presence_of(
            self._lookup(keys, LookupKind.PEEK if peek else LookupKind.EACH, deadline, wait=True)
        )

    def get(
        self,
        keys: ArrayLike,
        buffer: Any,
        *,
        span: Span | None = None,
        deadline: float | None = None,
    ) -> Result:
        """Where a block is not ok, its part of the buffer is undefined.

        `span=(start, stop)` reads only those bytes of each block, and packs them in the buffer.
        """
        return result_of(self._get(keys, buffer, span, deadline, wait=True))

    def put(self, keys: ArrayLike, buffer: Any, **options: Unpack[PutOptions]) -> Result:
        """Stores the blocks that the node lacks. docs/client.md describes the options."""
        return result_of(self._put(keys, buffer, wait=True, **options))

    def submit_lookup(self, keys: ArrayLike, *, deadline: float | None = None) -> Pending[int]:
        call = self._lookup(keys, LookupKind.PREFIX, deadline, wait=False)
        return self._connection.pending(call, prefix_of)

    def submit_exists(
        self, keys: ArrayLike, *, peek: bool = False, deadline: float | None = None
    ) -> Pending[NDArray[np.bool_]]:
        call = self._lookup(
            keys, LookupKind.PEEK if peek else LookupKind.EACH, deadline, wait=False
        )
        return self._connection.pending(call, presence_of)

    def submit_get(
        self,
        keys: ArrayLike,
        buffer: Any,
        *,
        span: Span | None = None,
        deadline: float | None = None,
    ) -> Pending[Result]:
        call = self._get(keys, buffer, span, deadline, wait=False)
        return self._connection.pending(call, result_of)

    def submit_put(
        self, keys: ArrayLike, buffer: Any, **options: Unpack[PutOptions]
    ) -> Pending[Result]:
        return self._connection.pending(self._put(keys, buffer, wait=False, **options), result_of)

    def _submit_survey(self, keys: ArrayLike) -> Pending[Result]:
        """For connectors. Like `submit_exists`, but each stored block's size is its lookup outcome.

        The first block that is not stored is BUSY if a put is writing it.
        """
        call = self._lookup(keys, LookupKind.SURVEY, None, wait=False)
        return self._connection.pending(call, result_of)

    def _lookup(
        self, keys: ArrayLike, kind: LookupKind, deadline: float | None, wait: bool
    ) -> Call:
        call = self._connection.native.lookup(
            self._space, as_keys(keys), kind, as_deadline(deadline), wait, self._replicas
        )
        self._connection.relay_log()
        return call

    def _get(
        self, keys: ArrayLike, buffer: Any, span: Span | None, deadline: float | None, wait: bool
    ) -> Call:
        checked = as_keys(keys)
        offset, size = (0, self.block_bytes) if span is None else as_span(span, self.block_bytes)
        placement = place(buffer, len(checked), size, size, writing=True)
        deadline = as_deadline(deadline)
        call = self._connection.native.get(
            self._space,
            checked,
            placement,
            length=size,
            offset=offset,
            packing=self._packing,
            deadline=deadline,
            wait=wait,
        )
        return self._connection.started(call, placement, True, deadline, wait)

    def _put(
        self,
        keys: ArrayLike,
        buffer: Any,
        *,
        wait: bool,
        parent: ArrayLike | bytes | None = None,
        chain: bool = True,
        sizes: ArrayLike | None = None,
        session: str | None = None,
        ttl: float | None = None,
        salt: str | None = None,
        deadline: float | None = None,
    ) -> Call:
        checked, size = as_keys(keys), self.block_bytes
        lengths = None
        if sizes is not None:
            lengths = arguments.as_integers(sizes, "sizes", 1, size).astype(np.uint32)
            if len(lengths) != len(checked):
                raise UsageError(f"there are {len(checked)} keys, but {len(lengths)} sizes")
        if parent is not None and not chain:
            raise UsageError("unrelated keys (chain=False) have no parent")
        if salt is None:
            salt = self._salt_by_first_key.get(checked[:1].tobytes())
        first_parent = None if parent is None else as_parent(parent)
        name = b"" if session is None else arguments.as_text(session, "session")
        digest = salt_digest(salt) if salt else b""
        seconds = 0.0 if ttl is None else arguments.as_seconds(ttl, "ttl")
        last_size = size if lengths is None or not len(checked) else int(lengths[-1])
        placement = place(buffer, len(checked), size, last_size, writing=False)
        deadline = as_deadline(deadline)
        call = self._connection.native.put(
            self._space,
            checked,
            placement,
            block_bytes=size,
            sizes=lengths,
            chain=bool(chain),
            parent=first_parent,
            session=name,
            salt=digest,
            ttl=seconds,
            replicas=self._replicas,
            packing=self._packing,
            deadline=deadline,
            wait=wait,
        )
        return self._connection.started(call, placement, False, deadline, wait)
