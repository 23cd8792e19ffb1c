"""A proxy that sends each request to the engine beside the ctxmem node that has its prefix.

Other requests go to the engines in turn. This shows `find_prefix`; it does not authenticate its own
callers, ignores the engines' load, and listens on loopback alone.
"""

import contextlib
import http.client
import itertools
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import click

import ctxmem

MAX_BODY_BYTES = 64 << 20
# What vLLM's /tokenize needs of a request, to give the prompt that the engine will see.
TEMPLATE_FIELDS = ("model", "prompt", "messages", "tools", "chat_template_kwargs")


class Router(ThreadingHTTPServer):
    def __init__(self, port: int, engines: dict[str, str], client: ctxmem.Client | None) -> None:
        """`engines` has the engine beside each node. Without a client it is a round robin."""
        super().__init__(("127.0.0.1", port), Handler)
        self._engines, self._client = engines, client
        self._in_turn = itertools.cycle(engines.values())

    def choose(self, request: dict[str, Any]) -> str:
        fallback = next(self._in_turn)
        if self._client is None:
            return fallback
        tokens = token_ids(fallback, request)
        salt = request.get("cache_salt") or ""
        prefix = self._client.find_prefix(request["model"], tokens, salt=salt, prefetch=True)
        # A system prompt is on many nodes, so a short prefix says little about the best engine.
        if 2 * prefix.tokens < len(tokens):
            return fallback
        return next((self._engines[n] for n in prefix.holders if n in self._engines), fallback)


def token_ids(engine: str, request: dict[str, Any]) -> list[int]:
    if isinstance(prompt := request.get("prompt"), list):
        return prompt
    asked = {name: request[name] for name in TEMPLATE_FIELDS if name in request}
    with contextlib.closing(http.client.HTTPConnection(engine)) as link:
        link.request("POST", "/tokenize", json.dumps(asked), {"Content-Type": "application/json"})
        return list(json.load(link.getresponse())["tokens"])


class Handler(BaseHTTPRequestHandler):
    server: Router

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > MAX_BODY_BYTES:
            return self.send_error(413, "a body needs a Content-Length of at most 64 MiB")
        body = self.rfile.read(int(length))
        try:
            engine = self.server.choose(json.loads(body))
            with contextlib.closing(http.client.HTTPConnection(engine)) as link:
                link.request("POST", self.path, body, {"Content-Type": "application/json"})
                return self.relay(link.getresponse())
        except (ValueError, KeyError, AttributeError, ctxmem.UsageError):
            return self.send_error(400, "the body is not a request for one prompt of one model")
        except OSError:
            return self.send_error(502, "an engine does not answer")

    def relay(self, answer: http.client.HTTPResponse) -> None:
        self.send_response(answer.status)
        self.send_header("Content-Type", answer.getheader("Content-Type", "text/plain"))
        self.end_headers()
        self.wfile.writelines(answer)


@click.command(help=__doc__)
@click.argument("pairs", metavar="NODE=ENGINE...", nargs=-1, required=True)
@click.option("--port", default=8080, show_default=True)
@click.option("--round-robin", is_flag=True, help="Ask ctxmem nothing, for comparison.")
def main(pairs: tuple[str, ...], port: int, round_robin: bool) -> None:
    engines = {node: engine for node, _, engine in (pair.partition("=") for pair in pairs)}
    if not all(engines.values()):
        raise click.UsageError("give pairs such as kv1:7420=gpu1:8000")
    with (
        ctxmem.connect(",".join(engines), required=False) as client,
        Router(port, engines, None if round_robin else client) as router,
    ):
        click.echo(f"router on 127.0.0.1:{router.server_port}")
        router.serve_forever()


if __name__ == "__main__":
    main()
