"""Builds and parses frames by hand, to send what the real client never does."""

import enum
import socket
import struct
from typing import NamedTuple

from tests.support.waiting import WAIT_SECONDS

MAGIC = 0x5843
HEADER = struct.Struct("<HHI")
WANTED = 255

Type = enum.IntEnum(
    "Type",
    "ERROR HELLO WELCOME LOOKUP PREFIX EXISTS PRESENCE GET BLOCKS PUT PUT_STATE FILL COMMIT FLUSH "
    "FLUSHED SHARE UNSHARE RDMA_CONNECT PROBE DONE OPEN PART PEEK SESSION SESSION_RESULT SEEK "
    "PLACE PLACEMENT TRACE LINEAGE ROSTER MEMBERS OUTCOMES REPORT MAP ARENA LEASE LEASED RELEASE",
    start=0,
)
Code = enum.IntEnum("Code", "MALFORMED VERSION LIMIT TRANSPORT DENIED EVICTED")
Purpose = enum.IntEnum("Purpose", "MAIN SPARE GREETING DIAGNOSIS")


class Welcome(NamedTuple):
    version: int
    boot_id: int
    connections: int
    control_port: int
    metrics_port: int
    rdma: bool
    shm_socket: bytes
    shm_ticket: bytes


_WELCOME = struct.Struct("<HQHHH?H")


def frame(kind, body=b""):
    return HEADER.pack(MAGIC, kind, len(body)) + body


def text(value):
    return struct.pack("<H", len(value)) + value


def listing(items, item_bytes):
    items = bytes(items)
    return struct.pack("<I", len(items) // item_bytes) + items


def numbers(values):
    return struct.pack(f"<I{len(values)}I", len(values), *values)


def hello(oldest=1, newest=1, more=b"", token=b""):
    return frame(Type.HELLO, struct.pack("<HH", oldest, newest) + text(token) + more)


def welcome(version=1, more=b"", shm_socket=b"", shm_ticket=b""):
    start = _WELCOME.pack(version, 1, 1, 0, 0, False, len(shm_socket)) + shm_socket
    alone = bytes(2) + b"\1" + bytes(14)  # no proof, name, backing node or members
    return frame(Type.WELCOME, start + text(shm_ticket) + alone + more)


def lookup(space, keys):
    return frame(Type.LOOKUP, text(space) + listing(keys, 16))


def get(space, keys, offset=0, length=0):
    wanted = struct.pack("<II", offset, length)
    return frame(Type.GET, text(space) + bytes(4) + listing(keys, 16) + listing(b"", 16) + wanted)


def lease(space, keys):
    return frame(Type.LEASE, text(space) + bytes(4) + listing(keys, 16) + bytes(8))


def put(space, keys, sizes, parents=b""):
    label = text(b"") + text(b"") + bytes(8)
    blocks = listing(parents, 16) + listing(keys, 16) + numbers(sizes)
    return frame(Type.PUT, text(space) + bytes(4) + label + b"\1" + blocks)


def fill(confirm=False):
    return frame(Type.FILL, bytes([confirm]) + listing(b"", 16) + text(b""))


def over_unix_socket(address, token=b""):
    """A greeted connection to the Unix socket of the node at HOST:PORT."""
    with Wire(address) as tcp:
        welcome = tcp.greet(token=token)
    local = socket.socket(socket.AF_UNIX)
    local.connect(b"\0" + welcome.shm_socket)
    wire = Wire(local)
    wire.greet(token=welcome.shm_ticket)
    return wire


class Wire:
    """One end of a connection: to HOST:PORT, or one that was accepted."""

    def __init__(self, peer):
        if isinstance(peer, str):
            host, port = peer.rsplit(":", 1)
            peer = socket.create_connection((host, int(port)), WAIT_SECONDS)
        peer.settimeout(WAIT_SECONDS)
        if peer.family != socket.AF_UNIX:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = peer

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, data):
        self.socket.sendall(data)

    def read(self, size):
        data = bytearray()
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data))):
                raise EOFError
            data += more
        return bytes(data)

    def receive(self):
        magic, kind, length = HEADER.unpack(self.read(HEADER.size))
        assert magic == MAGIC
        return Type(kind), self.read(length)

    def expect(self, expected):
        kind, body = self.receive()
        assert kind == expected, body
        return body

    def greet(self, *args, **options):
        self.send(hello(*args, **options))
        body = self.expect(Type.WELCOME)
        *fields, name_bytes = _WELCOME.unpack_from(body)
        name, rest = body[_WELCOME.size :][:name_bytes], body[_WELCOME.size + name_bytes :]
        return Welcome(*fields, name, rest[2:][: int.from_bytes(rest[:2], "little")])

    def map_arena(self):
        """The descriptor of the arena's file, and the arena's offset and size in it."""
        self.send(frame(Type.MAP))
        data, (file,), _, _ = socket.recv_fds(self.socket, 64, 1)
        assert HEADER.unpack_from(data) == (MAGIC, Type.ARENA, 16)
        return file, *struct.unpack_from("<QQ", data, HEADER.size)

    def refusal(self):
        """The code and the message of an ERROR frame."""
        body = self.expect(Type.ERROR)
        return Code(int.from_bytes(body[:2], "little")), body[4:].decode()

    def drain(self):
        """Reads until the peer hangs up, and returns how many bytes came."""
        total = 0
        try:
            while more := self.socket.recv(1 << 20):
                total += len(more)
        except ConnectionResetError:
            pass
        return total
