"""Data that an earlier release wrote opens, and data of a later one is refused by name."""

import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

import ctxmem
from ctxmem._native import Codec
from ctxmem.index.database import Database
from ctxmem.index.tombstones import Tombstones
from tests.tiers.disks import WatchedDisk, files_in
from tests.tiers.fixtures.generate import BLOCK_BYTES, SESSIONS, SIZES, chain
from tests.tiers.support import segments

V1 = Path(__file__).parent / "fixtures" / "v1"


@pytest.fixture
def rig(rig, tmp_path):
    shutil.copytree(V1, tmp_path, dirs_exist_ok=True)
    return rig


@pytest.mark.parametrize("indexed", [True, False])
def test_format_1_opens(rig, indexed):
    if not indexed:
        shutil.rmtree(rig.state / "index")
    rig.start(WatchedDisk(), **rig.with_object)
    for session in SESSIONS:
        cache, keys, blocks = chain(rig.client, session)
        back = np.zeros_like(blocks)
        sizes = cache.get(keys, back).sizes.tolist()
        assert sizes == ([0] * len(SIZES) if session == "purged" else SIZES), session
        assert np.array_equal(back[: sum(sizes)], blocks[: sum(sizes)]), session
    counters = rig.at_rest()
    assert counters["object_bytes"] == 2 * BLOCK_BYTES + 1000
    assert counters["index_resets_total"] == counters["damaged_segments_total"] == 0
    assert rig.purge(session="bf16").blocks == len(SIZES)


def test_the_index_of_format_1_is_read_and_not_just_rebuilt(rig):
    index = Database(rig.state / "index")
    manifests = [index.manifest(serial) for serial in index.serials()]
    index.close()
    assert len(manifests) == 6
    assert {codec for m in manifests for codec in m.rows["codec"].tolist()} == set(Codec)


def as_version_2(path, length):
    data = bytearray(path.read_bytes())
    struct.pack_into("<H", data, 8, 2)
    struct.pack_into("<I", data, length, zlib.crc32(data[:length]))
    path.write_bytes(data)


@pytest.mark.parametrize("what", ["segment", "tombstones"])
def test_a_later_format_is_refused_and_left_alone(rig, what):
    shutil.rmtree(rig.state / "index")
    if what == "segment":
        as_version_2(segments(rig.flash)[-1], 58)
    else:
        as_version_2(rig.flash / what, (rig.flash / what).stat().st_size - 4)
    before = files_in(rig.flash)
    with pytest.raises(ctxmem.Error, match="format 2, from a later release"):
        rig.start(WatchedDisk())
    assert before.items() <= files_in(rig.flash).items()


@pytest.mark.parametrize("rest", [b"", b"\1", b"\1\0" + bytes(23)])
def test_tombstones_that_end_early_are_damaged_despite_their_checksum(rest):
    body = b"CTXMEMTS" + rest
    with pytest.raises(ValueError, match="ends inside"):
        Tombstones().merge(body + zlib.crc32(body).to_bytes(4, "little"))
