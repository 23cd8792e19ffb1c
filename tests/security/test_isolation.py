"""Another tenant, with the same keys, namespace and session, sees and changes nothing."""

import uuid

import numpy as np
import pytest

import ctxmem
from ctxmem.types.identity import Identity
from ctxmem.v1 import control_pb2 as pb
from tests.security.support import call, connect, tenants, token
from tests.support import POISON, contents, new_keys, wire
from tests.support.conversations import BLOCK, is_whole, open_cache, put
from tests.support.wire import Code, Type, Wire


@pytest.fixture(scope="session")
def node(start_lasting_node, tmp_path_factory):
    flash = f"{tmp_path_factory.mktemp('flash')}:64MiB"
    return start_lasting_node("--flash", flash, config=tenants(default="", alpha="", beta=""))


@pytest.fixture
def model():
    return uuid.uuid4().hex


def identity(model):
    return {"model": model, "dtype": "uint8", "block_tokens": 4, "block_bytes": BLOCK}


@pytest.mark.parametrize("pair", ["alpha beta", "default beta", "alpha default"])
@pytest.mark.parametrize("blocks", [3, 200])
def test_through_each_call_and_mover(node, transport, model, pair, blocks):
    with (
        connect(node, pair.split()[0], transport) as a,
        connect(node, pair.split()[1], transport) as b,
    ):
        own, other = open_cache(a, model), open_cache(b, model)
        keys = put(own, new_keys(blocks), session=model)
        assert a.flush()
        assert a.session(model).pin(60)

        assert other.lookup(keys) == other.submit_lookup(keys).result() == 0
        assert not other.exists(keys).any()
        assert not other.exists(keys, peek=True).any()
        for buffer in (b.alloc(blocks * BLOCK), np.empty(blocks * BLOCK, np.uint8)):
            buffer[:] = POISON
            assert not other.get(keys, buffer).ok.any()
            assert not other.get(keys, buffer, span=(8, 16)).ok.any()
            assert (buffer == POISON).all()
        session = b.session(model)
        assert session.prefetch() == session.demote() == session.release() == 0
        assert call(node, pair.split()[0], "GetStatus").counters["pinned_bytes"] == blocks * BLOCK

        theirs = ~contents(keys, BLOCK)
        assert other.put(keys, theirs, session=model).ok.all()
        assert b.flush()
        assert a.session(model).demote() == session.demote() == blocks  # so both read from flash
        assert is_whole(own, keys)
        buffer = np.empty_like(theirs)
        assert other.get(keys, buffer).ok.all()
        assert (buffer == theirs).all()


def test_through_each_frame_that_tells_of_blocks(node, model):
    with connect(node, "alpha") as client:
        keys = put(open_cache(client, model), new_keys(3))
    space = Identity(**identity(model)).encode()

    def answers(name, asked):
        query = wire.text(space) + wire.listing(asked, 16)
        with Wire(node.address) as peer:
            peer.greet(token=token(name).encode())
            for kind in (Type.LOOKUP, Type.EXISTS, Type.PEEK, Type.SEEK, Type.PLACE, Type.TRACE):
                peer.send(
                    wire.frame(
                        kind, query + {Type.TRACE: bytes(4), Type.SEEK: b"\1"}.get(kind, b"")
                    )
                )
                yield peer.receive()

    unknown = list(answers("beta", new_keys(3)))
    assert list(answers("beta", keys)) == unknown
    assert all(a != b for a, b in zip(answers("alpha", keys), unknown, strict=True))

    with Wire(node.address) as peer:
        peer.greet(token=token("default").encode())
        peer.send(wire.lookup(space + b"alpha", keys))
        assert peer.refusal() == (Code.MALFORMED, "a namespace has extra bytes")


def test_through_each_grpc_call(node, model):
    selectors = [{"session": model}, {"model": model}, {"salt": model}]
    keys = new_keys(3)
    by_keys = {"identity": identity(model), "keys": keys.tobytes()}
    calls = [
        ("GetNodeInfo", {}),
        ("ListNamespaces", {}),
        ("Lookup", by_keys),
        ("Prefetch", by_keys),
        ("FindPrefix", {"model": model, "keys": keys.tobytes(), "prefetch": True}),
        *((method, {"session": model}) for method in ("Prefetch", "Demote", "Release")),
        ("Pin", {"session": model, "seconds": 1}),
        ("Hint", {"session": model, "reason": "PERSON"}),
        ("ListBlocks", {}),
        *(("ListBlocks", {"selectors": [selector]}) for selector in selectors),
        *(("Locate", {"selector": selector}) for selector in selectors),
        ("Locate", {"keys": keys.tobytes()}),
        ("ListTurns", {"session": model}),
        ("GetStatus", {}),
        ("GetClusterStatus", {}),
    ]
    admins = {"Purge", "Drain", "Forget", "Diagnose"}
    methods = pb.DESCRIPTOR.services_by_name["Control"].methods_by_name
    assert {method for method, _ in calls} | admins == set(methods)

    def view():
        replies = [call(node, "beta", method, **fields) for method, fields in calls]
        for namespace in replies[1].namespaces:  # its own lookups are counted
            namespace.ClearField("asked_blocks")
            namespace.ClearField("asked_unix_ms")
        return replies

    view()
    before = view()
    with connect(node, "alpha") as client:
        cache = open_cache(client, model)
        assert cache.lookup(keys) == 0
        put(cache, keys, session=model, salt=model)
        assert call(node, "alpha", "ListTurns", session=model).turns
        assert client.flush()
        assert view() == before
        assert call(node, "alpha", "Lookup", **by_keys).blocks == 3

        for method in admins:  # A tenant's own purges are in test_day_two.py.
            with pytest.raises(ctxmem.UsageError, match="needs the admin token"):
                call(node, "beta", method)
        for name in ("alpha", "nobody"):
            with pytest.raises(ctxmem.UsageError, match="naming another tenant"):
                call(node, "beta", "ListBlocks", selectors=[{"tenant": name}])
            with pytest.raises(ctxmem.UsageError, match="naming another tenant"):
                call(node, "beta", "Locate", keys=keys.tobytes(), tenant=name)
        assert is_whole(cache, keys)
