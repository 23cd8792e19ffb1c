"""The HTTP port: /metrics, /healthz and /readyz."""

import socket
import socketserver
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector

from ctxmem.node import ports
from ctxmem.node.access import Access, Role
from ctxmem.node.certificates import Certificates
from ctxmem.node.health import Health
from ctxmem.node.metrics import Metrics
from ctxmem.node.status import Stats

MAX_SCRAPES = 16
SCRAPE_TIMEOUT = 10


def _handler(stats: Stats, access: Access, health: Health) -> type[BaseHTTPRequestHandler]:
    class Handler(MetricsHandler):
        def do_GET(self) -> None:
            match self.path.partition("?")[0]:
                case "/healthz":
                    self._answer_probe(health.fault)
                case "/readyz":
                    self._answer_probe(health.not_ready_reason)
                case "/metrics":
                    self._answer_scrape()
                case _:
                    self._send(HTTPStatus.NOT_FOUND, "try /metrics, /healthz or /readyz")

        def _answer_probe(self, problem: str | None) -> None:
            status = HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK
            self._send(status, problem or "ok")

        def _answer_scrape(self) -> None:
            caller = access.identify(self.headers.get("Authorization"))
            if caller is None or caller.role == Role.PEER:
                return self._send(HTTPStatus.UNAUTHORIZED, "the node needs a token that it knows")
            self.registry = registry = CollectorRegistry()
            registry.register(Metrics(stats, caller))
            if not caller.scope:
                ProcessCollector(registry=registry)
            super().do_GET()

        def _send(self, status: HTTPStatus, text: str) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            if status == HTTPStatus.UNAUTHORIZED:
                self.send_header("WWW-Authenticate", "Bearer")
            self.end_headers()
            self.wfile.write(f"{text}\n".encode())

    return Handler


class _HttpServer(socketserver.ThreadingTCPServer):
    """Unlike prometheus_client's own, it bounds its threads and how long a peer may hold one."""

    daemon_threads = True

    def __init__(
        self,
        listener: socket.socket,
        handler: type[BaseHTTPRequestHandler],
        certificates: Callable[[], Certificates | None],
    ) -> None:
        socketserver.BaseServer.__init__(self, listener.getsockname(), handler)
        self.socket, self._certificates = listener, certificates
        self._slots = threading.Semaphore(MAX_SCRAPES)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(SCRAPE_TIMEOUT)
            # The scraper may leave, stall or fail the handshake.
            with suppress(OSError), ExitStack() as stack:
                if certificates := self._certificates():
                    secure = certificates.https.wrap_socket(request, server_side=True)
                    request = stack.enter_context(secure)
                super().finish_request(request, client_address)
        finally:
            self._slots.release()


class WebServer:
    def __init__(
        self,
        stats: Stats,
        access: Access,
        health: Health,
        certificates: Callable[[], Certificates | None],
    ) -> None:
        self._handler, self._certificates = _handler(stats, access, health), certificates
        self._http: _HttpServer | None = None

    def serve(self, host: str, port: int) -> int:
        """Return the port in use, or raise OSError."""
        listener = ports.listen(host, port)
        self._http = _HttpServer(listener, self._handler, self._certificates)
        threading.Thread(target=self._http.serve_forever, name="metrics", daemon=True).start()
        return int(listener.getsockname()[1])

    def stop(self) -> None:
        if self._http is not None:
            self._http.socket.shutdown(socket.SHUT_RDWR)  # wakes its thread at once
            self._http.shutdown()
            self._http.server_close()
