"""Recognises a node's gRPC or metrics port, where a user has given it for the data port."""

import contextlib
import re
import socket
import ssl

from ctxmem.credentials import Tls

_WAIT_SECONDS = 0.25
# After these failures the port is closed, out of reach, or has answered as a data port.
_NOT_A_MIX_UP = re.compile(
    "connect:|resolve|token|certificate|frame|versions|the node('s| needs| has)"
)
_HTTP2_SETTINGS = b"\x04\0\0\0\0\0"  # the type, flags and stream of a server's first frame


def wrong_port(host: str, port: int, tls: Tls | None, failure: str) -> str | None:
    """Says which other port it is, if it is one. `failure` is why a greeting has failed."""
    if _NOT_A_MIX_UP.search(failure):
        return None
    for secure in (False, True):
        with contextlib.suppress(OSError):
            answer = _ask_for_health(host, port, _unverified(tls) if secure else None)
            if answer.startswith(b"HTTP/"):
                return f"that is an HTTP port, such as a node's metrics port; {_usual(port - 2)}"
            if answer[3:9] == _HTTP2_SETTINGS:
                return f"that is a gRPC port; {_usual(port - 1)}"
    return None


def _usual(port: int) -> str:
    return f"give the node's data port, which is {port} unless its ports are set apart"


def _unverified(tls: Tls | None) -> ssl.SSLContext:
    """Nothing secret is sent, and the answer only shapes a message."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    if tls and tls.cert:
        context.load_cert_chain(tls.cert, tls.key)
    return context


def _ask_for_health(host: str, port: int, context: ssl.SSLContext | None) -> bytes:
    with contextlib.ExitStack() as stack:
        link = stack.enter_context(socket.create_connection((host, port), _WAIT_SECONDS))
        if context:
            link = secure = stack.enter_context(context.wrap_socket(link))
            if secure.selected_alpn_protocol() == "h2":
                return bytes(3) + _HTTP2_SETTINGS
        link.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
        return link.recv(16)
