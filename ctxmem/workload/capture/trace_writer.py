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
from typing import Any

import numpy as np

from ctxmem import logs
from ctxmem.workload.capture import anthropic_api, responses_api
from ctxmem.workload.capture.exchange import Exchange
from ctxmem.workload.capture.media import Media
from ctxmem.workload.capture.requests import Request, Tokenizer, Tokens, canonical
from ctxmem.workload.capture.sessions import SessionFile, Sessions
from ctxmem.workload.replies import Reply

MAX_ANSWER_BYTES = 64 << 20  # after decompression
MAX_ALIASES = 10_000

_STOPS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "function_call": "tool_use",
    "length": "max_tokens",
}
# Beyond this share of the prompt, and a few tokens, two counts of it disagree.
_TOLERANCE, _LEAST_DIFFERENCE = 0.02, 8
_UNPARSED = (ValueError, RecursionError, KeyError, TypeError, AttributeError)
_UNTOKENIZED = (OSError, http.client.HTTPException, OverflowError, *_UNPARSED)

log = logging.getLogger("ctxmem.record")


class SkippedError(Exception):
    """A request is left out of the trace. The message never quotes the request."""


class TraceWriter:
    def __init__(self, folder: Path, block_tokens: int, tokenizer: Tokenizer) -> None:
        self._block_tokens, self._tokenizer, self._key = block_tokens, tokenizer, os.urandom(32)
        self.sessions = Sessions(folder, block_tokens)
        self._responses, self._media = responses_api.Responses(), Media()
        self._served: dict[str, str] = {}
        self.miscounted = 0  # requests whose length is not the one that the engine reports

    def write(self, exchange: Exchange) -> None:
        events = _events_in(exchange)
        request, reply = self._parse(exchange, events)
        model = self._served_model(request, events)
        try:
            tokens = self._tokenizer.tokens(request, exchange.authorization)
            media = self._media.find(request, tokens, lambda head: self._head(head, exchange))
        except _UNTOKENIZED as error:
            cause = (
                error.code if isinstance(error, urllib.error.HTTPError) else type(error).__name__
            )
            raise SkippedError(f"it was not tokenized ({cause}); see --estimate-tokens") from None
        kept = request.kept(len(tokens), reply.prompt_tokens)
        tokens, size = tokens[kept], self._block_tokens
        blocks = [tokens[at : at + size].tobytes() for at in range(0, len(tokens) - size + 1, size)]
        for position, digest in media:
            if (block := max(0, position - kept.start) // size) < len(blocks):
                blocks[block] += digest
        ids = list(self._chained(canonical([model, request.namespace]), blocks))
        self._compare_counts(len(tokens), reply.prompt_tokens)
        # The engine counts cached tokens with its own tokenizer, so scale the count to our length,
        # which may be an estimate.
        cached = reply.cached_tokens
        if cached and reply.prompt_tokens:
            cached = cached * len(tokens) // reply.prompt_tokens
        fields = {
            "type": "s" if exchange.streamed else "n",
            "model": model[:200],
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

    def _parse(self, exchange: Exchange, events: list[bytes]) -> tuple[Request, Reply]:
        reply, response = Reply(), {}
        for event in events:
            with contextlib.suppress(*_UNPARSED):
                if exchange.path.endswith("/messages"):
                    anthropic_api.take(reply, json.loads(event))
                elif not exchange.path.endswith("/responses"):
                    reply.take(event)
                else:
                    parsed = json.loads(event)
                    latest: dict[str, Any] = parsed["response"] if exchange.streamed else parsed
                    responses_api.take(reply, latest)
                    response = latest
        try:
            body = json.loads(exchange.request)
            if exchange.path.endswith("/messages"):
                body = anthropic_api.as_chat(body)
            elif exchange.path.endswith("/responses"):
                body = self._responses.as_chat(body, response)
            return Request.model_validate(body), reply
        except responses_api.UnknownResponseError:
            raise SkippedError("its previous_response_id was not recorded") from None
        except _UNPARSED:
            raise SkippedError("it is not one prompt in plain JSON of at most 64 MiB") from None

    def _served_model(self, request: Request, events: list[bytes]) -> str:
        """An answer names the model or the LoRA adapter, whichever alias the request used."""
        with contextlib.suppress(*_UNPARSED, IndexError):  # a long stream's start is not kept
            first = json.loads(events[0])
            name = (first.get("message") or first.get("response") or first)["model"]
            if name and isinstance(name, str) and len(self._served) < MAX_ALIASES:
                self._served[request.model] = name
        return self._served.get(request.model, request.model)

    def _head(self, first_messages: Request, exchange: Exchange) -> Tokens:
        """Some templates refuse a part of a dialogue. Its media then count from the start."""
        with contextlib.suppress(urllib.error.HTTPError):
            return self._tokenizer.tokens(first_messages, exchange.authorization)
        return np.empty(0, np.uint32)

    def _compare_counts(self, ours: int, theirs: int | None) -> None:
        if not theirs or self._tokenizer.estimates:
            return
        if abs(ours - theirs) > max(_LEAST_DIFFERENCE, _TOLERANCE * theirs):
            if not self.miscounted:
                log.warning(
                    "a prompt has %d tokens by /tokenize, but %d by its answer", ours, theirs
                )
            self.miscounted += 1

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


def _events_in(exchange: Exchange) -> list[bytes]:
    """The whole answer, or a stream's first and last events. Its tail may start in mid-line."""
    body = exchange.answer_tail
    with contextlib.suppress(zlib.error):
        body = (
            zlib.decompressobj(31).decompress(body, MAX_ANSWER_BYTES) if exchange.gzipped else body
        )
    if not exchange.streamed:
        return [body]
    events = [line[5:] for line in body.splitlines() if line.startswith(b"data:")]
    return events[:1] + events[1:][-16:]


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
            if not skipped[str(cause)]:
                log.warning("a request is left out, since %s", cause)
            skipped[str(cause)] += 1
    counts = {"requests": recorded, "sessions": writer.sessions.count, "left_out": skipped}
    print(json.dumps(counts | ({"miscounted": writer.miscounted} if writer.miscounted else {})))


if __name__ == "__main__":
    main(*sys.argv[1:])
