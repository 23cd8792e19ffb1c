"""A drive's faults cost counted misses. The rest keeps serving, and the drive comes back."""

import errno
import fcntl
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import ctxmem
from ctxmem.tiers.format import HEADER_BYTES
from tests.support import WAIT_SECONDS, eventually
from tests.tiers.disks import FailingDisk, WatchedDisk, files_in
from tests.tiers.support import BLOCK, MIB, Rig, flip_bit, put, segments

CALLS = "create open read write allocate truncate sync rename unlink"
with_and_without_index = pytest.mark.parametrize("indexed", [True, False])


@pytest.fixture
def disk():
    return FailingDisk()


def one_segment(rig, disk):
    """Leaves the node stopped. Returns the file, and the keys in the order of their records."""
    rig.start(disk)
    before = set(segments(rig.flash))
    keys = rig.store(4)
    rig.stop()
    (path,) = set(segments(rig.flash)) - before
    return path, keys


def restart(rig, disk, indexed):
    rig.stop()
    if not indexed:
        shutil.rmtree(rig.state / "index")
    return rig.start(disk)


def assert_heals(rig, disk, keys):
    """A recompute puts them back, for good."""
    rig.healthy()
    rig.store(keys)
    assert rig.start(disk).get(keys).all()
    assert rig["damaged_blocks_total"] == 0


@pytest.mark.parametrize("encryption", [True, False])
def test_a_flipped_bit_costs_one_block_and_only_once(rig, disk, encryption):
    rig.start(disk, encryption=encryption)
    path, keys = one_segment(rig, disk)
    flip_bit(path, HEADER_BYTES + BLOCK + 1000)
    status = rig.start(disk).cache.get(keys, np.empty(4 * BLOCK, np.uint8)).status
    assert status.tolist() == [0, ctxmem.Status.UNREADABLE, 0, 0]
    assert rig.at_rest()["damaged_blocks_total"] == 1
    assert rig.start(disk).cache.exists(keys).tolist() == [True, False, True, True]
    assert_heals(rig, disk, keys)


@pytest.mark.parametrize(
    ("offset", "survives"),
    [(20, False), (HEADER_BYTES + 9, True), (-4090, True), (-4000, True), (-2, True)],
    ids=["header", "extent head", "footer head", "footer", "footer offset"],
)
def test_a_flipped_bit_in_the_framing_with_no_index(rig, disk, offset, survives):
    (path, keys), (_, others) = one_segment(rig, disk), one_segment(rig, disk)
    flip_bit(path, offset % path.stat().st_size)
    assert restart(rig, disk, indexed=False).get(keys).tolist() == [survives] * 4
    assert rig["damaged_segments_total"] == (not survives)
    assert rig.get(others).all()


@with_and_without_index
@pytest.mark.parametrize(("length", "survives"), [(0, False), (30_001, False), (-100, True)])
def test_a_truncated_segment(rig, disk, indexed, length, survives):
    (path, keys), (_, others) = one_segment(rig, disk), one_segment(rig, disk)
    os.truncate(path, length % path.stat().st_size)
    assert restart(rig, disk, indexed).get(keys).tolist() == [survives] * 4
    assert rig["damaged_segments_total"] == 1 or not indexed  # or it looks like a crash
    assert rig.get(others).all()
    eventually(lambda: not path.exists())
    assert_heals(rig, disk, keys)


def test_a_segment_that_is_truncated_under_a_running_node(rig, disk):
    path, keys = one_segment(rig, disk)
    rig.start(disk, prefetch=False)
    os.truncate(path, HEADER_BYTES + 2 * BLOCK + 1000)
    assert rig.get(keys).tolist() == [True, True, False, False]
    assert rig["damaged_blocks_total"] == 2
    assert_heals(rig, disk, keys)


@with_and_without_index
def test_swapped_segments(rig, disk, indexed):
    (a, a_keys), (b, b_keys), (_, others) = (one_segment(rig, disk) for _ in range(3))
    a_bytes = a.read_bytes()
    a.write_bytes(b.read_bytes())
    b.write_bytes(a_bytes)
    keys = np.concatenate([a_keys, b_keys])
    assert not restart(rig, disk, indexed).get(keys).any()
    assert rig["damaged_blocks_total" if indexed else "damaged_segments_total"] >= 2
    assert rig.get(others).all()
    assert_heals(rig, disk, keys)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EIO, errno.EROFS], ids=errno.errorcode.get)
def test_a_drive_that_takes_no_writes(rig, disk, number):
    old = rig.start(disk).store(64)
    rig.start(disk)
    disk.fail("write allocate", rig.flash, number)
    put(rig.cache, 8)
    assert not rig.client.flush()
    for _ in range(6):  # more than DRAM holds
        new = put(rig.cache, 64)
        assert rig.get(new).all()
    assert rig["flash_errors_total"] and rig["unwritten_blocks_total"]
    assert rig.get(old).all()
    disk.heal()
    rig.healthy()
    rig.client.flush()  # false, for what was lost
    rig.store(new)
    assert rig.start(disk).get(np.concatenate([old, new])).all()


@pytest.mark.parametrize("call", CALLS.split())
def test_one_error_at_each_step_loses_nothing_that_was_flushed(rig, disk, call):
    rig.start(disk, flash=[f"{rig.flash}:64MiB"])
    flushed, purged, failures = [rig.store(4)], [], 0
    for step in range(8):
        disk.fail(call, rig.flash, [errno.EIO, errno.ENOSPC][step % 2], after=step, times=1)
        purged.append(put(rig.cache, 2, session=f"s{step}"))
        keys = put(rig.cache, 2)
        flushed += [keys] if rig.client.flush() else []
        rig.purge(session=f"s{step}")  # seals, rewrites and deletes
        disk.heal()
        failures += disk.failures
        rig.healthy()
        rig.client.flush()
    assert failures and rig["flash_errors_total"] >= failures
    rig.start(disk)
    assert rig.get(np.concatenate(flushed)).all()
    assert not rig.get(np.concatenate(purged)).any()


def test_a_failed_sync_is_never_a_true_flush(rig, disk):
    rig.start(disk).store(1)
    disk.fail("sync", rig.flash, named="*.segment", times=1)
    keys = put(rig.cache, 4)
    assert not rig.client.flush()
    assert rig["unwritten_blocks_total"] == 4
    assert_heals(rig, disk, keys)


def test_a_drive_counts_as_well_again_only_once_the_store_knows(rig, disk):
    rig.start(disk).store(1)
    disk.fail("create write", rig.flash)
    put(rig.cache, 1)
    assert not rig.client.flush()
    (manager,) = rig.node._cold._managers
    publish, well_again, tell = manager._health_changed, threading.Event(), threading.Event()

    def paused():
        if manager.volume.writable:
            well_again.set()
            assert tell.wait(WAIT_SECONDS)
        publish()

    eventually(lambda: rig["flash_errors_total"] > 1)  # the manager's own check has failed too
    manager._health_changed = paused
    disk.heal()
    assert well_again.wait(WAIT_SECONDS)
    with ThreadPoolExecutor(1) as pool:
        failing = pool.submit(lambda: rig["flash_volumes_failing"])
        told_too_soon = not wait([failing], timeout=0.1).not_done
        tell.set()
    assert not told_too_soon
    rig.store(1)


def test_a_disk_with_less_room_than_configured_keeps_the_newest_blocks(rig):
    class Small(WatchedDisk):
        def allocate(self, fd, size):
            if sum(self.sizes(rig.flash).values()) + size > 6 * MIB:
                raise OSError(errno.ENOSPC, "No space left on device")
            super().allocate(fd, size)

    def stored():
        keys = put(rig.cache, 32)
        return [keys] if rig.client.flush() else []

    rig.start(Small())
    for _ in range(30):
        (keys,) = eventually(stored)
    assert rig["flash_errors_total"] and rig["reclaimed_segments_total"]
    assert rig.start(Small()).get(keys).all()


def test_read_errors_are_misses_and_lose_nothing(rig, disk):
    cold = rig.start(disk).store(64)
    warm = rig.start(disk).store(8)
    disk.fail("read", rig.flash)
    assert not rig.get(cold).any()
    eventually(lambda: rig["flash_volumes_failing"])
    eventually(lambda: rig.cache.lookup(cold) == 0)
    assert rig.get(warm).all()
    disk.heal()
    eventually(lambda: rig.get(cold).all())


def test_one_unreadable_segment_does_not_keep_its_drive_out(rig, disk):
    (path, keys), (_, others) = one_segment(rig, disk), one_segment(rig, disk)
    disk.fail("read", path)
    restart(rig, disk, indexed=False).healthy()
    eventually(lambda: rig.get(others).all())
    assert rig["damaged_segments_total"] == 1
    assert_heals(rig, disk, keys)


def test_a_read_error_in_a_hand_down_is_retried_and_not_blamed_on_the_tier_below(rig, disk):
    keys = rig.start(disk, **rig.with_object).store(700)
    disk.fail("read", rig.flash, named="*.segment", times=1)
    keys = np.concatenate([keys, rig.store(400)])
    assert (disk.failures, rig["flash_errors_total"], rig["object_errors_total"]) == (1, 1, 0)
    assert rig.start(disk).get(keys).all()


def test_a_rewrite_that_cannot_write_keeps_its_segment(rig, disk):
    _, keys = one_segment(rig, disk)
    cold = rig.start(disk).node._cold
    disk.fail("write", rig.flash)
    put(rig.cache, 1)
    assert not rig.client.flush()
    (segment,) = cold.segments.on(cold.volumes[0])
    assert not cold._managers[0]._rewrite(segment, threading.Event())
    assert rig.get(keys).all()


@pytest.mark.parametrize("most", [8192, 5000], ids=["aligned", "unaligned"])
def test_short_reads_and_writes_are_carried_on(rig, most):
    class Short(WatchedDisk):
        def write(self, fd, data, offset):
            return min(most, super().write(fd, data, offset))

        def read(self, fd, into, offset):
            return min(most, super().read(fd, into, offset))

    keys = rig.start(Short()).store(32)
    assert restart(rig, Short(), indexed=False).get(keys).all()
    assert rig["flash_errors_total"] == rig["damaged_blocks_total"] == 0


def test_a_write_of_nothing_is_an_error(rig):
    class Stuck(WatchedDisk):
        stuck = False

        def write(self, fd, data, offset):
            return 0 if self.stuck else super().write(fd, data, offset)

    rig.start(disk := Stuck())
    disk.stuck = True
    keys = put(rig.cache, 4)
    eventually(lambda: rig["flash_errors_total"])
    disk.stuck = False
    assert_heals(rig, disk, keys)


@pytest.mark.parametrize("call", ["open", "read", "write"])
def test_refused_direct_io_goes_through_the_page_cache(rig, caplog, call):
    def refuse(this, flags):
        if this == call and flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")

    class Buffered(WatchedDisk):
        def open(self, path, flags):
            refuse("open", flags)
            return super().open(path, flags)

        def read(self, fd, into, offset):
            refuse("read", fcntl.fcntl(fd, fcntl.F_GETFL))
            return super().read(fd, into, offset)

        def write(self, fd, data, offset):
            refuse("write", fcntl.fcntl(fd, fcntl.F_GETFL))
            return super().write(fd, data, offset)

    keys = rig.start(Buffered()).store(32)
    assert f"{rig.flash} refuses direct I/O" in caplog.text
    assert rig.start(Buffered()).get(keys).all()
    assert rig["flash_errors_total"] == 0


def test_a_file_system_that_cannot_preallocate(rig, disk):
    disk.fail("allocate", rig.flash, errno.EOPNOTSUPP)
    keys = rig.start(disk).store(32)
    assert rig.start(disk).get(keys).all()


@pytest.mark.parametrize("when", ["at start", "while running"])
def test_a_missing_drive_leaves_the_other_serving_and_comes_back(rig, disk, tmp_path, when):
    away, other = tmp_path / "away", tmp_path / "other"
    on_missing = rig.start(disk).store(32)
    rig.start(disk, flash=[f"{rig.flash}:16MiB", f"{other}:16MiB"])
    if when == "at start":
        rig.stop()
    rig.flash.rename(away)
    if when == "at start":
        rig.start(disk)
    assert not rig.get(on_missing).any()
    eventually(lambda: rig["flash_volumes_failing"] == 1)
    on_other = rig.store(300)
    assert rig.get(on_other).all()
    assert not rig.flash.exists()  # it would lie on the file system beneath the mount
    away.rename(rig.flash)
    eventually(lambda: rig.get(on_missing).all())
    assert rig.healthy()["flash_blocks"] == 332


def test_a_drive_that_is_emptied_under_a_running_node(rig, disk):
    old = rig.start(disk, flash=[f"{rig.flash}:256MiB"], dram="1MiB").store(128)
    for path in rig.flash.iterdir():
        path.unlink()
    new = put(rig.cache, 4)
    covered = rig.client.flush()
    rig.get(old)
    # Those that are still in DRAM are written again.
    eventually(lambda: rig.get(old).sum() + len(new) >= rig["flash_blocks"])
    assert rig.start(disk).get(new).all() or not covered
    assert_heals(rig, disk, old)


def test_an_object_tier_that_fails_leaves_flash_serving(rig, disk):
    rig.start(disk, **rig.with_object)
    disk.fail("write unlink", rig.object)
    for _ in range(5):
        keys = rig.store(256)
    assert rig.get(keys).all()
    assert rig["object_volumes_failing"] == 1
    disk.heal()
    rig.healthy()
    rig.store(256)
    assert eventually(lambda: rig["object_blocks"])
    rig.stop()
    assert not list(rig.object.glob("*.partial"))


def test_a_hung_read_is_a_miss_and_dram_keeps_serving(rig):
    thawed = threading.Event()

    class Hung(WatchedDisk):
        def before(self, call, path):
            if call == "read" and path.suffix == ".segment":
                thawed.wait(WAIT_SECONDS)

    cold = rig.start(WatchedDisk()).store(8)
    warm = rig.start(Hung()).store(8)
    try:
        assert not rig.get(cold, deadline=0.1).any()
        assert rig.get(warm).all()
    finally:
        thawed.set()
    assert rig.get(cold).all()


@pytest.mark.parametrize("shared", ["flash", "object", "state"])
def test_a_second_node_on_the_same_directory_is_refused(rig, disk, tmp_path, shared):
    keys = rig.start(disk, **rig.with_object).store(8)
    before, second = files_in(rig.flash), Rig(tmp_path / "second")
    settings = {"flash": [f"{rig.flash}:16MiB"], "state": str(rig.state)} | rig.with_object
    with pytest.raises(ctxmem.Error, match=f"{tmp_path / shared} is in use by another"):
        second.start(disk, **{shared: settings[shared]})
    assert files_in(rig.flash) == before
    assert rig.start(disk).get(keys).all()
