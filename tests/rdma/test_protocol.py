"""A client that knows only the protocol's page works with the node and with the Python client."""

from random import randbytes

import pytest

from tests.rdma.connection import MALFORMED, MISSING, OK, WANTED, NodeError
from tests.rdma.encoding import root


def test_a_probe_writes_the_boot_id(connection):
    target = connection.register(bytes(10))
    connection.probe(target.segment(1, 8))
    assert target.contents() == b"\0" + connection.boot_id.to_bytes(8, "little") + b"\0"


def test_segments_form_one_stream_wherever_they_lie(connection, space):
    keys, data = space.keys(range(12)), randbytes(3 * 4096)
    source = connection.register(data[5001:] + data[:5001])
    assert connection.put(space, keys) == [WANTED] * 3
    assert connection.fill([source.segment(len(data) - 5001), source.segment()]) == [OK] * 3

    head, tail = connection.register(bytes(78)), connection.register(bytes(len(data)))
    segments = [head.segment(1), head.segment(0, 0), tail.segment()]
    assert connection.get(space, keys, segments) == ([OK] * 3, [4096] * 3)
    assert head.contents() == b"\0" + data[:77]
    assert tail.contents() == data[77:] + bytes(77)


def test_a_fill_has_no_gaps_and_a_get_has(connection, space):
    short, stored, last, absent = space.keys(range(16))
    blocks = {short: randbytes(100), stored: randbytes(4096), last: randbytes(4096)}
    assert connection.put(space, [stored]) == [WANTED]
    first = connection.register(blocks[stored])
    assert connection.fill([first.segment()]) == [OK]
    assert connection.put(space, [short, stored, last], [100, 4096, 4096]) == [WANTED, OK, WANTED]
    second = connection.register(blocks[short] + blocks[last])
    assert connection.fill([second.segment()]) == [OK] * 3

    target = connection.register(bytes(4 * 4096))
    answer = connection.get(space, [short, absent, stored, last], [target.segment()])
    assert answer == ([OK, MISSING, OK, OK], [100, 0, 4096, 4096])
    assert target.contents()[:100] == blocks[short]
    assert target.contents()[2 * 4096 :] == blocks[stored] + blocks[last]


def test_parts_pass_blocks_through_a_smaller_buffer(connection, space):
    first, absent, last = space.keys(range(12))
    data, staging = randbytes(2 * 4096), connection.register(bytes(5000))
    assert connection.put(space, [first, last]) == [WANTED] * 2
    staging.write(data[:5000], 5000)
    connection.part(staging.segment())
    rest = connection.register(data[5000:])
    assert connection.fill([rest.segment()]) == [OK] * 2

    assert connection.open(space, [last, absent, first]) == ([OK, MISSING, OK], [4096, 0, 4096])
    connection.part(staging.segment())
    assert staging.contents() == data[4096:] + data[:904]
    with pytest.raises(NodeError) as longer_than_the_rest:
        connection.part(staging.segment())
    assert longer_than_the_rest.value.code == MALFORMED


def test_a_confirmed_fill_is_read_at_done_and_stored_at_commit(open_connection, space):
    writer, reader = open_connection(), open_connection()
    keys, data = space.keys(range(4)), randbytes(4096)
    source, target = writer.register(data), reader.register(bytes(4096))
    assert writer.put(space, keys) == [WANTED]
    writer.fill_to_confirm([source.segment()])
    source.write(bytes(4096), 4096)
    assert reader.lookup(space, keys) == 0
    assert writer.commit() == [OK]
    assert reader.get(space, keys, [target.segment()]) == ([OK], [4096])
    assert target.contents() == data


TOKENS = [0, 2**32 - 1, *range(1000, 1032)]  # eight blocks, and two tokens over
derivations = pytest.mark.parametrize(
    ("salt", "extra"), [("", None), ("café", {3: b"image"})], ids=["plain", "salt-and-extra"]
)


@derivations
def test_the_python_client_gets_what_this_one_put(connection, client, cache, space, salt, extra):
    data = randbytes(8 * 4096)
    source, keys = connection.register(data), space.keys(TOKENS, salt, extra)
    assert connection.put(space, keys, salt_root=root(salt) if salt else b"") == [WANTED] * 8
    assert connection.fill([source.segment()]) == [OK] * 8

    target = client.alloc(len(data))
    assert list(cache.get(cache.keys(TOKENS, salt=salt, extra=extra), target).ok) == [True] * 8
    assert bytes(target) == data


@derivations
def test_this_client_gets_what_the_python_one_put(connection, cache, space, salt, extra):
    data = randbytes(8 * 4096)
    assert all(cache.put(cache.keys(TOKENS, salt=salt, extra=extra), bytearray(data)).ok)

    target, keys = connection.register(bytes(len(data))), space.keys(TOKENS, salt, extra)
    assert connection.lookup(space, keys) == 8
    assert connection.get(space, keys, [target.segment()]) == ([OK] * 8, [4096] * 8)
    assert target.contents() == data
