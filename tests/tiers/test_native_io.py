"""The reader and the writer on real files, where no test disk stands between."""

import os
import resource
import sys
from pathlib import Path

import numpy as np
import pytest

import ctxmem
from ctxmem import _native
from ctxmem.tiers.format import HEADER_BYTES
from tests.support import WAIT_SECONDS, NodeProcess, eventually, run_cli
from tests.tiers.support import BLOCK, MIB, flip_bit, get, namespace, put, segments

WITHOUT_IO_URING = sys.executable, str(Path(__file__).with_name("without_io_uring.py"))


def open_files(pid="self"):
    names = []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        try:
            names.append(str(descriptor.readlink()))
        except FileNotFoundError:
            continue
    return names


@pytest.mark.parametrize("allowed", [True, False], ids=["io_uring", "plain reads"])
def test_cold_gets_are_exact_and_damage_is_a_counted_miss(tmp_path, allowed):
    if allowed and (problem := _native.io_uring_problem()):
        pytest.skip(problem)
    flags = "--dram", "16MiB", "--flash", f"{tmp_path}/flash:256MiB"
    node = NodeProcess(
        tmp_path, flags, "prefetch = false\n", wrapper=() if allowed else WITHOUT_IO_URING
    )
    try:
        with ctxmem.connect(node.start().address, timeout=WAIT_SECONDS) as client:
            keys = put(namespace(client), 24 * MIB // BLOCK)
        assert node.terminate() == 0
        flip_bit(segments(tmp_path / "flash")[0], HEADER_BYTES + 1000)
        with ctxmem.connect(node.start().address, timeout=WAIT_SECONDS) as client:
            order = np.random.default_rng(1).permutation(len(keys))
            assert get(namespace(client), keys[order]).sum() == len(keys) - 1
            assert get(namespace(client), keys).sum() == len(keys) - 1
        assert node.counters()["damaged_blocks_total"] == 1
        assert ("anon_inode:[io_uring]" in open_files(node.process.pid)) == allowed
        assert ("refuses io_uring" in node.log()) != allowed
        assert (
            "plain reads are used" in run_cli("doctor", "--node", node.address).stdout
        ) != allowed
    finally:
        node.kill()


def test_a_purge_leaves_no_deleted_segment_open_and_idle_ones_close(rig, monkeypatch):
    def open_segments():
        return [
            name for name in open_files() if name.startswith(f"{rig.flash}/") and ".seg" in name
        ]

    purged = rig.start().store(64, session="a")
    kept = rig.start().store(64)
    monkeypatch.setattr("ctxmem.tiers.volume_manager.IDLE_FILE_SECONDS", 3600)
    assert rig.start().get(purged).all() and rig.get(kept).all()
    before = open_segments()
    assert not rig.purge(session="a").failures
    assert 0 < len(open_segments()) < len(before)
    assert not any(name.endswith("(deleted)") for name in open_segments())
    monkeypatch.setattr("ctxmem.tiers.volume_manager.IDLE_FILE_SECONDS", 0)
    eventually(lambda: not open_segments())


def test_a_file_that_is_truncated_or_deleted_under_the_node_is_a_counted_miss(rig):
    truncated = rig.start().store(4)
    deleted = rig.start().store(4)
    kept = rig.start().store(4)
    rig.start(prefetch=False)
    first, second, _ = segments(rig.flash)
    os.truncate(first, HEADER_BYTES + 2 * BLOCK + 1000)
    assert rig.get(truncated).tolist() == [True, True, False, False]
    assert rig["damaged_blocks_total"] >= 2
    second.unlink()
    assert not rig.get(deleted).any()
    assert rig["flash_errors_total"]
    assert rig.healthy() and rig.get(kept).all()


def test_a_write_that_the_kernel_refuses_loses_nothing_that_was_flushed(tmp_path):
    node = NodeProcess(tmp_path, ("--dram", "16MiB", "--flash", f"{tmp_path}/flash:2GiB"))

    def limit_files_to(size):
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    try:
        with ctxmem.connect(node.start().address, timeout=WAIT_SECONDS) as client:
            cache = namespace(client)
            before = put(cache, 256)
            assert client.flush()
            limit_files_to(MIB)
            after = put(cache, 256)
            eventually(lambda: node.counters()["flash_errors_total"])
            limit_files_to(resource.RLIM_INFINITY)
            eventually(lambda: not node.at_rest()["flash_volumes_failing"])
            covered = client.flush()
        node.kill()
        with ctxmem.connect(node.start().address, timeout=WAIT_SECONDS) as client:
            assert get(namespace(client), before).all()
            assert get(namespace(client), after).all() or not covered
    finally:
        node.kill()
