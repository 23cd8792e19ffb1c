"""Names, entries, padding and pins are charged to the tenant that causes them."""

import numpy as np
import pytest

from ctxmem.v1 import control_pb2 as pb
from tests.security.support import call, connect, tenants, usage
from tests.support import contents, new_keys
from tests.support.conversations import BLOCK, count_whole, open_cache, put

MIB = 1 << 20
ONE_BYTE = np.zeros(1, np.uint8)
LONGEST = 1024


def long_sessions(client, count):
    cache = open_cache(client, "m" * LONGEST, 1)
    for number, key in enumerate(new_keys(count)):
        cache.put(key[None], ONE_BYTE, session=f"{number:0{LONGEST}}")


def long_namespaces(client, count):
    for number, key in enumerate(new_keys(count // 2)):
        name = f"{number:0{LONGEST}}"
        client.namespace(name, name, 1, 1, name, name, name).put(key[None], ONE_BYTE)


def refused_puts(client, count):
    """Each leaves an entry for its parent, and one for its last key."""
    cache, keys = open_cache(client, block_bytes=2 * MIB), new_keys(count)
    block = np.zeros(2 * MIB, np.uint8)
    for number, key in enumerate(keys):
        cache.put(key[None], block, parent=key[::-1].copy(), session=f"{number:0{LONGEST}}")


def tiny_blocks(client, count):
    keys = new_keys(40 * count)
    open_cache(client, block_bytes=1).put(keys, np.zeros(len(keys), np.uint8), chain=False)


def flushed_bytes(client, count):
    cache = open_cache(client, block_bytes=1)
    for key in new_keys(count):
        cache.put(key[None], ONE_BYTE)
        client.flush()


@pytest.mark.parametrize("flood", [long_sessions, long_namespaces, tiny_blocks, flushed_bytes])
def test_tiny_blocks_push_nobody_off_flash(start_node, flood, tmp_path):
    config = tenants(quiet="", loud="")
    node = start_node("--dram", "2MiB", "--flash", f"{tmp_path}:16MiB", config=config)
    with connect(node, "quiet") as quiet, connect(node, "loud") as loud:
        chains = [put(open_cache(quiet), new_keys(16)) for _ in range(5 * MIB // BLOCK // 16)]
        assert quiet.flush()
        flood(loud, 3500)
        loud.flush()
        assert call(node, "admin", "GetStatus").counters["reclaimed_segments_total"]
        assert count_whole(open_cache(quiet), chains) == len(chains)


def test_tiny_blocks_push_nobody_out_of_dram(start_node):
    node = start_node("--dram", "2MiB", config=tenants(quiet="", loud=""))
    with connect(node, "quiet") as quiet, connect(node, "loud") as loud:
        chains = [put(open_cache(quiet), new_keys(16)) for _ in range(3)]
        tiny_blocks(loud, 2000)
        assert usage(node, "loud")["evicted_blocks_total"]
        assert count_whole(open_cache(quiet), chains) == len(chains)


@pytest.mark.parametrize(
    ("flood", "bytes_an_entry"),
    [(long_sessions, 1024), (long_namespaces, 5000), (refused_puts, 512), (tiny_blocks, 256)],
)
def test_a_quota_bounds_entries_and_names(start_node, flood, bytes_an_entry):
    node = start_node(config=tenants(loud='quota = "1MiB"'))
    with connect(node, "loud") as loud:
        flood(loud, 3000)
    entries = call(node, "admin", "GetStatus").counters["index_entries"]
    assert 0.5 * MIB < entries * bytes_an_entry <= 1.05 * MIB


def test_names_have_a_limit_without_a_quota_too(start_node):
    node = start_node("--dram", "8MiB", config=tenants(quiet="", loud=""))
    with connect(node, "quiet") as quiet, connect(node, "loud") as loud:
        chain = put(open_cache(quiet, "q" * LONGEST), new_keys(16), session="s" * LONGEST)
        long_namespaces(loud, 4000)
        assert 3 * MIB < usage(node, "loud")["blocks"] * 5 * LONGEST < 4.1 * MIB
        assert count_whole(open_cache(quiet, "q" * LONGEST), [chain]) == 1


@pytest.mark.parametrize("selector", [{"tenant": "loud"}, {"session": "empty-0"}], ids=str)
def test_a_tenant_has_its_share_of_the_pins_and_a_purge_ends_them(start_node, selector):
    node = start_node(config=tenants(quiet='quota = "32MiB"', loud='quota = "1MiB"'))
    with connect(node, "quiet") as quiet, connect(node, "loud") as loud:
        assert sum(loud.session(f"empty-{i}").pin(3600) for i in range(1100)) == 65536 // 64
        keys = new_keys(4)
        assert open_cache(quiet).put(keys, contents(keys, BLOCK), session="mine").ok.all()
        assert quiet.session("mine").pin(3600)
        call(node, "admin", "Purge", selector=pb.Selector(**selector))
        assert loud.session("another").pin(3600)
    assert usage(node, "quiet")["pinned_bytes"] == 4 * BLOCK
