"""Two Soft-RoCE devices on networks that do not reach each other. The guest has the first."""

import subprocess

import pytest

import ctxmem
from tests.client.common import BLOCK
from tests.support import WAIT_SECONDS, eventually
from tests.support.traffic import traffic

SECOND = "198.51.100.1"


def run(*commands):
    for command in commands:
        subprocess.run(command.split(), check=True, timeout=WAIT_SECONDS)


def add_second_device():
    run(
        "ip link add dummy1 mtu 9000 up type dummy",
        f"ip address add {SECOND}/24 dev dummy1",
        "rdma link add rxe1 type rxe netdev dummy1",
    )


@pytest.fixture
def second_device():
    add_second_device()
    yield
    subprocess.run(["ip", "link", "delete", "dummy1"], check=False)


def queue_pairs(device):
    listed = subprocess.run(
        ["rdma", "resource", "show", "qp"], capture_output=True, text=True
    ).stdout
    return sum(f"{device}/" in line and "type RC" in line for line in listed.splitlines())


def test_a_device_that_is_deleted_in_mid_transfer_costs_only_its_path(
    second_device, start_node, caplog
):
    caplog.set_level("INFO", "ctxmem")
    node = start_node(config='policy = "lru"\n[fabric]\ntraffic_class = 106')
    with ctxmem.connect(node.address, "rdma", timeout=WAIT_SECONDS) as client:
        with traffic(client, 8 * BLOCK) as go_on:
            eventually(lambda: queue_pairs("rxe0") and queue_pairs("rxe1"))
            # This returns only once both ends have noticed, and have closed the device.
            run("rdma link delete rxe1", "ip link delete dummy1")
            go_on()
            caplog.clear()
            add_second_device()
            eventually(lambda: "RDMA works over rxe1" in caplog.text)
        assert "lost the node" not in caplog.text
