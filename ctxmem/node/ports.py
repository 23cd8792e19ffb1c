"""Choosing and binding the ports beside the one that clients use."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress

from ctxmem.addresses import format_address
from ctxmem.node.config import Config, ConfigError


def resolve(host: str) -> str:
    """One numeric address, so that all listeners agree on what a name means."""
    try:
        return socket.getnameinfo(
            socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][4],
            socket.NI_NUMERICHOST | socket.NI_NUMERICSERV,
        )[0]
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"listen: cannot resolve {host}: {error}") from error


def listen(host: str, port: int) -> socket.socket:
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family, dualstack_ipv6=host == "::")


def usual_ports(config: Config) -> tuple[int, int]:
    """Where gRPC and metrics go unless they are configured; 0 stands for any free port."""
    port = config.listen.port
    configured = (config.control_port, config.metrics_port)
    control, metrics = (
        near if port and near <= 65535 and near not in configured else 0
        for near in (port + 1, port + 2)
    )
    return control, metrics


def bind(
    binder: Callable[[str, int], int], host: str, setting: str, configured: int | None, usual: int
) -> int:
    """Bind the configured port, or else the usual one or any. `binder` raises OSError."""
    if configured is None and usual:
        with suppress(OSError):
            return binder(host, usual)
    port = configured or 0
    try:
        return binder(host, port)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        address = format_address(host, port)
        raise ConfigError(f"{setting}: cannot listen on {address}: {cause}") from error
