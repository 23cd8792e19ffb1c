"""What names a namespace, and its encoding on the wire and on disk."""

import functools
import struct
from dataclasses import dataclass

from ctxmem.types.arguments import as_count, as_text

MAX_BLOCK_BYTES = 1 << 30
DEFAULT_TENANT = "default"

_NUMBERS = struct.Struct("<II")
_LENGTH = struct.Struct("<H")
_TEXTS = ("model", "dtype", "layout", "shard", "group")


@dataclass(frozen=True)
class Identity:
    """All that changes a block's bytes, other than its tokens. Any difference is a miss."""

    model: str
    dtype: str
    block_tokens: int
    block_bytes: int
    layout: str = ""
    shard: str = ""
    group: str = ""

    def __post_init__(self) -> None:
        self.encode()

    def encode(self) -> bytes:
        numbers = _NUMBERS.pack(
            as_count(self.block_bytes, "block_bytes", 1, MAX_BLOCK_BYTES),
            as_count(self.block_tokens, "block_tokens", 1, 2**32 - 1),
        )
        texts = [as_text(getattr(self, name), name) for name in _TEXTS]
        return numbers + b"".join(_LENGTH.pack(len(text)) + text for text in texts)

    @classmethod
    def decode(cls, space: bytes) -> "Identity":
        """For display: the node keeps whatever bytes a client sent, valid or not."""
        identity = object.__new__(cls)
        fields = vars(identity)
        fields["block_bytes"], fields["block_tokens"] = _NUMBERS.unpack_from(space)
        at = _NUMBERS.size
        for name in _TEXTS:
            (length,) = _LENGTH.unpack_from(space, at)
            at += _LENGTH.size + length
            fields[name] = space[at - length : at].decode(errors="replace")
        return identity


def tenant_suffix(tenant: str) -> str:
    """What follows the encoding inside a node, where it keeps the tenants' blocks apart."""
    return "" if tenant == DEFAULT_TENANT else tenant


@functools.lru_cache(1024)
def tenant_of(space: bytes) -> str:
    at = _NUMBERS.size
    for _ in _TEXTS:
        at += _LENGTH.size + _LENGTH.unpack_from(space, at)[0]
    return space[at:].decode(errors="replace") or DEFAULT_TENANT
