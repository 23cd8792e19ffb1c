"""A proxy for an OpenAI-compatible engine that tells ctxmem about sessions.

A request with an X-Session-Id header starts a prefetch as it arrives, and ends with a hint. This
shows the calls; it does not authenticate its own callers, and listens on loopback alone.
"""

import contextlib
import http.client
import json
import os
import re
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import click
import grpc
from google.protobuf.message import Message

from ctxmem.credentials import read_tokens
from ctxmem.logs import limited
from ctxmem.v1 import control_pb2 as pb

MAX_BODY_BYTES = 64 << 20
TOOL_CALL = re.compile(rb'"finish_reason": ?"tool_calls"')

log = limited("gateway")


class Gateway(ThreadingHTTPServer):
    def __init__(self, port: int, engine: str, control: grpc.Channel, token: str | None) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.engine, self._control = engine, control
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._calls: set[object] = set()  # gRPC cancels a call that is garbage-collected

    def tell(self, method: str, request: Message) -> None:
        """Starts a call without waiting for it, so a node that is down delays no request."""
        stub = self._control.unary_unary(
            f"/ctxmem.v1.Control/{method}", type(request).SerializeToString, bytes
        )
        call = stub.future(request, timeout=1, metadata=self._metadata)
        self._calls.add(call)
        call.add_done_callback(self._end)

    def _end(self, call: Any) -> None:
        self._calls.discard(call)
        if not call.cancelled() and call.exception():
            log.warning("the node does not take hints: %s", call.details())


class Handler(BaseHTTPRequestHandler):
    server: Gateway

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > MAX_BODY_BYTES:
            return self.send_error(413, "a body needs a Content-Length of at most 64 MiB")
        body = self.rfile.read(int(length))
        if session := self.headers.get("X-Session-Id"):
            self.server.tell("Prefetch", pb.PrefetchRequest(session=session))
            try:
                body = with_session(body, session)
            except (ValueError, TypeError, AttributeError):
                return self.send_error(400, "the body is not a JSON object")
        headers = {
            n: self.headers[n] for n in ("Authorization", "Content-Type") if n in self.headers
        }
        with contextlib.closing(http.client.HTTPConnection(self.server.engine)) as engine:
            try:
                engine.request("POST", self.path, body, headers)
                answer = engine.getresponse()
            except OSError:
                return self.send_error(502, "the engine does not answer")
            called_a_tool = self.relay(answer)
        if session and answer.status == 200:
            reason = pb.HintRequest.TOOL_CALL if called_a_tool else pb.HintRequest.PERSON
            self.server.tell("Hint", pb.HintRequest(session=session, reason=reason))

    def relay(self, answer: http.client.HTTPResponse) -> bool:
        """Relays the response line by line, to keep it streaming.

        Returns whether it called a tool.
        """
        self.send_response(answer.status)
        self.send_header("Content-Type", answer.getheader("Content-Type", "text/plain"))
        self.end_headers()
        called_a_tool = False
        for line in answer:
            self.wfile.write(line)
            called_a_tool |= bool(TOOL_CALL.search(line))
        return called_a_tool


def with_session(body: bytes, session: str) -> bytes:
    request = json.loads(body)
    params = request.get("kv_transfer_params") or {}
    request["kv_transfer_params"] = params | {"ctxmem_session": session}
    return json.dumps(request).encode()


def open_channel(control: str, *tls: Path | None) -> grpc.Channel:
    """`tls` is the authority's certificate, and the client's key and certificate."""
    options = [("grpc.enable_http_proxy", 0)]
    if not any(tls):
        return grpc.insecure_channel(control, options)
    pems = (file.read_bytes() if file else None for file in tls)
    return grpc.secure_channel(control, grpc.ssl_channel_credentials(*pems), options)


def file_option(name: str, text: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    variable = "CTXMEM_" + name.upper().replace("-", "_")
    kind = click.Path(exists=True, dir_okay=False, path_type=Path)
    return click.option(f"--{name}", type=kind, envvar=variable, show_envvar=True, help=text)


@click.command(help=__doc__)
@click.option("--engine", metavar="HOST:PORT", default="127.0.0.1:8000", show_default=True)
@click.option("--control", metavar="HOST:PORT", default="127.0.0.1:7421", show_default=True)
@click.option("--port", default=8080, show_default=True)
@file_option("token-file", "The token of the engine's tenant. CTXMEM_TOKEN may hold it instead.")
@file_option("tls-ca", "The authority that has signed the node's certificate.")
@file_option("tls-cert", "For a node that demands a client's certificate.")
@file_option("tls-key", "That certificate's key.")
def main(engine: str, control: str, port: int, token_file: Path | None, **tls: Path | None) -> None:
    token = read_tokens(token_file)[-1] if token_file else os.environ.get("CTXMEM_TOKEN")
    with (
        open_channel(control, tls["tls_ca"], tls["tls_key"], tls["tls_cert"]) as channel,
        Gateway(port, engine, channel, token) as gateway,
    ):
        click.echo(f"gateway on 127.0.0.1:{gateway.server_port}")
        gateway.serve_forever()


if __name__ == "__main__":
    main()
