"""A process that has run out of mappings, descriptors, memory or threads gets misses, and lives."""

import contextlib
import ctypes
import mmap
import os
import resource
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

import ctxmem
from tests.client.common import BLOCK, assert_hits, new_cache, store
from tests.support import POISON, WAIT_SECONDS, assert_blocks, eventually
from tests.support.processes import exit_status, forked
from tests.support.wire import Type

PAGE = mmap.PAGESIZE


def mappings():
    return Path("/proc/self/maps").read_text().count("\n")


def test_timeouts_into_scattered_pages_take_a_bounded_number_of_mappings(connect, relay):
    layers, pages, blocks = 16, 2048, 64
    client, rng = connect(relay), np.random.default_rng(1)
    cache = new_cache(client, layers * PAGE)
    keys = store(cache, blocks)
    memory = client.alloc(layers * pages * PAGE).reshape(layers, pages, PAGE)
    pool, before = ctxmem.Pages(list(memory)), mappings()
    for _ in range(8):
        chosen = rng.permutation(pages)[:blocks]
        eventually(lambda chosen=chosen: cache.get(keys, pool.select(chosen)).ok.all())
        assert_blocks(keys, np.hstack(list(memory[:, chosen])), layers * PAGE)
        relay.hold(Type.GET)
        cache.get(keys, pool.select(chosen), deadline=0.2)
        memory[:] = POISON
        relay.release_late()
        assert (memory == POISON).all()
    assert mappings() < before + 5000


@contextlib.contextmanager
def no_mappings():
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_ssize_t
    pages = 2 * int(Path("/proc/sys/vm/max_map_count").read_text())
    start = libc.mmap(
        None, ctypes.c_size_t(pages * PAGE), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0
    )
    for page in range(0, pages, 2):
        if libc.mprotect(ctypes.c_void_p(start + page * PAGE), PAGE, mmap.PROT_READ):
            break
    while libc.mmap(None, PAGE, 0, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS, -1, 0) != -1:
        pass
    yield
    libc.munmap(ctypes.c_void_p(start), ctypes.c_size_t(pages * PAGE))


@contextlib.contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    yield
    resource.setrlimit(kind, before)


def no_descriptors():
    return limited(resource.RLIMIT_NOFILE, 3)


def no_address_space():
    """Which also leaves no room for a thread's stack."""
    return limited(resource.RLIMIT_AS, psutil.Process().memory_info().vms)


@pytest.mark.parametrize("shortage", [no_mappings, no_descriptors, no_address_space])
def test_a_shortage_costs_only_misses(transport, victim, shortage):
    def engine():
        client = ctxmem.connect(victim.address, transport, timeout=WAIT_SECONDS)
        cache, target, own = (
            new_cache(client),
            client.alloc(64 * BLOCK),
            np.empty(64 * BLOCK, np.uint8),
        )
        keys = store(cache, 4)
        assert_hits(cache, keys, target)
        many = np.tile(keys, (16, 1))
        os.kill(victim.process.pid, signal.SIGSTOP)
        eventually(lambda: all(t.status() == "stopped" for t in threads_of(victim.process.pid)))
        with shortage():
            assert not cache.get(keys, target, deadline=0.3).ok.any()
            target[:] = POISON
            os.kill(victim.process.pid, signal.SIGCONT)
            cache.get(many, own)
            cache.submit_get(many, own).result(WAIT_SECONDS)
            cache.submit_lookup(keys).result(WAIT_SECONDS)
        eventually(lambda: cache.lookup(keys) == 4)
        assert (target == POISON).all()
        assert_hits(cache, keys, target)

    with forked(engine) as process:
        assert exit_status(process) == 0


def threads_of(pid):
    return [psutil.Process(thread.id) for thread in psutil.Process(pid).threads()]
