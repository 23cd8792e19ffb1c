"""Gets that the client copies from its own mapping of the node's arena, under a lease."""

import contextlib
import ctypes
import errno
import mmap
import multiprocessing
import os
import re
import resource
import signal
import struct
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import ctxmem
from tests.client.common import BLOCK, KIB, MIB, assert_hits, memory, new_cache, statuses, store
from tests.support import (
    POISON,
    WAIT_SECONDS,
    assert_blocks,
    contents,
    eventually,
    new_keys,
    run_cli,
    wire,
)
from tests.support.processes import exit_status, forked
from tests.support.wire import Type

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture
def connect():
    """Always over shared memory, whichever transports the run is for."""
    with contextlib.ExitStack() as clients:
        yield lambda node: clients.enter_context(
            ctxmem.connect(node.address, "shm", timeout=WAIT_SECONDS)
        )


def arena_mappings():
    """The permissions and the flags of this process's mappings of arenas."""
    pattern = r"^\S+ (\S+) .*memfd:ctxmem-arena.*\n(?:.*\n)*?VmFlags: (.*)"
    return re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE)


@contextlib.contextmanager
def arena_file(node):
    with wire.over_unix_socket(node.address) as peer:
        file, offset, size = peer.map_arena()
    try:
        yield file, offset, size
    finally:
        os.close(file)


def is_frame(data, kind):
    return wire.HEADER.unpack_from(data)[1] == kind


@pytest.mark.parametrize("kind", ["plain", "registered"])
@pytest.mark.parametrize("block_bytes", [100, BLOCK, 2 * MIB + 77])
def test_the_callers_own_memory_gets_one_copy(client, shared_node, kind, block_bytes):
    cache = new_cache(client, block_bytes)
    keys, buffer = store(cache, 5), memory(client, kind, 5 * block_bytes)
    ours, theirs = client.counters(), shared_node.counters()["get_mapped_bytes_total"]
    assert_hits(cache, keys, buffer)
    assert client.counters() == ours | {"mapped_bytes": len(buffer)}
    assert shared_node.counters()["get_mapped_bytes_total"] == theirs + len(buffer)


def test_layers_of_blocks_go_to_scattered_pages_around_a_miss(client, cache):
    keys = new_keys(3)
    blocks = contents(keys, BLOCK)
    assert cache.put(keys[::2], blocks[::2].copy(), chain=False).ok.all()
    parts = np.full((4, 8, 4 * KIB), POISON, np.uint8)
    pages = ctxmem.Pages(list(parts), [6, 1, 3])
    assert cache.get(keys, pages, span=(KIB, 17 * KIB)).ok.tolist() == [True, False, True]
    expected = np.full_like(parts, POISON)
    for block, page in ((0, 6), (2, 3)):
        expected[:, page] = blocks[block, KIB : 17 * KIB].reshape(4, -1)
    assert np.array_equal(parts, expected)
    assert client.counters()["mapped_bytes"] == 32 * KIB


@pytest.mark.parametrize(("size", "counter"), [(MIB, "mapped_bytes"), (5 * MIB, "staged_bytes")])
def test_a_block_in_too_many_pieces_for_one_frame_is_staged(connect, start_node, size, counter):
    client = connect(start_node("--dram", "12MiB", "--policy", "lru"))
    crumbs, keys = new_cache(client, 64), new_keys(12 * MIB // 64)
    assert crumbs.put(keys, np.ones(12 * MIB, np.uint8), chain=False).ok.all()
    # Every other one is now the first to be evicted, which leaves holes of 64 bytes.
    assert crumbs.get(keys[::2], np.empty(6 * MIB, np.uint8)).ok.all()
    cache = new_cache(client, size)
    block, before = store(cache, 1), client.counters()
    assert_hits(cache, block)
    assert client.counters() == before | {counter: before[counter] + size}


def test_a_client_frozen_under_a_lease_holds_nothing_and_misses(connect, start_node):
    node = start_node("--dram", "8MiB", "--policy", "lru", config="stall_timeout = 0.5")
    cache = new_cache(connect(node), 6 * MIB, "frozen")
    keys, buffer = store(cache, 1), np.frombuffer(mmap.mmap(-1, 6 * MIB), np.uint8)
    expected = contents(keys, 6 * MIB).ravel()
    outcomes = multiprocessing.get_context("fork").SimpleQueue()

    def get_until_a_miss():
        own = new_cache(connect(node), 6 * MIB, "frozen")
        while True:
            buffer[:] = ~expected
            if not (result := own.get(keys, buffer)).ok.all():
                return outcomes.put(statuses(result))
            assert np.array_equal(buffer, expected)

    def freeze_in_mid_copy():
        os.kill(child.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if buffer[0] == expected[0] and buffer[-1] == ~expected[-1] and node.counters()["pins"]:
            return True
        os.kill(child.pid, signal.SIGCONT)
        return False

    with forked(get_until_a_miss) as child:
        eventually(freeze_in_mid_copy)
        assert node.at_rest()["stalled_clients_total"] == 1
        store(cache, 1)  # takes the place of the block that was being copied
        assert cache.lookup(keys) == 0
        os.kill(child.pid, signal.SIGCONT)
        assert exit_status(child) == 0
    assert outcomes.get() == {"UNAVAILABLE"}
    assert not np.array_equal(buffer, expected)


def test_a_get_ends_only_once_the_node_has_released_its_blocks(connect, relay, shared_node):
    cache = new_cache(connect(relay))
    keys, buffer = store(cache, 2), np.empty(2 * BLOCK, np.uint8)
    relay.hold(Type.RELEASE)
    get = cache.submit_get(keys, buffer)
    relay.wait_for_a_held_frame()
    assert shared_node.counters()["pins"] == 2 and not get.done()
    relay.release()
    assert get.result().ok.all() and shared_node.counters()["pins"] == 0
    assert_blocks(keys, buffer, BLOCK)


def test_a_copy_that_is_not_confirmed_in_time_is_a_miss(connect, relay, shared_node):
    cache = new_cache(connect(relay))
    keys, buffer = store(cache, 2), np.empty(2 * BLOCK, np.uint8)
    relay.hold(Type.RELEASE)
    assert statuses(cache.get(keys, buffer, deadline=1)) == {"DEADLINE"}
    buffer[:] = POISON
    relay.release_late()
    shared_node.at_rest()
    assert (buffer == POISON).all()


@pytest.mark.parametrize(
    "extent",
    [(64 * MIB - BLOCK + 1, BLOCK), (2**64 - 1, BLOCK), (0, BLOCK + 1), (0, BLOCK - 1), (0, 0)],
)
def test_a_wrong_extent_is_a_miss_that_writes_nothing(connect, relay, extent):
    client = connect(relay)
    cache = new_cache(client)
    keys, buffer = store(cache, 1), memory(client, "plain", 2 * BLOCK)
    relay.edit_answer = lambda data, files: (
        data[:-16] + struct.pack("<QQ", *extent) if is_frame(data, Type.LEASED) else data,
        files,
    )
    assert statuses(cache.get(keys, buffer)) == {"UNAVAILABLE"}
    assert (buffer == POISON).all()


@pytest.mark.parametrize("fault", ["no descriptor", "past the file"])
def test_an_arena_that_cannot_be_mapped_costs_a_second_copy(connect, relay, caplog, fault):
    def spoil(data, files):
        if not is_frame(data, Type.ARENA):
            return data, files
        if fault == "past the file":
            return data[:-8] + struct.pack("<Q", 1 << 40), files
        os.close(files[0])
        return data, []

    relay.edit_answer = spoil
    client = connect(relay)
    cache = new_cache(client)
    assert_hits(cache, store(cache, 40))
    assert client.counters()["mapped_bytes"] == 0
    assert "cannot map the node's arena" in caplog.text


def test_a_process_without_the_address_space_falls_back(connect, shared_node):
    def get():
        client = connect(shared_node)
        cache = new_cache(client)
        keys = store(cache, 1)
        used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (used + 32 * MIB, resource.RLIM_INFINITY))
        assert_hits(cache, keys)
        assert client.counters()["mapped_bytes"] == 0

    with forked(get) as child:
        assert exit_status(child) == 0


def test_the_mapping_is_read_only_and_stays_out_of_children_and_dumps(connect, node):
    before = arena_mappings()
    client = connect(node)
    cache = new_cache(client)
    keys = store(cache, 100)
    assert arena_mappings() == before
    assert_hits(cache, keys)
    [(permissions, flags)] = (Counter(arena_mappings()) - Counter(before)).elements()
    assert permissions == "r--s" and {"dd", "dc"} <= set(flags.split())

    def in_the_child():
        assert (permissions, flags) not in arena_mappings()
        assert_hits(cache, keys)
        assert client.counters()["mapped_bytes"] == 100 * BLOCK

    with forked(in_the_child) as child:
        assert exit_status(child) == 0
    client.close()
    assert arena_mappings() == before


def test_an_idle_client_unmaps_a_dead_node_and_maps_its_successor(connect, node):
    before = arena_mappings()
    client = connect(node)
    cache = new_cache(client)
    assert_hits(cache, store(cache, 1))
    assert arena_mappings() != before
    node.kill()
    eventually(lambda: arena_mappings() == before)
    node.start()
    eventually(lambda: client.nodes)
    assert_hits(cache, store(cache, 1))
    assert client.counters()["mapped_bytes"] == 2 * BLOCK


def test_a_purge_erases_the_bytes_from_the_file(connect, node):
    cache = new_cache(connect(node))
    purged, kept = store(cache, 2, session="gone"), store(cache, 2, session="kept")
    assert_hits(cache, purged)

    def pages_found(keys):
        arena = os.pread(file, size, offset)
        return {page.tobytes() in arena for page in contents(keys, BLOCK).reshape(-1, 16 * KIB)}

    with arena_file(node) as (file, offset, size):
        assert pages_found(purged) == {True}
        assert run_cli("purge", "--node", node.address, "--session", "gone").returncode == 0
        assert (pages_found(purged), pages_found(kept)) == ({False}, {True})


def test_a_purge_erases_the_bytes_of_blocks_that_had_expired(connect, node):
    cache = new_cache(connect(node))
    keys = store(cache, 2, session="gone", ttl=0.05)
    eventually(lambda: node.counters()["blocks"] == 0)
    start = contents(keys, BLOCK).ravel()[:KIB].tobytes()
    with arena_file(node) as (file, offset, size):
        assert start in os.pread(file, size, offset)
        assert run_cli("purge", "--node", node.address, "--session", "gone").returncode == 0
        assert start not in os.pread(file, size, offset)


def test_no_client_can_write_to_the_arena(shared_node):
    libc = ctypes.CDLL(None, use_errno=True)
    punch_hole = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
    page = ctypes.c_size_t(mmap.PAGESIZE)

    def assert_unwritable(descriptor):
        for attempt in (
            lambda: mmap.mmap(descriptor, size),
            lambda: os.pwrite(descriptor, b"x", offset),
            lambda: os.ftruncate(descriptor, 0),
        ):
            with pytest.raises(OSError):
                attempt()
        assert libc.fallocate(descriptor, punch_hole, ctypes.c_long(offset), page) == -1
        view = np.frombuffer(mmap.mmap(descriptor, size, prot=mmap.PROT_READ), np.uint8)
        address = ctypes.c_void_p(view.ctypes.data)
        assert libc.mprotect(address, page, mmap.PROT_READ | mmap.PROT_WRITE) == -1
        assert ctypes.get_errno() == errno.EACCES

    with arena_file(shared_node) as (file, offset, size):
        assert_unwritable(file)
        with Path(f"/proc/self/fd/{file}").open("r+b", buffering=0) as reopened:
            assert_unwritable(reopened.fileno())
