"""One request and the tail of its response, which the proxy sends to the trace writer."""

import json
import struct
from dataclasses import dataclass
from typing import BinaryIO

_LENGTHS = struct.Struct("<III")


@dataclass
class Exchange:
    path: str
    started_at: float
    ttft: float
    seconds: float
    streamed: bool
    gzipped: bool
    events: int
    session: str | None
    authorization: str | None  # for the endpoint's /tokenize
    request: bytes
    answer_tail: bytes

    def encode(self) -> bytes:
        facts = json.dumps({k: v for k, v in vars(self).items() if not isinstance(v, bytes)})
        parts = facts.encode(), self.request, self.answer_tail
        return b"".join([_LENGTHS.pack(*map(len, parts)), *parts])

    @classmethod
    def read(cls, stream: BinaryIO) -> "Exchange | None":
        """Reads one exchange. Returns None at the end of the stream, even in mid-exchange."""
        if len(header := stream.read(_LENGTHS.size)) < _LENGTHS.size:
            return None
        lengths = _LENGTHS.unpack(header)
        facts, request, tail = parts = [stream.read(length) for length in lengths]
        if sum(map(len, parts)) < sum(lengths):
            return None
        return cls(**json.loads(facts), request=request, answer_tail=tail)
