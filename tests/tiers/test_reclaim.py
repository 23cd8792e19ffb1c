"""A full volume, a volume that is made smaller, and what their upkeep may cost."""

import itertools
import shutil

import numpy as np
import pytest

from ctxmem.tiers.live_floor import LiveFloor
from ctxmem.tiers.segments import Segments
from tests.support import eventually, new_keys
from tests.tiers.disks import WatchedDisk
from tests.tiers.support import BLOCK, MIB, put, segments


def drives(*sizes, under):
    return [f"{under / f'drive{number}'}:{size}MiB" for number, size in enumerate(sizes)]


def settled(rig):
    """Waits until no volume has yet to shrink, and returns the counters."""
    eventually(lambda: not any(manager._is_new_size for manager in rig.node._cold._managers))
    return rig.at_rest()


@pytest.mark.parametrize(("before", "after"), [(512, 16), (2048, 16), (32, 16)])
def test_a_drive_that_is_made_smaller_keeps_the_heads_that_fit(rig, tmp_path, before, after):
    rig.start(WatchedDisk(), flash=drives(before, under=tmp_path))
    chains = [rig.store(6 * MIB // BLOCK) for _ in range(4)]
    rig.start(WatchedDisk(), flash=drives(after, under=tmp_path))
    counters = settled(rig)
    assert counters["flash_file_bytes"] <= after * MIB
    assert counters["flash_bytes"] >= 0.8 * after * MIB
    rig.start(WatchedDisk())
    held = [keys[: rig.cache.lookup(keys)] for keys in chains]
    assert sum(map(len, held)) >= counters["flash_blocks"]
    assert rig.get(np.concatenate(held)).all()
    keys = rig.store(256)
    assert rig.start(WatchedDisk()).get(keys).all()


def test_a_smaller_drive_that_still_fits_everything_loses_nothing(rig, tmp_path):
    keys = rig.start(WatchedDisk(), flash=drives(512, under=tmp_path)).store(12 * MIB // BLOCK)
    rig.start(WatchedDisk(), flash=drives(16, under=tmp_path))
    assert settled(rig)["flash_blocks"] == len(keys)
    assert rig.start(WatchedDisk()).get(keys).all()
    assert settled(rig)["rewritten_blocks_total"] == 0


def test_a_drive_that_is_made_smaller_moves_its_blocks_to_another(rig, tmp_path):
    keys = rig.start(WatchedDisk(), flash=drives(64, under=tmp_path)).store(30 * MIB // BLOCK)
    rig.start(WatchedDisk(), flash=drives(16, 64, under=tmp_path))
    assert settled(rig)["cold_evicted_blocks_total"] == 0
    assert rig.start(WatchedDisk()).get(keys).all()
    assert sum(path.stat().st_size for path in segments(tmp_path / "drive0")) <= 16 * MIB


def test_rewrites_stay_within_their_budget_when_every_segment_is_partly_live(rig):
    rng = np.random.default_rng(5)
    rig.start(WatchedDisk())
    # They fit below the lowest LiveFloor. More would raise it, at the cost of more rewrites.
    chains = [new_keys(0) for _ in range(8)]
    new_bytes = 0
    while new_bytes < 6 * 16 * MIB:
        number = rng.integers(len(chains))
        chain = chains[number] if rng.random() > 0.1 else new_keys(0)
        chain = chain[: rig.cache.lookup(chain)]
        more = put(rig.cache, 4, parent=chain[-1] if len(chain) else None)
        chains[number], new_bytes = np.concatenate([chain, more]), new_bytes + len(more) * BLOCK
    assert rig.client.flush()
    counters = rig.at_rest()
    assert 0 < counters["rewritten_blocks_total"] * BLOCK <= 0.3 * new_bytes
    assert counters["flash_bytes"] >= 6 * MIB


def test_the_live_floor_follows_the_evicted_blocks_that_are_asked_for_again():
    counts, capacity = np.zeros(2, np.int64), 32
    floor, written = LiveFloor(capacity, lambda: tuple(counts)), itertools.count(1)

    def after(periods, missed):
        for _ in range(periods):
            counts[:] += missed, 1000
            share = floor.at(next(written))
        return share

    assert [after(9, 5), after(2, 50), after(9, 50)] == pytest.approx([0.5, 0.6, 0.65])
    assert [after(10, 0), after(99, 0)] == pytest.approx([0.6, 0.5])


def test_a_drive_of_unchanged_size_keeps_all_after_an_index_rebuild(rig, monkeypatch):
    keys = rig.start(WatchedDisk()).store(8 * MIB // BLOCK)
    rig.stop()
    shutil.rmtree(rig.state / "index")
    monkeypatch.setattr("ctxmem.tiers.reclaim.LIVE_AFTER_SHRINKING", 0.25)
    assert settled(rig.start(WatchedDisk()))["flash_blocks"] == len(keys)


def test_routine_upkeep_lists_no_volumes_segments(rig, monkeypatch):
    rig.start(WatchedDisk()).store(64, session="early")
    settled(rig)
    listings = []
    listing = Segments.on
    monkeypatch.setattr(Segments, "on", lambda *given: listings.append(given) or listing(*given))
    for number in range(8):
        rig.store(256, session=f"s{number}", salt=f"salt {number}")
    assert rig.purge(session="s7").blocks and rig.purge(salt="salt 6").blocks
    assert rig.at_rest()["reclaimed_segments_total"] > 40
    assert not listings
