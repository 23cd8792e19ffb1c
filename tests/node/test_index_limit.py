"""The default of max_blocks, and what the node says when the index limits its capacity."""

import json
import re

import pytest

import ctxmem
from ctxmem.node.config import load_config
from ctxmem.node.index_limit import check_index, limits_of
from ctxmem.types.capacity import INDEX_BYTES_COLD, MAX_BLOCKS, index_budget, spare_bytes_for
from tests.support import eventually, run_cli
from tests.tiers.support import get, namespace, put

MIB, GIB = 1 << 20, 1 << 30
DRIVE = ["/mnt/drive:100TB"]


def entries(spare, **settings):
    config = load_config(**{"dram": "64MiB"} | settings)
    return limits_of(config, config.dram + spare).entries


def index_finding(node):
    findings = json.loads(run_cli("doctor", "--json", "--node", node.address).stdout)["findings"]
    (finding,) = [one for one in findings if one["check"] == "index"]
    return finding


def test_the_default_follows_the_memory_and_leaves_a_margin():
    assert entries(16 * GIB, flash=DRIVE) == pytest.approx(12 * GIB / INDEX_BYTES_COLD, rel=0.001)
    assert entries(1024 * GIB, flash=DRIVE) == MAX_BLOCKS
    assert entries(16 * GIB, demote_to="127.0.0.1:1") == entries(16 * GIB, flash=DRIVE)
    assert entries(100 * MIB, dram_file="/dev/shm/f") < entries(100 * MIB) < entries(200 * MIB)
    assert entries(1) > 0


def test_a_setting_is_taken_as_it_is():
    assert entries(GIB, flash=DRIVE, max_blocks=7) == 7
    assert entries(GIB, max_blocks=MAX_BLOCKS) == MAX_BLOCKS


def test_the_default_covers_the_smallest_blocks_and_no_more():
    smallest_blocks = (64 + 16) * MIB // 64
    assert smallest_blocks <= entries(1024 * GIB, flash=["/mnt/drive:16MiB"]) <= 2 * smallest_blocks


@pytest.mark.parametrize("spare", [100 * MIB, 700 * MIB, GIB, 2 * GIB, 6 * GIB, 64 * GIB])
def test_what_fitted_under_the_fixed_default_still_fits(spare):
    assert entries(spare, flash=DRIVE, dram="1GiB") >= min(50_000_000, spare // 118)


@pytest.mark.parametrize("size", [MIB, 512 * MIB, GIB, 3 * GIB, 30 * GIB])
def test_the_memory_that_a_remedy_names_gives_that_budget(size):
    assert index_budget(spare_bytes_for(size)) == pytest.approx(size, abs=1)


@pytest.mark.parametrize(
    ("block_bytes", "remedy"),
    [(1 << 20, None), (256 << 10, "of memory beyond dram"), (16 << 10, "more nodes")],
)
def test_the_remedy_depends_on_the_entries_that_are_needed(block_bytes, remedy):
    counters = dict.fromkeys(("dram_blocks", "object_blocks", "object_stored_bytes"), 0)
    counters |= dict.fromkeys(("index_entries", "flash_blocks"), 10**7)
    counters |= {"index_max_entries": 10**8, "flash_stored_bytes": 10**7 * block_bytes}
    finding = check_index(load_config(flash=DRIVE), counters)
    assert remedy in finding.remedy if remedy else finding.verdict == finding.OK


@pytest.mark.parametrize("tier", ["DRAM", "flash"])
def test_a_shortage_is_foreseen_and_then_reported(start_node, tmp_path, tier):
    flash = ["--flash", f"{tmp_path}/flash:256MiB"] * (tier == "flash")
    node = start_node(*flash, config="max_blocks = 200")
    assert node.counters()["index_max_entries"] == 200
    assert not node.counters()["index_limits_capacity"]
    with ctxmem.connect(node.address) as client:
        put(namespace(client), 20)
        assert client.flush() or not flash
        assert node.counters()["index_limits_capacity"]
        eventually(lambda: "the index will be full" in node.log())
        for _ in range(12):
            put(namespace(client), 20)
            client.flush()
        eventually(lambda: "the index is full" in node.log())
    finding = index_finding(node)
    assert finding["verdict"] == "warning"
    assert f"of {tier} in use" in finding["detail"]
    assert "raise or remove max_blocks" in finding["remedy"]
    assert "raise or remove max_blocks" in node.log()


def test_an_index_that_can_fill_the_tiers_gives_no_warning(start_node, tmp_path):
    tiers = "--dram", "4MiB", "--flash", f"{tmp_path}/flash:16MiB"
    node = start_node(*tiers, config="max_blocks = 2000")
    with ctxmem.connect(node.address) as client:
        for _ in range(12):
            put(namespace(client), 100)
            assert client.flush()
    assert node.counters()["cold_evicted_blocks_total"] > 0
    assert not node.counters()["index_limits_capacity"]
    assert index_finding(node)["verdict"] == "ok"


def test_the_largest_index_takes_no_memory_until_it_is_used(start_node):
    def resident_bytes(max_blocks):
        node = start_node(config=f"max_blocks = {max_blocks}")
        with ctxmem.connect(node.address) as client:
            assert get(namespace(client), put(namespace(client), 4)).all()
        return float(
            re.search(r"^process_resident_memory_bytes (.*)", node.fetch("/metrics")[1], re.M)[1]
        )

    assert resident_bytes(MAX_BLOCKS) - resident_bytes(1000) < 16 * MIB
