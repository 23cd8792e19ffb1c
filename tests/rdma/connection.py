"""An RDMA client written from the specification alone. Keep it free of ctxmem's own code."""

import socket

from tests.rdma.encoding import Body, listing, pack, string
from tests.rdma.verbs import Endpoint

MAGIC = 0x5843
ERROR, HELLO, WELCOME, LOOKUP, PREFIX = range(5)
GET, BLOCKS, PUT, PUT_STATE, FILL, COMMIT = range(7, 13)
RDMA_CONNECT, PROBE, DONE, OPEN, PART = range(17, 22)
OK, MISSING, WANTED = 0, 1, 255
MALFORMED, TRANSPORT = 1, 4
WHOLE = pack("II", 0, 0)
TIMEOUT_MS = 10_000


class NodeError(Exception):
    def __init__(self, code, message):
        super().__init__(code, message)
        self.code = code


class Connection:
    def __init__(self, address):
        host, port = address.rsplit(":", 1)
        self._socket = socket.create_connection((host, int(port)), timeout=60)
        self._stream = self._socket.makefile("rb")
        welcome = self._ask(HELLO, pack("HH", 1, 1) + string(""), WELCOME)
        version, self.boot_id, _, _, _, rdma = welcome.take("HQHHH?")
        assert (version, rdma) == (1, True)
        self._endpoint = Endpoint()
        self._endpoint.connect(self._ask(RDMA_CONNECT, self._endpoint.offer(), RDMA_CONNECT))
        self.register = self._endpoint.register

    def probe(self, segment):
        self._ask(PROBE, segment.encode(), DONE)

    def lookup(self, space, keys):
        return self._ask(LOOKUP, space.encode() + listing(keys), PREFIX).take("I")[0]

    def get(self, space, keys, segments):
        """The statuses and the sizes."""
        body = space.encode() + pack("I", TIMEOUT_MS) + listing(keys) + _segments(segments)
        blocks = self._ask(GET, body + WHOLE, BLOCKS)
        return blocks.listing("B"), blocks.listing("I")

    def open(self, space, keys):
        body = space.encode() + pack("I", TIMEOUT_MS) + listing(keys)
        blocks = self._ask(OPEN, body + WHOLE, BLOCKS)
        return blocks.listing("B"), blocks.listing("I")

    def part(self, segment):
        self._ask(PART, segment.encode(), DONE)

    def put(self, space, keys, sizes=None, salt_root=b""):
        """Starts a chain, and returns the first statuses."""
        sizes = [pack("I", size) for size in sizes or [space.block_bytes] * len(keys)]
        body = space.encode() + pack("I", TIMEOUT_MS) + string("") + string(salt_root)
        body += pack("Q?", 0, True) + listing([]) + listing(keys) + listing(sizes)
        return _statuses(self._ask(PUT, body, PUT_STATE))

    def fill(self, segments):
        body = pack("?", False) + _segments(segments) + string("")
        return _statuses(self._ask(FILL, body, PUT_STATE))

    def fill_to_confirm(self, segments):
        self._ask(FILL, pack("?", True) + _segments(segments) + string(""), DONE)

    def commit(self):
        return _statuses(self._ask(COMMIT, b"", PUT_STATE))

    def closed_by_node(self):
        return self._stream.read(1) == b""

    def close(self):
        self._stream.close()
        self._socket.close()
        self._endpoint.close()

    def _ask(self, kind, body, expected):
        self._socket.sendall(pack("HHI", MAGIC, kind, len(body)) + body)
        magic, kind, length = Body(self._stream.read(8)).take("HHI")
        assert magic == MAGIC
        answer = Body(self._stream.read(length))
        if kind == ERROR:
            raise NodeError(answer.take("H")[0], answer.string().decode())
        assert kind == expected
        return answer


def _segments(segments):
    return listing([segment.encode() for segment in segments])


def _statuses(put_state):
    put_state.take("QQ")
    return put_state.listing("B")
