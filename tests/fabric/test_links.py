"""A pair of ports that fails costs only itself, and comes back."""

import os

import pytest

from tests.client.common import assert_hits, new_cache, store
from tests.support import eventually
from tests.support.relay import Relay
from tests.support.traffic import traffic

LRU = 'policy = "lru"'
FAULTS = {
    "cable": (lambda nic: nic.set(network="none"), lambda nic: nic.set(network="rail1")),
    "port": (lambda nic: nic.set(state="down"), lambda nic: nic.set(state="up")),
    "reset": (lambda nic: nic.reset(), lambda nic: None),
}


@pytest.fixture
def rails(here, there):
    """Two networks that do not reach each other. Their addresses do not tell them apart."""
    ours = [here.add_nic(f"10.0.0.{n}", f"rail{n}") for n in (1, 2)]
    theirs = [there.add_nic(f"10.0.0.1{n}", f"rail{n}") for n in (1, 2)]
    return ours, theirs


@pytest.fixture(autouse=True)
def never_loses_the_node(caplog):
    caplog.set_level("INFO", "ctxmem")
    yield
    assert not [
        record for record in caplog.get_records("call") if "lost the node" in record.message
    ]


def moves_by_rdma(node, go_on):
    before = node.counters()["rdma_bytes_total"]
    go_on()
    return node.counters()["rdma_bytes_total"] > before + (8 << 20)


def test_only_pairs_that_reach_each_other_are_used(rails, serve, connect, caplog):
    with traffic(connect(serve(LRU))):
        eventually(lambda: "RDMA works over" in caplog.text)
        eventually(lambda: all(nic.queue_pairs() for end in rails for nic in end))
    assert "has failed" not in caplog.text


@pytest.mark.parametrize("end", [0, 1], ids=["client", "node"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_costs_no_block_and_its_path_returns(rails, serve, connect, caplog, fault, end):
    (strike, mend), (struck, other), node = FAULTS[fault], rails[end], serve(LRU)
    with Relay(node.address, remote=True) as relay, traffic(connect(relay, "auto")) as go_on:
        eventually(lambda: "RDMA works over" in caplog.text)
        eventually(struck.queue_pairs)
        strike(struck)
        assert moves_by_rdma(node, go_on)
        mend(struck)
        other.set(network="none")
        go_on()
        eventually(lambda: moves_by_rdma(node, go_on))
        if fault == "reset":
            eventually(lambda: struck.calls("close"))
            eventually(lambda: not struck.stale_channels(node.process.pid if end else os.getpid()))


def test_without_any_link_blocks_take_tcp_until_one_works(here, there, serve, connect):
    ours, node = here.add_nic("10.0.0.5"), there.add_nic("10.0.0.9") and serve(LRU)
    with Relay(node.address, remote=True) as relay:
        client = connect(relay, "auto")
        with traffic(client):
            ours.set(network="none")
            eventually(lambda: client.transport == "tcp")
            ours.set(network="one")
            eventually(lambda: client.transport == "rdma")


@pytest.mark.parametrize("end", [0, 1], ids=["client", "node"])
def test_a_port_that_is_down_at_the_start_is_used_once_it_is_up(here, there, serve, connect, end):
    late = (here.add_nic("10.0.0.5"), there.add_nic("10.0.0.9"))[end]
    late.set(state="down")
    with Relay(serve().address, remote=True) as relay:
        client = connect(relay, "auto")
        assert client.transport == "tcp"
        late.set(state="up")
        eventually(lambda: client.transport == "rdma")


def test_a_nic_that_cannot_register_the_arena_leaves_the_others_on(here, there, serve, connect):
    here.add_nic("10.0.0.5"), there.add_nic("10.0.0.9")
    refusing = there.add_nic("10.0.0.10", registration="fails")
    node = serve()
    cache = new_cache(connect(node))
    assert_hits(cache, store(cache, 2))
    eventually(lambda: f"cannot use {refusing.name}" in node.log())
    assert "level=warning" in next(line for line in node.log().splitlines() if "cannot use" in line)
