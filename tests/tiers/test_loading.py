"""A node whose drives hold much serves while they load."""

import gc
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ctxmem
from ctxmem.cli.remote import call
from ctxmem.tiers.attach import Attachment
from ctxmem.v1 import control_pb2 as pb
from tests.support import WAIT_SECONDS, eventually
from tests.tiers.disks import WatchedDisk
from tests.tiers.inspection import files, found_in
from tests.tiers.support import put


@pytest.fixture
def slow(rig, monkeypatch):
    """No start waits for the loading, and the drive `rig.flash` loads only once this is set."""
    may_load, load = threading.Event(), Attachment.load

    def paused(self, segment):
        assert segment.volume.tier.name != str(rig.flash) or may_load.wait(WAIT_SECONDS)
        load(self, segment)

    monkeypatch.setattr("ctxmem.tiers.loading.FEW_SEGMENTS", 0)
    monkeypatch.setattr(Attachment, "load", paused)
    yield may_load
    may_load.set()


def loading(rig, volumes):
    eventually(lambda: rig["flash_volumes_loading"] == volumes)


def test_dram_and_each_drive_serve_without_waiting_for_the_rest(rig, slow, tmp_path):
    other = f"{tmp_path / 'other'}:16MiB"
    late = rig.start(WatchedDisk()).store(64)
    early = rig.start(WatchedDisk(), flash=[other]).store(64)
    rig.start(WatchedDisk(), flash=[f"{rig.flash}:16MiB", other])
    new = rig.store(64)
    loading(rig, 1)
    assert rig.get(new).all() and rig.get(early).all()
    assert not rig.get(late).any()
    slow.set()
    loading(rig, 0)
    assert rig.get(late).all()
    assert rig["flash_blocks"] == 192


def test_a_block_that_is_put_again_meanwhile_stays_whole(rig, slow):
    keys = rig.start(WatchedDisk()).store(64)
    rig.start(WatchedDisk()).store(keys[:32])
    slow.set()
    loading(rig, 0)
    assert rig.cache.lookup(keys) == 64 and rig.get(keys).all()
    loading(rig.start(WatchedDisk()), 0)
    assert rig.get(keys).all()


def test_a_purge_covers_what_has_yet_to_load_and_waits_for_it(rig, slow):
    rig.start(WatchedDisk(), encryption=False)
    kept, purged = rig.store(32), rig.store(32, session="a")
    rig.start(WatchedDisk())
    request = pb.PurgeRequest(selector=pb.Selector(session="a"), wait_seconds=1)
    (failure,) = call(rig.node.address, "Purge", request, pb.PurgeResponse).failures
    assert failure.endswith("still erasing")
    with ThreadPoolExecutor(1) as pool:
        repeated = pool.submit(rig.purge, session="a")
        slow.set()
        assert not repeated.result().failures
    assert not any(found_in(files(rig.flash), purged))
    loading(rig, 0)
    assert rig.get(kept).all() and not rig.get(purged).any()


def test_a_full_drive_reclaims_nothing_that_it_has_not_loaded(rig, slow):
    rig.start(WatchedDisk())
    chains = [rig.store(128) for _ in range(12)]
    rig.start(WatchedDisk())
    put(rig.cache, 100)
    eventually(lambda: rig["flash_written_bytes_total"])
    assert rig["reclaimed_segments_total"] == 0
    slow.set()
    assert rig.client.flush()
    loading(rig, 0)
    assert rig.get(chains[-1]).all()


def test_a_drain_is_refused_until_all_is_loaded(rig, slow):
    rig.start(WatchedDisk()).store(8)
    rig.start(WatchedDisk())
    request = pb.DrainRequest(action=pb.DrainRequest.START)
    with pytest.raises(ctxmem.Error, match="still loading"):
        call(rig.node.address, "Drain", request, pb.DrainResponse)


def test_a_lost_key_stops_the_start_however_much_there_is(rig, slow):
    rig.start(WatchedDisk()).store(64)
    rig.stop()
    (rig.state / "master.key").unlink()
    before = files(rig.flash)
    with pytest.raises(ctxmem.Error, match="was encrypted with a key that is not in"):
        rig.start(WatchedDisk())
    assert files(rig.flash) == before and not (rig.state / "master.key").exists()


def test_blocks_that_a_dram_file_has_kept_are_not_written_again(rig, slow, dram_file):
    keys = rig.start(WatchedDisk(), dram_file=str(dram_file)).store(64)
    rig.stop()
    del rig.node
    gc.collect()  # the store keeps the file locked for as long as it lives
    rig.start(WatchedDisk())
    assert rig.cache.lookup(keys) == len(keys)
    slow.set()
    loading(rig, 0)
    assert rig.at_rest()["flash_blocks"] == len(keys)
    assert rig["flash_written_bytes_total"] == 0


def test_a_drive_that_hangs_does_not_keep_the_node_from_starting(rig, tmp_path, monkeypatch):
    thawed, other = threading.Event(), f"{tmp_path / 'other'}:16MiB"

    class Hung(WatchedDisk):
        def before(self, call, path):
            assert not path.is_relative_to(rig.flash) or thawed.wait(WAIT_SECONDS)

    late = rig.start(WatchedDisk()).store(8)
    early = rig.start(WatchedDisk(), flash=[other]).store(8)
    monkeypatch.setattr("ctxmem.tiers.loading.LONGEST_WAIT_SECONDS", 0.1)
    try:
        rig.start(Hung(), flash=[f"{rig.flash}:16MiB", other])
        eventually(lambda: rig.get(early).all())
        loading(rig, 0)  # or a drain would be refused for ever
    finally:
        thawed.set()
    eventually(lambda: rig.get(late).all())


def test_a_purge_before_the_listing_holds_although_the_clock_went_back(rig, slow, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("time.time_ns", lambda now=time.time_ns: now() + 3600 * 10**9)
        keys = rig.start(WatchedDisk()).store(8, session="a")
        rig.stop()
    shutil.rmtree(rig.state / "index")
    may_list, reconcile = threading.Event(), Attachment.reconcile
    monkeypatch.setattr(Attachment, "reconcile", lambda a: may_list.wait() and reconcile(a))
    monkeypatch.setattr("ctxmem.tiers.loading.FEW_SEGMENTS", -1)
    slow.set()
    try:
        rig.start(WatchedDisk())
        request = pb.PurgeRequest(selector=pb.Selector(session="a"), wait_seconds=1)
        assert call(rig.node.address, "Purge", request, pb.PurgeResponse).failures
    finally:
        may_list.set()
    loading(rig, 0)
    assert not rig.get(keys).any()
