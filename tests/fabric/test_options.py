"""What each end asks of its NIC."""

import numpy as np
import pytest

import ctxmem
from tests.client.common import BLOCK, KINDS, assert_hits, memory, new_cache, store

LOSSLESS = (
    "[fabric]\ntraffic_class = 106\nservice_level = 3\npartition_key = 0x20\nack_timeout = 18"
)


def options_of(nic):
    asked = nic.calls("init")[-1] | nic.calls("connect")[-1] | nic.calls("ready")[-1]
    return [asked[name] for name in ("traffic_class", "service_level", "partition", "ack_timeout")]


def test_a_client_takes_the_nodes_options_unless_it_has_its_own(here, there, serve, connect):
    ours, theirs = here.add_nic("10.0.0.5"), there.add_nic("10.0.0.9")
    node = serve(LOSSLESS)
    connect(node)
    assert options_of(ours) == options_of(theirs) == [106, 3, 2, 18]
    connect(node, fabric={"traffic_class": 0, "partition_key": 0x8010})
    assert (options_of(ours), options_of(theirs)) == ([0, 3, 1, 18], [106, 3, 2, 18])


def test_a_partition_that_the_port_is_not_in_is_named(here, there, serve, connect):
    here.add_nic("10.0.0.5"), there.add_nic("10.0.0.9")
    with pytest.raises(ctxmem.ConnectError, match="partition_key"):
        connect(serve(), fabric={"partition_key": 0x99})


@pytest.mark.parametrize("grh", ["required", "optional"])
def test_infiniband_gets_a_route_header_where_the_port_needs_one(here, there, serve, connect, grh):
    ours = here.add_nic("fe80::5", kind="infiniband", grh=grh)
    there.add_nic("fe80::9", kind="infiniband")
    connect(serve())
    assert ours.calls("connect")[-1]["grh"] == (grh == "required")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("relaxed", [True, False])
def test_a_get_is_in_place_on_return_with_either_ordering(
    here, there, serve, connect, kind, relaxed
):
    ours, theirs = here.add_nic("10.0.0.5"), there.add_nic("10.0.0.9")
    client = connect(serve(None if relaxed else "[fabric]\nrelaxed_ordering = false"))
    cache, buffer = new_cache(client), memory(client, kind, 5 * BLOCK)
    assert_hits(cache, store(cache, 5), buffer)
    assert any(call["relaxed"] for call in ours.calls("register")) == (relaxed and kind != "plain")
    assert theirs.calls("register")[0]["relaxed"] == relaxed


def test_connections_open_no_device_and_spread_their_interrupts(here, there, serve, connect):
    here.add_nic("10.0.0.5")
    theirs = there.add_nic("10.0.0.9")
    node = serve()
    for _ in range(4):
        connect(node)
    assert len(theirs.calls("open")) == 1
    assert {call["vector"] for call in theirs.calls("queue")} == {0, 1, 2, 3}


def test_memory_is_registered_with_every_nic_before_a_get(here, there, serve, connect):
    ours = [here.add_nic(f"10.0.0.{n}") for n in (5, 6, 7)]
    there.add_nic("10.0.0.9")
    buffer = connect(serve()).register(np.zeros(123 * BLOCK, np.uint8))
    for nic in ours:
        assert buffer.nbytes in [call["size"] for call in nic.calls("register")]


@pytest.mark.parametrize(
    ("fabric", "cause"),
    [
        ({"trafic_class": 1}, "no option 'trafic_class'"),
        ({"traffic_class": 256}, "between 0 and 255"),
        ({"ack_timeout": 0}, "between 1 and 31"),
        ({"service_level": True}, "a number"),
        ({"relaxed_ordering": 1}, "true or false"),
        ("106", "a table"),
    ],
)
def test_a_wrong_option_is_named(fabric, cause):
    with pytest.raises(ctxmem.UsageError, match=cause):
        ctxmem.connect("127.0.0.1:1", fabric=fabric)
