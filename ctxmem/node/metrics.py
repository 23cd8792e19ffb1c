"""The node's counters, for Prometheus."""

import socket
import socketserver
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ctxmem.node import ports

MAX_SCRAPES = 16
SCRAPE_TIMEOUT = 10

Counters = Callable[[], Mapping[str, float]]


class _CounterCollector(Collector):
    def __init__(self, counters: Counters) -> None:
        self._counters = counters

    def collect(self) -> Iterator[Metric]:
        for name, value in sorted(self._counters().items()):
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(f"ctxmem_{name}", name.replace("_", " "), value=value)


class _HttpServer(socketserver.ThreadingTCPServer):
    """Unlike prometheus_client's own, it bounds its threads and how long a peer may hold one."""

    daemon_threads = True

    def __init__(self, listener: socket.socket, handler: type[BaseHTTPRequestHandler]) -> None:
        socketserver.BaseServer.__init__(self, listener.getsockname(), handler)
        self.socket = listener
        self._slots = threading.Semaphore(MAX_SCRAPES)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(SCRAPE_TIMEOUT)
            with suppress(ConnectionError):  # the scraper left
                super().finish_request(request, client_address)
        finally:
            self._slots.release()


class MetricsServer:
    def __init__(self, counters: Counters) -> None:
        self._registry = CollectorRegistry()
        self._registry.register(_CounterCollector(counters))
        ProcessCollector(registry=self._registry)
        self._http: _HttpServer | None = None

    def serve(self, host: str, port: int) -> int:
        """Return the port in use, or raise OSError."""
        listener = ports.listen(host, port)
        self._http = _HttpServer(listener, MetricsHandler.factory(self._registry))
        threading.Thread(target=self._http.serve_forever, name="metrics", daemon=True).start()
        return int(listener.getsockname()[1])

    def stop(self) -> None:
        if self._http is not None:
            self._http.socket.shutdown(socket.SHUT_RDWR)  # wakes its thread at once
            self._http.shutdown()
            self._http.server_close()
