"""The node's counters, for Prometheus."""

import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ctxmem.node import ports
from ctxmem.node.access import Access, Caller, Role
from ctxmem.node.certificates import Certificates
from ctxmem.node.status import Figures

MAX_SCRAPES = 16
SCRAPE_TIMEOUT = 10


class _CounterCollector(Collector):
    def __init__(self, figures: Figures, caller: Caller) -> None:
        self._figures, self._caller = figures, caller

    def collect(self) -> Iterator[Metric]:
        for name, value in sorted(self._figures.of_node(self._caller).items()):
            family = _family(name, [])
            family.add_metric([], value)
            yield family
        tenants = self._figures.of_tenants(self._caller)
        for name in sorted(next(iter(tenants.values()), ())):
            family = _family(f"tenant_{name}", ["tenant"])
            for tenant, counters in tenants.items():
                family.add_metric([tenant], counters[name])
            yield family


def _family(name: str, labels: list[str]) -> CounterMetricFamily | GaugeMetricFamily:
    family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return family(f"ctxmem_{name}", name.replace("_", " "), labels=labels)


def _handler(figures: Figures, access: Access) -> type[BaseHTTPRequestHandler]:
    class Handler(MetricsHandler):
        def do_GET(self) -> None:
            caller = access.identify(self.headers.get("Authorization"))
            if caller is None or caller.role == Role.PEER:
                self.send_response(HTTPStatus.UNAUTHORIZED)
                self.send_header("WWW-Authenticate", "Bearer")
                return self.end_headers()
            self.registry = registry = CollectorRegistry()
            registry.register(_CounterCollector(figures, caller))
            if not caller.scope:
                ProcessCollector(registry=registry)
            super().do_GET()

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


class MetricsServer:
    def __init__(
        self, figures: Figures, access: Access, certificates: Callable[[], Certificates | None]
    ) -> None:
        self._handler, self._certificates = _handler(figures, access), certificates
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
