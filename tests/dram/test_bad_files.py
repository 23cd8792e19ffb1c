"""A DRAM file that is damaged, in use, of another size, or not the node's."""

import gzip
import os
import struct
from pathlib import Path

import numpy as np
import pytest

from tests.dram.fixtures import generate
from tests.dram.support import cache_on, crash, found
from tests.support import contents, eventually, run_cli
from tests.support.conversations import ask
from tests.tiers.support import BLOCK, flip_bit, put

MIB = 1 << 20
DRAM = 2 * MIB
RECORDS = 2 * MIB + DRAM


@pytest.fixture
def node(start_node, dram_file):
    return start_node("--dram", DRAM, "--dram-file", dram_file)


@pytest.fixture
def keys(node):
    """Blocks that the node held when it was killed."""
    with cache_on(node) as cache:
        keys = put(cache, 16, chain=False)
    node.kill()
    return keys


def refusal(path, dram=DRAM):
    done = run_cli("serve", "--listen", "127.0.0.1:0", "--dram", dram, "--dram-file", path)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert f"dram_file: cannot use {path}: " in line
    return line


def test_a_file_of_version_1_opens(start_node, dram_file):
    dram_file.write_bytes(gzip.decompress(generate.FILE.read_bytes()))
    node = start_node("--dram", generate.DRAM, "--dram-file", dram_file)
    for session, (keys, block_bytes) in generate.BLOCKS.items():
        assert found(node, keys, block_bytes).all()
        assert ask("ls", "--node", node.address, "--session", session)["total"] == 1
    assert "level=warning" not in node.log()
    assert dram_file.stat().st_mode & 0o777 == 0o600


def test_a_file_in_use_is_refused(node, dram_file):
    with cache_on(node) as cache:
        keys = put(cache, 4)
    assert "in use by another node" in refusal(dram_file)
    crash(node)
    assert found(node, keys).all()


def test_a_file_of_another_size_is_refused_and_kept(node, keys, dram_file):
    assert f"another size, dram = {DRAM} bytes" in refusal(dram_file, 2 * DRAM)
    assert found(node.start(), keys).all()


@pytest.mark.parametrize(
    ("offset", "data", "message"),
    [
        (0, bytes(4096), "its header is damaged"),
        (8, struct.pack("<I", 2), "has version 2, and this release reads version 1"),
        (24, b"\1", "its header is damaged; to start with empty DRAM, delete it"),
    ],
)
def test_a_header_that_cannot_be_read_is_refused(keys, dram_file, offset, data, message):
    with dram_file.open("r+b") as file:
        os.pwrite(file.fileno(), data, offset)
    before = dram_file.read_bytes()
    assert message in refusal(dram_file)
    assert dram_file.read_bytes() == before


def test_what_is_not_a_dram_file_is_left_alone(dram_file):
    dram_file.write_text("somebody's notes")
    dram_file.chmod(0o644)
    assert "not a DRAM file" in refusal(dram_file)
    assert (dram_file.read_text(), dram_file.stat().st_mode & 0o777) == ("somebody's notes", 0o644)
    (link := dram_file.with_name("link")).symlink_to(dram_file)
    assert "symbolic link" in refusal(link)
    assert "not a regular file" in refusal(dram_file.parent)
    assert "No such file" in refusal(dram_file.with_name("missing") / "dram")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_file_is_refused(dram_file):
    dram_file.touch()
    os.chown(dram_file, 12345, -1)
    assert "belongs to user 12345" in refusal(dram_file)


def test_a_file_on_a_disk_is_refused():
    path = Path(__file__).with_name(f"dram-{os.getpid()}")
    if path.parent.stat().st_dev == Path("/dev/shm").stat().st_dev:
        pytest.skip("the checkout is on tmpfs")
    assert "neither on tmpfs nor on hugetlbfs" in refusal(path)
    assert not path.exists()


def test_a_damaged_block_is_a_miss_and_can_be_put_again(node, keys, dram_file, transport):
    for damaged in contents(keys[[3, 5]], BLOCK):
        flip_bit(dram_file, dram_file.read_bytes().index(bytes(damaged)) + BLOCK - 1)
    node.start()
    with cache_on(node, transport=transport) as cache:
        put(cache, keys[5:6])
    assert np.flatnonzero(~found(node, keys, transport=transport)).tolist() == [3]
    eventually(lambda: node.counters()["damaged_blocks_total"] == 2)
    assert "the DRAM file is damaged" in node.log()


def test_a_damaged_key_does_not_serve_its_block_under_another(node, keys, dram_file):
    flip_bit(dram_file, dram_file.read_bytes().index(bytes(keys[3]), RECORDS))
    other = keys[3:4].copy()
    other[0, 0] ^= 1
    node.start()
    assert not found(node, other).any()
    assert np.flatnonzero(~found(node, keys)).tolist() == [3]
    assert "the DRAM file is damaged: 1 records are lost" in node.log()


@pytest.mark.parametrize("size", [100, 2 * MIB + 5 * BLOCK, RECORDS, RECORDS + 800])
def test_a_truncated_file_is_reported_and_used_again(node, keys, dram_file, size):
    os.truncate(dram_file, size)
    assert not found(node.start(), keys).all()
    assert "the DRAM file is damaged" in node.log()
    with cache_on(node) as cache:
        put(cache, keys, chain=False)
    crash(node)
    assert found(node, keys).all()


def test_noise_behind_the_header_gives_no_wrong_byte(node, keys, dram_file):
    with dram_file.open("r+b") as file:
        noise = np.random.default_rng(1).bytes(dram_file.stat().st_size - 32)
        os.pwrite(file.fileno(), noise, 32)
    assert not found(node.start(), keys).any()
    assert "the DRAM file is damaged" in node.log()
    with cache_on(node) as cache:
        put(cache, keys, chain=False)
    crash(node)
    assert found(node, keys).all()
