"""A DRAM file in front of flash, or of another node."""

import shutil

import pytest

import ctxmem
from ctxmem.client.client import open_client
from ctxmem.credentials import Credentials
from tests.dram.support import cache_on, crash, found, purge
from tests.support import WAIT_SECONDS, NodeProcess, contents, eventually
from tests.tiers.support import BLOCK, flip_bit, namespace, put


@pytest.fixture
def start(tmp_path, dram_file):
    """Kills the node and starts it again, with the same state and with or without each tier."""
    nodes = []

    def start(file=True, flash=True):
        if nodes:
            nodes[-1].kill()
        flags = ["--dram", "4MiB"]
        flags += ["--dram-file", dram_file] * file + ["--flash", f"{tmp_path}/flash:64MiB"] * flash
        nodes.append(NodeProcess(tmp_path, flags))
        return nodes[-1].start()

    yield start
    assert not any(node.crashed() for node in nodes), nodes[-1].log()
    nodes[-1].kill()


def store(node, keys, **options):
    with ctxmem.connect(node.address, timeout=WAIT_SECONDS) as client:
        keys = put(namespace(client), keys, **options)
        assert client.flush()
    return keys


def test_written_blocks_are_in_both_tiers_and_are_not_written_again(start):
    node = start()
    keys = store(node, 32)
    node.terminate()
    node = start()
    assert found(node, keys).all()
    store(node, keys)
    counters = node.at_rest()
    assert (counters["blocks"], counters["dram_blocks"], counters["flash_blocks"]) == (32, 32, 32)
    assert counters["get_cold_blocks_total"] == 0
    assert counters["flash_written_bytes_total"] < BLOCK


def test_blocks_that_were_loaded_from_flash_stay_in_dram(start):
    keys = store(start(file=False), 32)
    assert found(start(), keys).all()
    node = start()
    assert found(node, keys).all()
    assert node.counters()["get_cold_blocks_total"] == 0


def test_unwritten_blocks_are_written_unless_they_are_damaged(start, dram_file):
    with cache_on(start(flash=False)) as cache:
        keys = put(cache, 240, chain=False)  # They exceed the half of DRAM that may be queued.
    flip_bit(dram_file, dram_file.read_bytes().index(bytes(contents(keys[-1:], BLOCK))))
    node = start()
    eventually(lambda: node.counters()["flash_blocks"] == 239)
    node.terminate()
    assert found(start(file=False), keys).tolist() == [True] * 239 + [False]


def test_blocks_whose_drive_was_emptied_are_written_again(start, tmp_path):
    node = start()
    keys = store(node, 32)
    node.kill()
    for segment in (tmp_path / "flash").glob("*.segment"):
        segment.unlink()
    shutil.rmtree(node.state / "index")
    node = start()
    eventually(lambda: node.counters()["flash_blocks"] == 32)
    assert found(node, keys).all()


def test_a_purge_that_the_file_has_missed_is_applied_to_it(start, dram_file):
    node = start()
    doomed, kept = store(node, 4, session="doomed"), store(node, 4, session="kept")
    node = start(file=False)
    purge(node, "doomed")
    later = store(node, 4, session="doomed")
    node = start()
    assert node.counters()["dram_blocks"] == 4
    assert bytes(contents(doomed, 64)[0]) not in dram_file.read_bytes()
    assert not found(node, doomed).any()
    assert found(node, kept).all()
    assert found(node, later).all()


def test_blocks_that_are_put_after_a_purge_survive(start):
    node = start()
    keys = store(node, 4, session="again")
    purge(node, "again")
    store(node, keys, session="again")
    for _ in range(2):
        assert start().counters()["dram_blocks"] == 4


def test_a_pool_node_demotes_what_it_had_not_and_nothing_else(start_node, dram_file):
    backing = start_node()
    pool = start_node("--dram", "4MiB", "--dram-file", dram_file, "--demote-to", backing.address)

    def put_on_pool():
        with open_alone(pool) as client:
            return put(namespace(client), 8)

    put_on_pool()
    eventually(lambda: pool.counters()["peer_blocks"] == 8)
    crash(pool)
    assert pool.counters()["peer_blocks"] == 8
    assert backing.counters()["put_duplicate_blocks_total"] == 0
    backing.kill()
    keys = put_on_pool()
    pool.kill()
    backing.start()
    pool.start()
    eventually(lambda: found(backing, keys).all())


def open_alone(node):
    return open_client(node.address, "tcp", Credentials("", None), WAIT_SECONDS, follow=False)
