import pytest

import ctxmem
from ctxmem.cli.remote import call
from ctxmem.v1 import control_pb2 as pb
from tests.support import eventually
from tests.tiers.support import BLOCK

IDENTITY = {"model": "test/model@1", "dtype": "uint8", "block_tokens": 16, "block_bytes": BLOCK}


def prefetch(rig, **request):
    request = pb.PrefetchRequest(**request)
    return call(rig.node.address, "Prefetch", request, pb.PrefetchResponse).blocks


def loaded(rig):
    """How many blocks DRAM holds once every prefetch has ended."""
    eventually(lambda: rig["prefetch_queued_blocks"] == 0)
    return rig.at_rest()["dram_blocks"]


def assert_warm(rig, keys):
    assert rig.get(keys).all()
    assert rig["get_cold_blocks_total"] == 0


def test_a_lookup_promotes_its_prefix_and_nothing_is_written_again(rig):
    keys = rig.start().store(40)
    assert rig.start().cache.lookup(keys[:30]) == 30
    assert loaded(rig) == rig["prefetched_blocks_total"] == 30
    assert_warm(rig, keys[:30])
    assert rig.client.flush()
    assert rig["flash_written_bytes_total"] == 0


def test_exists_promotes_the_leading_blocks_and_a_peek_none(rig):
    keys = rig.start().store(8)
    assert rig.start().cache.exists(keys, peek=True).all()
    assert loaded(rig) == 0
    keys[5] ^= 1
    assert rig.cache.exists(keys).sum() == 7
    assert loaded(rig) == 5


def test_with_prefetch_off_only_the_call_promotes(rig):
    keys = rig.start().store(8)
    assert rig.start(prefetch=False).cache.lookup(keys) == 8
    assert loaded(rig) == 0
    assert prefetch(rig, identity=IDENTITY, keys=keys.tobytes()) == 8 == loaded(rig)
    assert prefetch(rig, identity=IDENTITY, keys=keys.tobytes()) == 0
    assert_warm(rig, keys)


def test_a_session_comes_with_the_prefix_that_it_shares(rig):
    shared = rig.start().store(5, session="first")
    own = rig.store(7, session="second", parent=shared[-1])
    rig.store(3, session="third")
    assert prefetch(rig.start(), session="nobody") == 0
    assert prefetch(rig, session="second") == 12 == loaded(rig)
    assert_warm(rig, shared)
    assert_warm(rig, own)


def test_of_a_prefix_larger_than_dram_the_head_is_loaded_and_all_is_served(rig):
    keys = rig.start().store(160)
    assert rig.start(dram="1MiB").cache.lookup(keys) == 160
    assert loaded(rig) == 56  # seven eighths of DRAM
    assert_warm(rig, keys[:56])
    assert rig.get(keys).all()


def test_a_request_names_a_session_or_keys(rig):
    rig.start(flash=[])
    for request in [
        {},
        {"session": "s", "identity": IDENTITY},
        {"session": "s", "keys": b"k" * 16},
    ]:
        with pytest.raises(ctxmem.UsageError, match="either a session"):
            prefetch(rig, **request)
    assert prefetch(rig, session="s") == 0
