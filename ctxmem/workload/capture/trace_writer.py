"""Turns exchanges into a trace. The trace holds no text, only hashes whose key is never saved."""

import contextlib
import hashlib
import http.client
import json
import logging
import os
import sys
import urllib.error
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ctxmem import logs
from ctxmem.workload.capture.exchange import Exchange
from ctxmem.workload.capture.requests import Request, Tokenizer, canonical
from ctxmem.workload.capture.sessions import SessionFile, Sessions
from ctxmem.workload.replies import Reply

MAX_ANSWER_BYTES = 64 << 20  # after decompression

_STOPS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "function_call": "tool_use",
    "length": "max_tokens",
}
_UNPARSED = (ValueError, RecursionError)
_UNTOKENIZED = (OSError, http.client.HTTPException, KeyError, TypeError, OverflowError, *_UNPARSED)

log = logging.getLogger("ctxmem.record")


class SkippedError(Exception):
    """A request is left out of the trace. The message never quotes the request."""


class TraceWriter:
    def __init__(self, folder: Path, block_tokens: int, tokenizer: Tokenizer) -> None:
        self._block_tokens, self._tokenizer, self._key = block_tokens, tokenizer, os.urandom(32)
        self.sessions = Sessions(folder, block_tokens)

    def write(self, exchange: Exchange) -> None:
        try:
            request = Request.model_validate(json.loads(exchange.request))
        except _UNPARSED:
            raise SkippedError("it is not one prompt in plain JSON of at most 64 MiB") from None
        try:
            tokens = self._tokenizer.tokens(request, exchange.authorization)
        except _UNTOKENIZED as error:
            cause = (
                error.code if isinstance(error, urllib.error.HTTPError) else type(error).__name__
            )
            raise SkippedError(f"it was not tokenized ({cause}); see --estimate-tokens") from None
        data, step = tokens.tobytes(), tokens.itemsize * self._block_tokens
        blocks = (data[at : at + step] for at in range(0, len(data) - step + 1, step))
        ids = list(self._chained(canonical([request.model, request.cache_salt]), blocks))
        reply = _reply_in(exchange)
        # The engine counts cached tokens with its own tokenizer, so scale the count to our length,
        # which may be an estimate.
        cached = reply.cached_tokens
        if cached and reply.prompt_tokens:
            cached = cached * len(tokens) // reply.prompt_tokens
        fields = {
            "type": "s" if exchange.streamed else "n",
            "model": request.model[:200],
            "in": len(tokens),
            "out": max(0, exchange.events - 1)
            if reply.output_tokens is None
            else reply.output_tokens,
            "stop": _STOPS.get(reply.finish_reason or "", ""),
            "api_time": round(exchange.seconds, 3),
            **({"ttft": round(exchange.ttft, 3)} if exchange.streamed else {}),
            **({} if cached is None else {"cached": cached}),
            "preamble_id": next(self._chained(b"preamble", [request.preamble])),
            "hash_ids": ids,
        }
        try:
            self._session(exchange, request, ids).append(exchange.started_at, fields)
        except OSError as error:
            raise SkippedError(f"it was not written: {error.strerror}") from None

    def _session(self, exchange: Exchange, request: Request, ids: list[int]) -> SessionFile:
        """Finds the request's session by its name, or else its dialogue, or else its blocks.

        The dialogue excludes the system prompt, so a change to that does not split a session.
        """
        if name := exchange.session or request.session:
            earlier = marks = list(self._chained(b"name", [canonical(name)]))
        elif request.messages is not None:
            marks = list(self._chained(b"dialogue", request.dialogue))
            # Unrelated chats often share a first message, so a single message starts a new session.
            # A longer dialogue that repeats is a retry.
            earlier = marks if len(marks) > 1 else []
        else:
            earlier = marks = ids
        return self.sessions.find(earlier, marks[-1] if marks else 0, exchange.started_at)

    def _chained(self, root: bytes, parts: Iterable[bytes]) -> Iterator[int]:
        """Yields a chained hash for each part. It has 53 bits, so JSON readers keep it exact."""
        digest = hashlib.blake2b(root, key=self._key, digest_size=16).digest()
        for part in parts:
            digest = hashlib.blake2b(digest + part, key=self._key, digest_size=16).digest()
            yield int.from_bytes(digest[:8], "little") >> 11


def _reply_in(exchange: Exchange) -> Reply:
    """Parses what it can of the response's tail, which may start in mid-line."""
    reply, body = Reply(), exchange.answer_tail
    with contextlib.suppress(zlib.error):
        body = (
            zlib.decompressobj(31).decompress(body, MAX_ANSWER_BYTES) if exchange.gzipped else body
        )
    take = reply.take_line if exchange.streamed else reply.take
    for part in body.splitlines()[-32:] if exchange.streamed else [body]:
        with contextlib.suppress(*_UNPARSED):
            take(part)
    return reply


def main(folder: str, block_tokens: str, upstream: str) -> None:
    """Reads exchanges from stdin until it closes, then prints the counts."""
    os.nice(19)
    logs.start(for_journal=False)
    writer = TraceWriter(Path(folder), int(block_tokens), Tokenizer(upstream or None))
    recorded, skipped = 0, Counter[str]()
    while exchange := Exchange.read(sys.stdin.buffer):
        try:
            writer.write(exchange)
            recorded += 1
        except SkippedError as cause:
            log.warning("a request is left out, since %s", cause)
            skipped[str(cause)] += 1
    print(
        json.dumps({"requests": recorded, "sessions": writer.sessions.count, "left_out": skipped})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
