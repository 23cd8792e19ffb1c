import uuid

import pytest

import ctxmem
from tests.client.common import BLOCK, TINY_BYTES, assert_hits, new_cache, store
from tests.support import eventually

ROOM = TINY_BYTES // BLOCK
QUOTA = ROOM // 4


@pytest.fixture
def client(connect, tiny_node):
    return connect(tiny_node)


@pytest.fixture
def new_session(client):
    names = []

    def new():
        names.append(uuid.uuid4().hex)
        return names[-1], client.session(names[-1])

    yield new
    for name in names:
        client.session(name).release()


def flood(client):
    for _ in range(4):
        store(new_cache(client), ROOM // 2)


def test_a_pin_keeps_the_session_its_prefix_and_its_later_turns(client, cache, new_session):
    name, session = new_session()
    prefix = store(cache, 4)
    first = store(cache, 4, parent=prefix[-1], session=name)
    assert session.pin(600)
    second = store(cache, 4, parent=first[-1], session=name)
    unpinned = store(cache, 4)
    flood(client)
    for keys in (prefix, first, second):
        assert_hits(cache, keys)
    assert not cache.exists(unpinned).any()


def test_a_pin_expires(client, cache, new_session, tiny_node):
    name, session = new_session()
    keys = store(cache, 4, session=name)
    assert session.pin(0.05)
    eventually(lambda: tiny_node.counters()["pinned_sessions"] == 0)
    flood(client)
    assert not cache.exists(keys).any()


def test_a_pin_past_the_quota_changes_nothing(cache, new_session, tiny_node):
    (name, session), (other_name, other) = new_session(), new_session()
    store(cache, QUOTA - 1, session=name)
    store(cache, 2, session=other_name)
    assert session.pin(600)
    assert session.pin(900)
    assert not other.pin(600)
    assert tiny_node.counters()["pinned_bytes"] == (QUOTA - 1) * BLOCK
    assert session.release() == QUOTA - 1
    assert other.pin(600)


@pytest.mark.parametrize("action", ["demote", "release"])
def test_a_session_that_is_let_go_leaves_first(client, cache, new_session, action):
    name, session = new_session()
    flood(client)
    older = store(cache, ROOM // 4)
    keys = store(cache, ROOM // 4, session=name)
    assert session.pin(600)
    assert getattr(session, action)() == len(keys)
    store(cache, ROOM // 4 + 4)
    assert not cache.exists(keys).any()
    assert_hits(cache, older)


def test_releasing_a_session_spares_the_prefix_that_another_builds_on(client, cache, new_session):
    name, session = new_session()
    flood(client)
    shared = store(cache, 4, session=name)
    store(cache, 4, parent=shared[-1], session=name)
    store(cache, 4, parent=shared[-1], session="another")
    assert session.release() == 8
    store(cache, ROOM // 4)
    assert_hits(cache, shared)


def test_an_unknown_session_has_no_blocks(new_session):
    _, session = new_session()
    assert (session.prefetch(), session.demote(), session.release()) == (0, 0, 0)
    assert session.hint("tool_call")
    assert session.hint("person")


def test_an_outage_raises_nothing(offline):
    session = offline.session("s")
    assert (session.pin(1), session.hint("person"), session.prefetch()) == (False, False, 0)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda client: client.session(""),
        lambda client: client.session(None),
        lambda client: client.session("s" * 1025),
        lambda client: client.session("s").pin(0),
        lambda client: client.session("s").pin(86_401),
        lambda client: client.session("s").hint("tool"),
    ],
)
def test_mistakes(offline, mistake):
    with pytest.raises(ctxmem.UsageError):
        mistake(offline)
