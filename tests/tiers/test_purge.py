import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ctxmem
from ctxmem.tiers.disk import Disk
from ctxmem.v1 import control_pb2 as pb
from tests.support import WAIT_SECONDS, eventually, new_keys
from tests.tiers.inspection import ask, cli, files, found_in, hand_down
from tests.tiers.support import BLOCK, get, namespace, put, segments


class HangingDisk(Disk):
    """Once `place` is set, opening or syncing a file there waits for `release`."""

    def __init__(self):
        self.place, self.hanging, self.release = None, threading.Event(), threading.Event()
        self._paths = {}

    def open(self, path, flags):
        self._hang(path)
        fd = super().open(path, flags)
        self._paths[fd] = path
        return fd

    def sync(self, fd):
        self._hang(self._paths[fd])
        super().sync(fd)

    def _hang(self, path):
        if path.parent == self.place:
            self.hanging.set()
            assert self.release.wait(WAIT_SECONDS)


@pytest.fixture
def hanging(rig):
    disk = HangingDisk()
    yield disk
    disk.release.set()


@pytest.mark.parametrize(
    ("field", "name"), [("session", "s\u00e9"), ("salt", "pepper"), ("model", "test/model@2")]
)
def test_a_purge_erases_its_blocks_from_every_tier_and_no_others(rig, field, name):
    def store():
        doomed = namespace(rig.client, model=name) if field == "model" else rig.cache
        options = {} if field == "model" else {field: name}
        return put(doomed, 4, **options), rig.store(4, session="other", salt="other")

    def served():
        doomed = namespace(rig.client, model=name) if field == "model" else rig.cache
        return get(doomed, purged).sum(), rig.get(kept).sum()

    rig.start(encryption=False, **rig.with_object)
    old = store()
    hand_down(rig)
    purged, kept = map(np.concatenate, zip(old, store(), strict=True))
    places = ask(rig, "locate", f"--{field}", name)["places"]
    assert {p["tier"]: p["blocks"] for p in places} == {"dram": 4, "flash": 4, "object": 4}
    rig.at_rest()
    assert all(found_in(files(rig.flash, rig.object), purged))

    assert ask(rig, "purge", f"--{field}", name) == {"blocks": 8, "failures": [], "missed": []}
    assert not any(found_in(files(rig.flash, rig.object), purged))
    assert served() == (0, 8)
    assert rig["purged_blocks_total"] == 8

    rig.stop()
    shutil.rmtree(rig.state)
    rig.start()
    assert served() == (0, 8)


def test_a_purge_of_the_tenant_leaves_no_segment(rig):
    keys = rig.start().store(40)
    put(namespace(rig.client, model="another@1"), 2)
    reply = rig.purge(tenant="default")
    assert (reply.blocks, reply.failures) == (42, [])
    assert segments(rig.flash) == []
    assert not rig.start().get(keys).any()


def test_a_salt_covers_the_chains_that_were_made_with_it(rig):
    keys = rig.start().cache.keys(range(96), salt="pepper")
    rig.store(keys[:3])
    rig.start().store(keys[3:], parent=keys[2])
    assert rig.purge(salt="pepper").blocks == 6
    assert not rig.start().get(keys).any()


def test_a_session_covers_the_blocks_that_it_put_first(rig):
    keys = new_keys(6)
    rig.start().store(keys[:2], session="first")
    rig.store(keys, session="second")
    assert rig.purge(session="second").blocks == 4
    assert rig.start().get(keys).tolist() == [True] * 2 + [False] * 4


def test_what_is_put_after_a_purge_stays(rig):
    keys = rig.start().store(4, session="s")
    rig.purge(session="s")
    rig.store(keys[:2], session="s")
    rig.stop()
    shutil.rmtree(rig.state / "index")
    assert rig.start().get(keys).tolist() == [True, True, False, False]


@pytest.mark.parametrize("lost", ["state", "flash"])
def test_one_copy_of_the_tombstones_voids_a_segment_that_comes_back(rig, lost):
    keys = rig.start(encryption=False).store(4, session="s")
    backup = {p: data for p, data in files(rig.flash).items() if p.suffix == ".segment"}
    rig.purge(session="s")
    rig.stop()
    shutil.rmtree(rig.state / "index")
    (getattr(rig, lost) / "tombstones").unlink()
    for path, data in backup.items():
        path.write_bytes(data)
    assert not rig.start().get(keys).any()
    eventually(lambda: not any(found_in(files(rig.flash), keys)))


def test_a_missing_drive_is_named_and_erases_on_its_return(rig):
    keys = rig.start(encryption=False).store(4, session="s")
    kept = rig.store(4)
    rig.stop()
    away = rig.flash.rename(rig.flash.with_name("away"))
    done = cli("purge", "--node", rig.start().node.address, "--session", "s")
    assert done.exit_code == 1
    assert f"not erased yet on flash {rig.flash}: No such file" in done.stderr

    away.rename(rig.flash)
    eventually(lambda: rig.cache.lookup(kept) == 4)
    assert not rig.get(keys).any()
    eventually(lambda: not any(found_in(files(rig.flash), keys)))


def test_a_drive_that_hangs_is_named_within_the_wait(rig, hanging):
    keys = rig.start(hanging, encryption=False).store(4, session="s")
    hanging.place = rig.flash
    done = cli("purge", "--node", rig.node.address, "--session", "s", "--wait", 1)
    assert (done.exit_code, done.stdout) == (1, "Purged 4 blocks.\n")
    assert f"not erased yet on flash {rig.flash}: " in done.stderr
    assert (rig.state / "tombstones").exists()
    assert not rig.get(keys).any()
    hanging.release.set()
    eventually(lambda: not any(found_in(files(rig.flash), keys)))


def test_a_waiting_purge_does_not_hold_up_a_stop(rig, hanging, monkeypatch):
    monkeypatch.setattr("ctxmem.tiers.cold.JOIN_SECONDS", 0.2)
    keys = rig.start(hanging, **rig.with_object).store(4, session="s")
    hanging.place = rig.object
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(rig.purge, session="s")
        assert hanging.hanging.wait(WAIT_SECONDS)
        assert not rig.get(keys).any()
        rig.stop()
        assert f"object {rig.object}: it has not answered" in reply.result().failures


def test_purges_amid_puts_spare_what_was_flushed(rig):
    rig.start(encryption=False)
    stored, done = [], threading.Event()

    def keep_putting():
        while not done.is_set() and len(stored) < 150:
            stored.append(rig.store(3, session="kept"))

    with ThreadPoolExecutor(1) as pool:
        putting = pool.submit(keep_putting)
        try:
            for _ in range(8):
                keys = put(rig.cache, 8, session="s")
                reply = rig.purge(session="s")
                assert (reply.blocks, reply.failures) == (8, [])
                assert not any(found_in(files(rig.flash), keys))
        finally:
            done.set()
        putting.result()
    assert rig.start().get(np.concatenate(stored)).all()


def test_a_node_without_cold_tiers_purges_dram(rig):
    keys = put(rig.start(flash=[]).cache, 3, session="s")
    assert ask(rig, "purge", "--session", "s") == {"blocks": 3, "failures": [], "missed": []}
    assert not rig.get(keys).any()


def test_a_vague_purge_purges_nothing(rig):
    keys = rig.start().store(2, session="a")
    for arguments, words in [
        ([], "exactly one"),
        (["--session", "a", "--model", "test/model@1"], "exactly one"),
        (["--session", "b", "--session", "a"], "only once"),
        (["--session", "a", "--node", rig.node.address], "only once"),
        (["--session", ""], "not empty"),
        (["--session", "\udcff"], "UTF-8"),
        (["--tenant", "nobody"], "no tenant 'nobody'"),
    ]:
        done = cli("purge", "--node", rig.node.address, *arguments)
        assert done.exit_code != 0
        assert words in done.stderr
    with pytest.raises(ctxmem.UsageError, match="a selector needs"):
        rig.purge()
    assert rig.purge(model="test/model").blocks == 0
    assert rig.get(keys).all()


def test_ls_groups_by_namespace_and_session(rig):
    put(namespace(rig.start().client, model="other@1"), 1, session="a")
    rig.store(3, session="a", salt="pepper")
    rig.start().store(2, session="[b]\x1b")

    def listed(*options):
        columns = "session", "blocks", "bytes", "dram_blocks", "flash_blocks", "object_blocks"
        groups = ask(rig, "ls", *options)["groups"]
        return [(g["identity"]["model"], *map(g.get, columns)) for g in groups]

    rows = [
        ("test/model@1", "a", 3, 3 * BLOCK, 0, 3, 0),
        ("test/model@1", "[b]\x1b", 2, 2 * BLOCK, 2, 2, 0),
        ("other@1", "a", 1, BLOCK, 0, 1, 0),
    ]
    assert listed() == listed("--tenant", "default") == rows
    assert listed("--session", "a") == [rows[0], rows[2]]
    assert listed("--session", "a", "--model", "other@1") == [rows[2]]
    assert listed("--salt", "pepper") == [rows[0]]
    assert listed("--session", "nobody") == []
    table = " ".join(cli("ls", "--node", rig.node.address).stdout.split())
    assert r"test/model@1 uint8 [b]\x1b 2 32KiB 2 2 0" in table


def test_locate_names_the_segment_and_loads_nothing(rig):
    (key,) = rig.start().store(1, session="s")
    name = key.tobytes().hex()
    (segment,) = segments(rig.flash)
    assert [p["tier"] for p in ask(rig, "locate", name)["places"]] == ["dram", "flash"]
    (place,) = ask(rig.start(), "locate", name.upper(), "0" * 32)["places"]
    assert (place["key"], place["session"]) == (name, "s")
    assert (place["volume"], place["segment"]) == (str(rig.flash), segment.name)
    assert segment.name in cli("locate", "--node", rig.node.address, name).stdout
    assert "32 hex digits" in cli("locate", "--node", rig.node.address, name[1:]).stderr
    assert rig.at_rest()["dram_blocks"] == 0


def test_a_writer_that_is_slow_puts_nothing_past_the_tombstone(rig, hanging, tmp_path):
    """It has taken its blocks, and hangs before its segment exists. The node dies unerased."""
    rig.start(hanging).store(4)
    rig.purge(session="earlier")  # so that the next write needs a new segment
    rig.at_rest()
    hanging.place = rig.flash
    keys = put(rig.cache, 4, session="s")
    assert hanging.hanging.wait(WAIT_SECONDS)
    assert rig.node._apply_missed_purge(pb.PurgeRequest(selector=pb.Selector(session="s")))
    hanging.release.set()
    later = rig.store(4, session="s")
    shutil.rmtree(tmp_path / "state/index")
    rig.start()
    assert not rig.get(keys).any() and rig.get(later).all()


@pytest.mark.parametrize("typed", ["test/model", "model", "Test/Model@1", "test/model@"])
def test_a_purge_of_a_model_without_its_revision_names_the_near_match(rig, typed):
    keys = rig.start().store(4)
    done = cli("purge", "--node", rig.node.address, "--model", typed)
    assert done.exit_code == 1 and "did you mean test/model@1?" in done.stderr
    assert cli("purge", "--node", rig.node.address, "--model", "test/model@2").exit_code == 0
    assert rig.get(keys).all()
