"""A put of a block that has only a cold copy is ok only if that copy can be read."""

import pytest

from tests.tiers.disks import FailingDisk
from tests.tiers.support import BLOCK, flip_bit, put, segments


def flip_bits(rig, disk):
    for file in segments(rig.flash):
        for offset in range(8192, file.stat().st_size - 8192, BLOCK):
            flip_bit(file, offset)


def delete_files(rig, disk):
    for file in segments(rig.flash):
        file.unlink()


def fail_reads(rig, disk):
    disk.fail("read", rig.flash, named="*.segment")


@pytest.mark.parametrize("fault", [flip_bits, delete_files, fail_reads])
def test_a_duplicate_of_an_unreadable_block_is_stored_again(rig, fault):
    keys, disk = rig.start().store(8), FailingDisk()
    rig.start(disk)
    fault(rig, disk)
    put(rig.cache, keys)
    assert rig.get(keys).all()
    disk.heal()
    rig.healthy()
    rig.store(keys)
    assert rig.start().get(keys).all()


def test_duplicates_of_intact_blocks_are_not_written_again(rig):
    keys = rig.start().store(3 * (4 << 20) // 2 // BLOCK)  # more than DRAM holds
    rig.start().store(keys)
    assert rig["put_duplicate_blocks_total"] == len(keys)
    assert rig["put_stored_blocks_total"] == rig["flash_written_bytes_total"] == 0
