"""Stands between clients and a node, to delay or cut their commands at a chosen step."""

import contextlib
import os
import secrets
import socket
import struct
import threading

from tests.support.waiting import WAIT_SECONDS, eventually
from tests.support.wire import MAGIC, Type, Wire

_GETS = [Type.GET, Type.OPEN, Type.LEASE]
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Relay:
    """Carries the TCP socket and the Unix socket, so every transport works through it.

    A node behind a `remote` one seems to be on another host.
    """

    def __init__(self, address, remote=False):
        with Wire(address) as wire:
            self._theirs = wire.greet().shm_socket
            node = wire.socket.getpeername()
        self._ours = secrets.token_hex(64)[: len(self._theirs)].encode()
        self.edit_answer = lambda data, files: (data, files)  # sees all that the node sends
        self._held_starts = []
        self._released = threading.Event()
        self._resetting = False
        self._holding = []  # for each held frame, the thread that relays the node's answers
        self._sockets = []
        tcp = socket.create_server(("127.0.0.1", 0))
        name = b"\0" + self._ours + b"-elsewhere" * remote
        local = socket.create_server(name, family=socket.AF_UNIX)
        self.address = f"127.0.0.1:{tcp.getsockname()[1]}"
        self._listeners = [tcp, local]
        self._acceptors = [
            _spawn(self._accept, tcp, node),
            _spawn(self._accept, local, b"\0" + self._theirs),
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _shut(self._listeners)
        for thread in self._acceptors:
            thread.join(WAIT_SECONDS)
        self.cut()
        for end in self._listeners + self._sockets:
            end.close()

    def hold(self, kind):
        """From now on, a client's frames of this type wait for `release`. GET means any get."""
        self._holding.clear()
        self._released.clear()
        kinds = _GETS if kind == Type.GET else [kind]
        self._held_starts = [struct.pack("<HH", MAGIC, one) for one in kinds]

    def wait_for_a_held_frame(self):
        eventually(lambda: self._holding)

    def let_others_pass(self):
        self._held_starts = []

    def release(self):
        self._held_starts = []
        self._released.set()

    def release_late(self):
        """Delivers held frames after their client gave up, and waits until the node has hung up."""
        self.wait_for_a_held_frame()
        self.release()
        eventually(lambda: not any(thread.is_alive() for thread in self._holding))

    def cut(self):
        """Ends every connection. Held frames are lost."""
        _shut(self._sockets)
        self.release()

    def reset_held(self):
        """Ends the TCP connections whose frames are held with a reset, and no word before it."""
        self.wait_for_a_held_frame()
        self._resetting = True
        self.release()

    def _accept(self, listener, target):
        with contextlib.suppress(OSError):
            while True:
                client, node = listener.accept()[0], socket.socket(listener.family)
                self._sockets += [client, node]
                node.connect(target)
                if listener.family == socket.AF_INET:
                    for end in (client, node):
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                _spawn(self._requests, client, node, _spawn(self._answers, node, client))

    def _requests(self, client, node, answers):
        with contextlib.suppress(OSError):
            while True:
                data, files, _, _ = socket.recv_fds(client, 1 << 16, 1)
                if not data:
                    break
                if any(start in data[:64] for start in self._held_starts):
                    self._holding.append(answers)
                    self._released.wait()
                    if self._resetting:
                        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                        client.close()
                        break
                _forward(node, data, files)
        _shut([node], socket.SHUT_WR)

    def _answers(self, node, client):
        with contextlib.suppress(OSError):
            while True:
                data, files, _, _ = socket.recv_fds(node, 1 << 16, 1)
                if not data:
                    break
                if data.startswith(struct.pack("<HH", MAGIC, Type.WELCOME)):
                    data = data.replace(self._theirs, self._ours)
                with contextlib.suppress(OSError):
                    _forward(client, *self.edit_answer(data, files))
        _shut([client])


def _forward(to, data, files):
    try:
        sent = socket.send_fds(to, [data], files) if files else 0
    finally:
        for file in files:
            os.close(file)
    to.sendall(data[sent:])


def _spawn(work, *args):
    thread = threading.Thread(target=work, args=args, daemon=True)
    thread.start()
    return thread


def _shut(sockets, how=socket.SHUT_RDWR):
    for end in list(sockets):
        with contextlib.suppress(OSError):
            end.shutdown(how)
