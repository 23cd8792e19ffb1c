import pytest

import ctxmem
from ctxmem.connectors.settings import Settings
from tests.support import eventually, new_keys


def test_the_settings_reach_the_client(shared_node, transport):
    settings = Settings.read({"address": shared_node.address, "transport": transport})
    with settings.connect() as client:
        assert client.transport == transport


def test_an_engine_may_start_before_its_node(node):
    node.kill()
    with Settings(address=node.address).connect() as client:
        cache, keys = client.namespace("model", "uint8", 1, 4), new_keys(1)
        assert cache.put(keys, b"data").status[0] == ctxmem.Status.UNAVAILABLE
        node.start()
        eventually(lambda: cache.put(keys, b"data").ok.all())


def test_values_may_be_text_as_in_an_environment_variable():
    settings = Settings.read({"timeout": "0.5", "ttl": "60", "rdma_devices": ["mlx5_0:1"]})
    assert (settings.timeout, settings.ttl, settings.rdma_devices) == (0.5, 60, ("mlx5_0:1",))


@pytest.mark.parametrize(
    "values",
    [
        {"adress": "kv1:7420"},
        {"address": 7420},
        {"transport": "udp"},
        {"timeout": 0},
        {"ttl": -1},
        {"rdma_devices": "mlx5_0"},
        {"weights_id": ""},
    ],
    ids=str,
)
def test_a_bad_setting_is_named_beside_the_good_ones(values):
    (name,) = values
    with pytest.raises(ctxmem.UsageError, match=rf"\({name}: .*the settings are address, "):
        Settings.read(values)


def test_a_malformed_address_is_a_mistake_and_not_an_outage():
    with pytest.raises(ctxmem.UsageError, match="HOST:PORT"):
        Settings.read({"address": "kv1"}).connect()


def test_a_connector_adds_settings_by_subclassing():
    class More(Settings):
        depth: int = 1

    assert More.read({"depth": 3}).depth == 3
    with pytest.raises(ctxmem.UsageError, match=r"the settings are .*depth"):
        More.read({"width": 3})
