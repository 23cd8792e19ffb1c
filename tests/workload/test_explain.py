import json
import threading

import numpy as np
import pytest
from click.testing import CliRunner

import ctxmem
from ctxmem.cli import main
from ctxmem.tiers.disk import Disk
from tests.support import contents, eventually, new_keys
from tests.tiers.support import BLOCK, Rig, get, namespace, put
from tests.workload.support import request, session, write_lines


def explained(*arguments):
    result = CliRunner().invoke(main, ["explain", "--json", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["turns"]


def outline(turns):
    return [(turn["hit_blocks"], turn["reason"]) for turn in turns]


def test_a_recorded_session(tmp_path):
    turns = [
        request(0, range(10), model="a"),
        request(1, range(12), model="a"),
        request(2, range(100, 103), model="small"),
        request(3, range(14), model="a"),
        request(4, range(14), model="a"),
        request(5, [*range(6), *range(50, 60)], model="a"),
        request(6, [*range(6), *range(50, 61)], model="a", cached=128),
        request(999, [*range(6), *range(50, 62)], model="a"),
    ]
    file = write_lines(tmp_path / "t.jsonl", [session("s", *turns)])
    assert outline(explained(file, "--ttl", "10m")) == [
        (0, "new"),
        (10, "new"),
        (0, "other_namespace"),
        (12, "new"),
        (14, "hit"),
        (6, "diverged"),
        (2, "evicted"),
        (0, "expired"),
    ]
    assert outline(explained(file, "--capacity-blocks", 8))[1] == (8, "evicted")


def turn(cache, keys, session="s", **options):
    held = cache.lookup(keys)
    assert get(cache, keys[:held]).all()
    put(cache, keys[held:], parent=keys[held - 1] if held else None, session=session, **options)


def test_a_live_session(start_node):
    node = start_node("--dram", "1MiB", "--policy", "lru")
    tokens = list(range(16 * 12))
    stamped = [*tokens[:40], 7, *tokens[41:]]
    with ctxmem.connect(node.address) as client:
        cache, other = namespace(client), namespace(client, dtype="int8")
        turn(cache, cache.keys(tokens)[:4])
        turn(cache, new_keys(3), session="another")
        turn(cache, cache.keys(tokens)[:6])
        turn(cache, cache.keys(stamped)[:7])
        put(cache, 64)
        turn(cache, cache.keys(stamped)[:8])
        turn(other, cache.keys(stamped)[:9], ttl=0.01)
        eventually(lambda: node.counters()["expired_blocks_total"] == 9)
        turn(other, cache.keys(stamped)[:10])
    turns = explained("--node", node.address, "--session", "s")
    assert outline(turns) == [
        (0, "new"),
        (4, "new"),
        (2, "diverged"),
        (0, "evicted"),
        (0, "other_namespace"),
        (0, "expired"),
    ]
    assert "block 2 of 6 (tokens 32 to 47)" in turns[2]["why"]
    assert "dtype is 'int8' here and 'uint8' there" in turns[4]["why"]
    unknown = CliRunner().invoke(main, ["explain", "--node", node.address, "--session", "x"])
    assert (unknown.exit_code, len(unknown.output.splitlines())) == (1, 1)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_cluster_shows_each_turn_once(start_node, replicas):
    addresses, keys = ",".join(start_node().address for _ in range(2)), new_keys(9)
    with ctxmem.connect(addresses, replicas=replicas) as client:
        for length in (3, 6, 9):
            turn(namespace(client), keys[:length])
    turns = explained("--node", addresses, "--session", "s")
    assert outline(turns) == [(0, "new"), (3, "new"), (6, "new")]


class StallingDisk(Disk):
    def __init__(self):
        self.stalling, self.go = False, threading.Event()

    def read(self, *arguments):
        if self.stalling:
            self.go.wait()
        return super().read(*arguments)


def test_a_late_load(tmp_path):
    rig, keys = Rig(tmp_path).start(), new_keys(6)
    rig.store(keys[:4])
    rig.start(disk := StallingDisk())
    try:
        disk.stalling = True
        with ctxmem.connect(rig.node.address, timeout=0.5) as client:
            cache = namespace(client)
            assert cache.lookup(keys) == 4
            assert not cache.get(keys[:4], np.empty(4 * BLOCK, np.uint8)).ok.any()
        eventually(lambda: rig["get_late_blocks_total"])
        disk.go.set()
        rig.cache.put(keys, contents(keys, BLOCK), session="s")
        assert outline(explained("--node", rig.node.address, "--session", "s")) == [(0, "late")]
    finally:
        disk.go.set()
        rig.stop()
