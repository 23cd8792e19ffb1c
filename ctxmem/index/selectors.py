"""The ways to name a set of blocks."""

import functools
import hashlib
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

from ctxmem.client.identity import Identity
from ctxmem.index.manifest import TENANT, Origin

Field = Literal["session", "salt", "model", "tenant"]
FIELDS: tuple[Field, ...] = get_args(Field)


class Selector(NamedTuple):
    field: Field
    value: bytes  # for a salt, its digest

    @property
    def digest(self) -> bytes:
        """Stands for it in views and tombstones, which thus hold no names."""
        return hashlib.sha256(self.field.encode() + b"\0" + self.value).digest()[:16]


def selectors_of(origin: Origin) -> Iterator[Selector]:
    """Every selector that matches blocks of this origin."""
    yield Selector("tenant", TENANT.encode())
    yield Selector("model", identity_of(origin.space).model.encode())
    if origin.session:
        yield Selector("session", origin.session)
    if origin.salt:
        yield Selector("salt", origin.salt)


@functools.lru_cache(1024)
def identity_of(space: bytes) -> Identity:
    return Identity.decode(space)
