"""The ways to name a set of blocks."""

import functools
import hashlib
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

from ctxmem.index.manifest import Origin
from ctxmem.types.identity import Identity

Field = Literal["session", "salt", "model", "tenant"]
FIELDS: tuple[Field, ...] = get_args(Field)


class Selector(NamedTuple):
    field: Field
    value: bytes  # for a salt, its digest
    tenant: str = ""  # if set, it matches only that tenant's blocks

    @property
    def broad(self) -> "Selector":
        return self._replace(tenant="")

    @property
    def digest(self) -> bytes:
        """Identifies the selector in the index's keys and in tombstones, so they hold no names."""
        kind = f"{self.field} of {self.tenant}" if self.tenant else self.field
        return hashlib.sha256(kind.encode() + b"\0" + self.value).digest()[:16]


def selectors_of(origin: Origin) -> Iterator[Selector]:
    """Every selector that matches blocks of this origin."""
    values: dict[Field, bytes] = {
        "tenant": origin.tenant.encode(),
        "model": identity_of(origin.space).model.encode(),
        "session": origin.session,
        "salt": origin.salt,
    }
    for field, value in values.items():
        if value:
            yield Selector(field, value)
            yield Selector(field, value, origin.tenant)


@functools.lru_cache(1024)
def identity_of(space: bytes) -> Identity:
    return Identity.decode(space)
