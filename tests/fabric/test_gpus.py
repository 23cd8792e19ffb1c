"""A host with eight GPUs and eight NICs: which NIC each GPU gets, and GPUDirect."""

import numpy as np
import pytest

from ctxmem.client.gpu import cuda
from ctxmem.node.rdma_checks import check_gpus
from ctxmem.v1.control_pb2 import Finding
from tests.client.common import BLOCK, assert_hits, new_cache, store
from tests.fabric.hosts import gpu_address
from tests.gpu.stand_in import StandIn
from tests.support import contents, eventually, new_keys
from tests.support.relay import Relay


@pytest.fixture
def nics(here, there, monkeypatch):
    monkeypatch.setattr(cuda, "PCI_DEVICES", here.pci_devices)
    here.add_nic("192.0.2.1", "management", gbps=25)
    there.add_nic("192.0.2.2", "management", gbps=25)
    for rail in range(8):
        there.add_nic(f"10.{rail}.0.9", f"rail{rail}")
    return here.add_eight_gpus()


@pytest.fixture
def gpu(monkeypatch):
    with StandIn(monkeypatch, number=5, pci_address=gpu_address(5)) as stand_in:
        yield stand_in


def there_and_back(gpu, client, tensor):
    cache, again = new_cache(client), new_cache(client)
    keys = store(cache, len(tensor))
    assert cache.get(keys, tensor).ok.all()
    assert np.array_equal(gpu.read(tensor), contents(keys, BLOCK))
    assert again.put(keys, tensor).ok.all()
    assert_hits(again, keys)


def test_doctor_tells_each_gpus_nic(here, nics):
    nics[7].set(state="down")
    for nic in nics[:4]:
        nic.set(state="up" if nic is nics[0] else "down")
    findings = list(check_gpus(here.pci_devices))
    assert [finding.verdict for finding in findings] == [Finding.OK] * 8
    assert findings[5].detail == f"{gpu_address(5)} uses {nics[5].name}:1, on its PCI switch"
    assert findings[1].detail == f"{gpu_address(1)} uses {nics[0].name}:1, in its NUMA node"
    nics[0].set(state="down")
    assert next(check_gpus(here.pci_devices)).verdict == Finding.WARNING


def test_a_gpu_gets_the_nic_on_its_switch_and_then_the_next_nearest(gpu, nics, serve, connect):
    client = connect(serve())
    tensor = client.register(gpu.poisoned(3, BLOCK))
    assert client.gpu_path(tensor) == "dma-buf"
    registered = [tensor.nbytes in [call["size"] for call in nic.calls("register")] for nic in nics]
    assert registered == [nic is nics[5] for nic in nics]
    launches = gpu.launches
    there_and_back(gpu, client, tensor)
    assert gpu.launches == launches
    eventually(lambda: [nic for nic in nics if nic.queue_pairs()] == [nics[5]])

    nics[5].set(network="none")
    there_and_back(gpu, client, tensor)
    eventually(lambda: client.gpu_path(tensor) and any(nics[n].queue_pairs() for n in (4, 6, 7)))
    eventually(lambda: not any(nic.queue_pairs() for nic in nics[:4]))
    there_and_back(gpu, client, tensor)


@pytest.mark.parametrize("peer_dma", ["fails", "vanishes"])
def test_a_nic_that_cannot_reach_the_gpu_stages(gpu, nics, serve, connect, caplog, peer_dma):
    nics[5].set(peer_dma=peer_dma)
    client = connect(serve())
    tensor = client.register(gpu.poisoned(3, BLOCK))
    there_and_back(gpu, client, tensor)
    assert client.gpu_path(tensor) == "staged"
    assert "blocks are staged" in caplog.text and "lost the node" not in caplog.text


@pytest.mark.parametrize("first", ["get", "put"])
def test_a_call_in_which_gpudirect_fails_is_staged(gpu, nics, serve, connect, first):
    client = connect(serve())
    tensor, keys = client.register(gpu.poisoned(3, BLOCK)), new_keys(3)
    assert client.gpu_path(tensor) == "dma-buf"
    nics[5].set(peer_dma="fails")
    if first == "put":
        assert new_cache(client).put(keys, tensor).ok.all()
    there_and_back(gpu, client, tensor)


def test_each_node_gets_its_own_path(gpu, nics, serve, connect):
    near, far = serve(), serve()
    keys = new_keys(4)
    for node, half in ((near, keys[:2]), (far, keys[2:])):
        cache = new_cache(connect(node), model="m")
        assert cache.put(half, contents(half, BLOCK), chain=False).ok.all()
    with Relay(far.address, remote=True) as relay:
        near.address += f",{relay.address}"
        client = connect(near, "auto")
        tensor = client.register(gpu.poisoned(4, BLOCK))
        eventually(lambda: client.gpu_path(tensor) == "mapped")
        assert new_cache(client, model="m").get(keys, tensor).ok.all()
    assert np.array_equal(gpu.read(tensor), contents(keys, BLOCK))
    counters = client.counters()
    assert (counters["mapped_bytes"], counters["staged_bytes"]) == (2 * BLOCK, 0)


def test_memory_is_registered_afresh_after_a_sleep(gpu, nics, serve, connect):
    client = connect(serve())
    tensor = client.register(gpu.poisoned(3, BLOCK))
    client.unregister(tensor)
    assert client.gpu_path(tensor) == "staged"
    assert client.gpu_path(client.register(tensor)) == "dma-buf"
    whole = [call for call in nics[5].calls("register") if call["size"] == tensor.nbytes]
    assert len(whole) == 2
