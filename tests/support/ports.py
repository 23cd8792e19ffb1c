"""Ports for servers that bind them later, or again after a restart.

A port that the kernel chose will not do. Once it is closed, the kernel may give it to any socket
on the machine, even to one that the server itself opens first. These lie below the kernel's range.
"""

import contextlib
import socket
import threading

_PORTS = range(18_000, 32_700)
_PORTS_PER_CLAIM = 300
# A node also takes the two ports after its own.
_IN_A_ROW = 3


def free_port():
    """The first of three free ports, which no other caller gets while this process lives."""
    with _lock:
        for port in _unused:
            with contextlib.suppress(OSError):
                for each in range(port, port + _IN_A_ROW):
                    socket.create_server(("127.0.0.1", each)).close()
                return port
    raise AssertionError(f"no port is left in {_PORTS}")


def _claimed_ports():
    """A bound abstract socket claims ports. Like them, its name belongs to a network namespace."""
    for first in _PORTS[::_PORTS_PER_CLAIM]:
        with socket.socket(socket.AF_UNIX) as claim:
            try:
                claim.bind(f"\0ctxmem-test-ports-{first}")
            except OSError:
                continue
            claim.detach()
        yield from range(first, first + _PORTS_PER_CLAIM, _IN_A_ROW)


_lock = threading.Lock()
_unused = _claimed_ports()
