"""A tenant's flood evicts its own blocks."""

import numpy as np
import pytest

from ctxmem import Status
from ctxmem.node.access import allowances
from ctxmem.node.config import load_config
from tests.security.support import call, connect, tenants, usage
from tests.support import contents, eventually, new_keys
from tests.support.conversations import BLOCK, converse, count_whole, is_whole, open_cache, put

MIB = 1 << 20


@pytest.mark.parametrize("quota", ['quota = "2MiB"', ""], ids=["quota", "no quota"])
@pytest.mark.parametrize("tier", ["dram", "flash"])
def test_a_flood_leaves_the_other_tenant_alone(start_node, tmp_path, quota, tier):
    flags = ["--dram", "8MiB", *(["--flash", f"{tmp_path}:24MiB"] * (tier == "flash"))]
    node = start_node(*flags, config=tenants(quiet="", loud=quota))
    with connect(node, "quiet") as quiet, connect(node, "loud") as loud:
        chains = converse(open_cache(quiet), 15)
        flood = open_cache(loud)
        for _ in range(300):
            last = put(flood, new_keys(16))
        assert is_whole(flood, last)
        endless = new_keys(1000)
        flood.put(endless, contents(endless, BLOCK))
        assert count_whole(open_cache(quiet), chains) == 15
        assert usage(node, "quiet")["evicted_blocks_total"] == 0
        if quota:
            assert usage(node, "loud")["bytes"] == 2 * MIB == flood.lookup(endless) * BLOCK


def test_idle_room_is_lent_and_taken_back(start_node):
    node = start_node("--dram", "8MiB", config=tenants(early="", late=""))
    for name, held in (("early", 8 * MIB), ("late", 4 * MIB)):
        with connect(node, name) as client:
            for _ in range(100):
                put(open_cache(client), new_keys(8))
        assert usage(node, name)["bytes"] == pytest.approx(held, abs=8 * BLOCK)


def test_a_flood_of_tiny_blocks_cannot_take_the_index(start_node):
    node = start_node(config="max_blocks = 1000\n" + tenants(quiet="", loud=""))
    with connect(node, "quiet") as quiet, connect(node, "loud") as loud:
        chains = converse(open_cache(quiet), 10)
        put(open_cache(loud, block_bytes=1), new_keys(5000), chain=False)
        assert count_whole(open_cache(quiet), chains) == 10


def test_each_tenant_has_its_own_ttl_and_share_of_pins(start_node):
    config = tenants(brief='ttl = "50ms"', small='quota = "4MiB"', large='quota = "56MiB"')
    node = start_node(config=config)
    with connect(node, "brief") as brief, connect(node, "small") as small:
        put(open_cache(brief), new_keys(3))
        put(open_cache(brief), new_keys(1), ttl=600)
        put(open_cache(small), new_keys(100), session="s")
        eventually(lambda: usage(node, "brief")["blocks"] == 1)
        assert not small.session("s").pin(60)
        wide = open_cache(small, block_bytes=5 * MIB)
        assert wide.put(new_keys(1), np.zeros(5 * MIB, np.uint8)).status == [Status.FULL]
    assert usage(node, "small")["blocks"] == 100
    with connect(node, "large") as large:
        put(open_cache(large), new_keys(100), session="s")
        assert large.session("s").pin(60)


@pytest.mark.parametrize(
    ("quotas", "shares"),
    [
        (["", ""], [0.5, 0.5]),
        (["16M", "", ""], [0.25, 0.375, 0.375]),
        (["64M", "32M", "32M", ""], [0.5, 0.25, 0.25, 0]),
        (["1T", "1T"], [0.5, 0.5]),
    ],
)
def test_shares_follow_from_quotas(tmp_path, quotas, shares):
    settings = {f"t{n}": quota and f'quota = "{quota}"' for n, quota in enumerate(quotas)}
    (file := tmp_path / "node.toml").write_text('dram = "64M"\n' + tenants(**settings))
    assert [share for _, share, _, _ in allowances(load_config(file)).values()] == shares


def test_a_purge_of_one_tenants_session_outlasts_the_index(start_node, tmp_path):
    node = start_node("--flash", f"{tmp_path}:64MiB", config=tenants(alpha="", beta=""))
    keys = new_keys(4)
    for name in ("alpha", "beta"):
        with connect(node, name) as client:
            put(open_cache(client), keys, session="s")
            assert client.flush()
    assert call(node, "admin", "Purge", selector={"session": "s"}, tenant="alpha").blocks == 4
    node.kill()
    for file in (node.state / "index").iterdir():
        file.unlink()
    node.start()
    with connect(node, "alpha") as alpha, connect(node, "beta") as beta:
        assert not open_cache(alpha).exists(keys).any()
        assert is_whole(open_cache(beta), keys)
