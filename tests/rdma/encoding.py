"""The field types, namespaces and keys of docs/protocol.md."""

import hashlib
import io
import struct
from typing import NamedTuple


def pack(layout, *values):
    return struct.pack("<" + layout, *values)


def string(value):
    raw = value.encode() if isinstance(value, str) else value
    return pack("H", len(raw)) + raw


def listing(encoded_items):
    return pack("I", len(encoded_items)) + b"".join(encoded_items)


class Body(io.BytesIO):
    def take(self, layout):
        return struct.unpack("<" + layout, self.read(struct.calcsize("<" + layout)))

    def string(self):
        return self.take(f"{self.take('H')[0]}s")[0]

    def listing(self, code):
        return list(self.take(f"{self.take('I')[0]}{code}"))


class Segment(NamedTuple):
    rkey: int
    length: int
    address: int

    def encode(self):
        return pack("IIQ", *self)


class Space(NamedTuple):
    block_bytes: int
    block_tokens: int
    model: str
    dtype: str
    layout: str = ""
    shard: str = ""
    group: str = ""

    def encode(self):
        return string(pack("II", *self[:2]) + b"".join(map(string, self[2:])))

    def keys(self, tokens, salt="", extra=None):
        keys, parent, step = [], root(salt), self.block_tokens
        for i in range(len(tokens) // step):
            block = pack(f"I{step}I", step, *tokens[i * step : (i + 1) * step])
            parent = hashlib.sha256(parent + block + (extra or {}).get(i, b"")).digest()[:16]
            keys.append(parent)
        return keys


def root(salt):
    return hashlib.sha256(b"ctxmem salt v1\0" + salt.encode()).digest()[:16]
