"""Forwards HTTP as it arrives. It parses no bodies, and waits only for client and upstream."""

import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from ctxmem.workload.capture.exchange import Exchange

MAX_REQUEST_BYTES = 64 << 20  # larger requests are forwarded, but not recorded
ANSWER_TAIL_BYTES = 1 << 20
SESSION_HEADER = "X-Session-Id"
# Below the 5 s after which the engines' servers close an idle connection.
KEEP_ALIVE_SECONDS = 2
STOP_SECONDS = 30

_RECORDED = ("/completions", "/messages", "/responses")
_WITHOUT_PREFILL = ("tokenize", "/count_tokens", "/render", "/cancel")
_HOP_BY_HOP = ("Connection", "Expect", "Host", "Keep-Alive", "TE", "Transfer-Encoding", "Upgrade")

log = logging.getLogger(__name__)


class _Tail:
    """Keeps a stream's latest chunks, enough to cover its last `size` bytes."""

    def __init__(self, size: int) -> None:
        self._size, self._held, self._chunks = size, 0, deque[bytes]()
        self.total = 0

    def add(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._held, self.total = self._held + len(chunk), self.total + len(chunk)
        while self._held - len(self._chunks[0]) >= self._size:
            self._held -= len(self._chunks.popleft())

    def __bytes__(self) -> bytes:
        return b"".join(self._chunks)


class Proxy:
    def __init__(
        self, upstream: str, record: Callable[[Exchange], None], skip: Callable[[str], None]
    ) -> None:
        """`skip` is told why a request is not recorded."""
        self._upstream, self._record, self._skip = upstream, record, skip

    @asynccontextmanager
    async def serving(self, host: str, port: int) -> AsyncIterator[int]:
        """Serves and yields the port. On exit, responses in flight get STOP_SECONDS to finish."""
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        ) as self._http:
            # When a client disconnects, cancel its request to the engine too.
            server = web.Server(
                self._forward, handler_cancellation=True, auto_decompress=False, access_log=None
            )
            runner = web.ServerRunner(server, shutdown_timeout=STOP_SECONDS)
            await runner.setup()
            try:
                await web.TCPSite(runner, host, port).start()
                yield runner.addresses[0][1]
            finally:
                await runner.cleanup()

    async def _forward(self, request: web.BaseRequest) -> web.StreamResponse:
        started_at, began = time.time(), time.perf_counter()
        path = request.path.rstrip("/")
        wanted = request.method == "POST" and path.endswith(_RECORDED)
        if request.method == "POST" and not (wanted or path.endswith(_WITHOUT_PREFILL)):
            self._skip("its API is not one that is recorded")
        body, tail = _Tail(MAX_REQUEST_BYTES if wanted else 1), _Tail(ANSWER_TAIL_BYTES)
        # Any other target could name a different host when it is appended to the upstream URL.
        if not request.raw_path.startswith("/"):
            return web.Response(status=400, text="the request's target must be a path\n")
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")

        async def chunks() -> AsyncIterator[bytes]:
            async for chunk in request.content.iter_any():
                body.add(chunk)
                yield chunk

        try:
            answer = await self._http.request(
                request.method,
                URL(self._upstream + request.raw_path, encoded=True),
                headers=_end_to_end(request.headers),
                data=chunks() if request.body_exists else None,
                allow_redirects=False,
            )
        except aiohttp.ClientError as error:
            log.warning("the endpoint has not answered: %s", error)
            if wanted:
                self._skip("the endpoint did not answer")
            details = {"message": f"ctxmem record cannot reach its endpoint: {error}"}
            return web.json_response({"error": details}, status=502)

        response = web.StreamResponse(
            status=answer.status, reason=answer.reason, headers=_end_to_end(answer.headers)
        )
        first, events = None, 0
        try:
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                first, events = first or time.perf_counter(), events + chunk.count(b"data:")
                tail.add(chunk)
                await response.write(chunk)
            await response.write_eof()
        except (aiohttp.ClientError, ConnectionError):
            # Drop the connection, so that the client does not take a truncated response as whole.
            if request.transport:
                request.transport.close()
        finally:
            answer.release()
            if wanted and answer.status != 200:
                self._skip(f"the endpoint answered with status {answer.status}")
            elif wanted and not first:
                self._skip("its client left before the answer began")
            elif wanted and first:
                exchange = Exchange(
                    path=path,
                    started_at=started_at,
                    ttft=first - began,
                    seconds=time.perf_counter() - began,
                    streamed=answer.content_type == "text/event-stream",
                    gzipped=answer.headers.get("Content-Encoding") == "gzip",
                    events=events,
                    session=request.headers.get(SESSION_HEADER),
                    authorization=_authorization_in(request.headers),
                    request=bytes(body) if body.total <= MAX_REQUEST_BYTES else b"",
                    answer_tail=bytes(tail),
                )
                self._record(exchange)
        return response


def _authorization_in(headers: CIMultiDictProxy[str]) -> str | None:
    key = headers.get("X-Api-Key")  # where Anthropic's clients put it
    return headers.get("Authorization") or (key and f"Bearer {key}")


def _end_to_end(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    kept = headers.copy()
    for name in _HOP_BY_HOP:
        kept.popall(name, None)
    return kept
