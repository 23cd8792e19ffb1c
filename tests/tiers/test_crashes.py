"""Power cuts, kill -9, and an index that is lost: flushed blocks return, purged ones do not."""

import random
import shutil
import threading
import time

import numpy as np
import pytest

import ctxmem
from ctxmem.index.database import Database, Indexed
from ctxmem.index.manifest import ROW, Manifest, Origin
from ctxmem.index.selectors import Selector
from ctxmem.types.identity import Identity
from tests.support import WAIT_SECONDS, contents, eventually, new_keys, run_cli
from tests.tiers.disks import FailingDisk, PowerDisk, WatchedDisk
from tests.tiers.support import BLOCK, flip_bit, get, namespace, put, segments


class Promises:
    """By session. What is neither flushed nor purged may return or not, but never wrong."""

    def __init__(self):
        self.keys, self.flushed, self.purged = {}, set(), set()

    def check(self, cache):
        for session, keys in self.keys.items():
            ok = get(cache, keys)
            assert ok.all() or session not in self.flushed, f"{session} is lost"
            assert not ok.any() or session not in self.purged, f"{session} is back"


def work_until_the_cut(rig, disk, promises, rng):
    """Only a reply that came before the cut is a promise."""
    unflushed = set()
    while not disk.cut:
        session = f"session {len(promises.keys)}"
        keys = new_keys(rng.choice([1, 5, 40]))
        promises.keys[session] = put(rig.cache, keys, session=session)
        unflushed.add(session)
        if rng.random() < 0.6:
            assert rig.client.flush()
            promises.flushed |= set() if disk.cut else unflushed
            unflushed = set()
        if rng.random() < 0.2 and not disk.cut:
            # The blocks that fill the drive have no session, so no purge could name them.
            session = rng.choice([name for name in promises.keys if name != "old"][-8:])
            promises.flushed.discard(session)
            unflushed.discard(session)
            assert not rig.purge(session=session).failures
            promises.purged |= set() if disk.cut else {session}


@pytest.mark.parametrize(("seed", "full"), [(0, False), (1, False), (2, True)])
def test_power_cuts_one_after_another(rig, seed, full):
    """Cuts also fall in the first start, in recovery, and with a full drive in hand-downs."""
    rng, promises = random.Random(seed), Promises()
    if full:
        promises.keys["old"] = rig.start(WatchedDisk(), **rig.with_object).store(850)
        promises.flushed.add("old")
        rig.stop()
    handed_down = not full
    for cut in range(200):
        # Where a cut falls depends on the threads too.
        if cut >= 16 and promises.flushed and promises.purged and handed_down:
            break
        step = rng.randrange(1, 150 if full else 10 + 8 * cut)
        disk = PowerDisk([rig.flash, rig.object, rig.state], rig.state / "index", rng, step)
        rig.start(disk, **rig.with_object)
        promises.check(rig.cache)
        handed_down = handed_down or rig["object_blocks"]
        work_until_the_cut(rig, disk, promises, rng)
        rig.stop()
        disk.restore()
    promises.check(rig.start(WatchedDisk()).cache)
    assert promises.flushed and promises.purged and handed_down
    assert rig.healthy()["damaged_blocks_total"] == 0
    assert not list(rig.object.glob("*.partial"))


def test_kill_9_under_load(start_node, tmp_path):
    flags = "--dram", "4MiB", "--flash", f"{tmp_path / 'flash'}:16MiB"
    node = start_node(*flags, "--object", f"file://{tmp_path / 'object'}")
    promises = Promises()

    def load(client):
        cache = namespace(client)
        while node.running:
            session, keys = f"session {len(promises.keys)}", new_keys(50)
            promises.keys[session] = keys
            stored = cache.put(keys, contents(keys, BLOCK).ravel(), session=session).ok.all()
            if stored and client.flush():
                promises.flushed.add(session)

    def kill_after(flushes, client):
        loader = threading.Thread(target=load, args=[client])
        loader.start()
        try:
            eventually(lambda: len(promises.flushed) >= flushes)
        finally:
            node.kill()
            loader.join()

    with ctxmem.connect(node.address, timeout=WAIT_SECONDS) as client:
        promises.keys["secret"] = put(namespace(client), 20, session="secret")
        assert client.flush()
        assert run_cli("purge", "--node", node.address, "--session", "secret").returncode == 0
        promises.purged.add("secret")
        kill_after(5, client)
    with ctxmem.connect(node.start().address, timeout=WAIT_SECONDS) as client:
        promises.check(namespace(client))
        kill_after(len(promises.flushed) + 20, client)
    shutil.rmtree(node.state / "index")
    with ctxmem.connect(node.start().address, timeout=WAIT_SECONDS) as client:
        promises.check(namespace(client))


def scramble(path):
    path.write_bytes(random.Random(0).randbytes(path.stat().st_size))


def flip(path):
    flip_bit(path, path.stat().st_size // 8)


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("damage", [scramble, flip, halve, lambda path: path.unlink()])
def test_a_damaged_index_is_rebuilt(rig, damage):
    rig.start(WatchedDisk(), flash=[f"{rig.flash}:256MiB"])
    cache = namespace(rig.client, block_bytes=64)
    kept = put(cache, 200, session="kept")  # enough for a blob file
    # In a segment of their own: a purge would move them to an open one, which is not yet indexed.
    cache = namespace(rig.start(WatchedDisk()).client, block_bytes=64)
    for number, pattern in enumerate(["*.blob", "*.sst", "*.log", "MANIFEST-*", "CURRENT"]):
        doomed = put(cache, 8, session=f"doomed {number}")
        rig.start(WatchedDisk()).stop()
        for path in (rig.state / "index").glob(pattern):
            if path.stat().st_size:
                damage(path)
        cache = namespace(rig.start(WatchedDisk()).client, block_bytes=64)
        assert get(cache, kept).all() and get(cache, doomed).all(), pattern
        reply = rig.purge(session=f"doomed {number}")
        assert (reply.blocks, list(reply.failures)) == (8, []), pattern
        index = rig.node._cold.segments.index
        eventually(lambda: index.holding(Selector("session", b"kept")))  # noqa: B023
        assert rig["index_resets_total"] <= 1, pattern


def test_a_damaged_view_does_not_pass_for_an_empty_one(tmp_path):
    """A purge would take its word, and erase nothing."""
    origin = Origin(Identity("m", "uint8", 1, 1).encode(), b"secret", b"", 0)
    selector, index = Selector("session", b"secret"), Database(tmp_path)
    index.add(7, Indexed("flash", 1, b""), Manifest([origin], np.zeros(1, ROW)))
    index.close()
    Database(tmp_path).close()
    (view,) = (path for path in tmp_path.glob("*.sst") if selector.digest in path.read_bytes())
    flip_bit(view, view.read_bytes().index(selector.digest))
    index = Database(tmp_path)
    assert index.holding(selector) == set()
    assert index.resets == 1
    index.close()


def test_a_closed_index_stays_closed(tmp_path):
    index = Database(tmp_path)
    index.close()
    index.set_note("late", 1)
    successor = Database(tmp_path)
    assert (successor.note("late"), successor.resets) == (None, 0)
    successor.close()


def test_the_node_serves_without_an_index(rig):
    keys = rig.start(WatchedDisk()).store(32, session="a")
    rig.stop()
    shutil.rmtree(rig.state / "index")
    (rig.state / "index").touch()
    assert rig.start(WatchedDisk()).get(keys).all()
    assert not rig.purge(session="a").failures
    assert not rig.start(WatchedDisk()).get(keys).any()


@pytest.mark.parametrize("damaged", ["state", "flash"])
def test_either_copy_of_the_tombstones_is_enough_and_mends_the_other(rig, damaged):
    rig.start(WatchedDisk())
    kept, purged = rig.store(8), rig.store(8, session="a")
    rig.stop()
    unerased = {path: path.read_bytes() for path in segments(rig.flash)}
    assert not rig.start(WatchedDisk()).purge(session="a").failures
    for directory in sorted([rig.state, rig.flash], key=lambda path: path.name != damaged):
        rig.stop()
        shutil.rmtree(rig.state / "index")
        flip_bit(directory / "tombstones", 12)
        for path, data in unerased.items():
            path.write_bytes(data)
        assert not rig.start(WatchedDisk()).get(purged).any()
        assert rig.get(kept).all()


def test_a_purge_reaches_an_absent_drive_though_the_clock_was_set_back(rig, monkeypatch):
    keys = rig.start(WatchedDisk()).store(8, session="a")
    rig.stop()
    monkeypatch.setattr(time, "time_ns", lambda now=time.time_ns: now() - 3600 * 10**9)
    disk = FailingDisk()
    disk.fail("create open list", rig.flash)
    assert rig.start(disk).purge(session="a").failures
    assert not rig.start(WatchedDisk()).get(keys).any()
