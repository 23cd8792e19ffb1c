"""A purge reaches every node, whatever becomes of what etcd holds."""

import pytest

from ctxmem.client.client import open_client
from ctxmem.credentials import Credentials
from tests.hosts.etcd import PORT, RELEASES, EtcdProcess
from tests.support import WAIT_SECONDS, eventually, new_keys, run_cli
from tests.support.conversations import held_bytes, open_cache, put
from tests.support.trial import Trial

EACH_RELEASE = pytest.mark.parametrize("etcd", RELEASES, indirect=True)


@pytest.fixture
def away(add_node, connect):
    """A node that has flushed blocks of the sessions `one` and `two`, and has died."""
    node = add_node(flash=True)
    client = connect(node, 1)
    for session in ("one", "two"):
        put(open_cache(client), new_keys(4), session=session)
    assert client.flush()
    node.kill()
    return node


def purge(node, session):
    return run_cli("purge", "--node", node.address, "--session", session)


@EACH_RELEASE
@pytest.mark.parametrize("folder", ["", "members/", "roster/"])
def test_deleted_keys_are_written_again(etcd, away, add_node, folder):
    nodes = here, _ = add_node(), add_node()
    eventually(lambda: here.counters()["cluster_absent"] == 1)
    assert purge(here, "one").returncode == 1
    etcd.ctl("del", "--prefix", f"/ctxmem/default/{folder}")
    assert f"missed {away.address}" in purge(here, "two").stderr
    eventually(lambda: etcd.keys("members") == {node.address for node in nodes})
    eventually(lambda: len(etcd.keys("purges")) == 2)
    assert etcd.keys("roster") == {node.address for node in (*nodes, away)}
    assert away.address in run_cli("doctor", "--node", here.address).stdout
    assert held_bytes([away.start()]) == [0]


@EACH_RELEASE
def test_purges_before_and_after_a_restore_reach_every_node(etcd, away, add_node):
    here, cut = add_node(), add_node()
    with open_client(cut.address, "tcp", Credentials(), WAIT_SECONDS, follow=False) as client:
        put(open_cache(client), new_keys(4), session="two")
    etcd.save_snapshot()
    for _ in range(20):
        etcd.ctl("put", "another/key", "value")
    assert purge(here, "one").returncode == 1
    seen = etcd.revision()
    etcd.restore_snapshot()
    eventually(lambda: len(etcd.keys("purges")) == 1)

    # This node can hear of the next purge only from etcd, at a revision that it has passed before.
    with here.host.cut_off(only_port=7421):
        assert f"{cut.address} (" in purge(here, "two").stderr
    assert etcd.revision() < seen
    eventually(lambda: held_bytes([cut]) == [0])
    assert held_bytes([away.start()]) == [0]


@pytest.mark.parametrize("returns", ["coordinator", "another node"])
def test_an_unpublished_purge_outlives_its_node(etcd, away, add_node, returns):
    coordinator, other = add_node(), add_node()
    eventually(lambda: coordinator.counters()["cluster_members"] == 2)
    etcd.kill()
    eventually(lambda: other.counters()["etcd_failing"])
    assert run_cli("purge", "--node", coordinator.address, "--tenant", "default").returncode == 1
    for node in (coordinator, other):
        node.kill()
    etcd.start()
    (coordinator if returns == "coordinator" else other).start()
    eventually(lambda: etcd.keys("purges"))
    assert held_bytes([away.start()]) == [0]


def test_a_missed_purge_counts_as_applied_only_once_it_is_durable(away, add_node, tmp_path):
    assert run_cli("purge", "--node", add_node().address, "--tenant", "default").returncode == 1
    obstacles = [
        file.with_suffix(".partial")
        for file in (away.state / "tombstones", *tmp_path.glob("*/tombstones"))
    ]
    for obstacle in obstacles:
        obstacle.mkdir()
    assert held_bytes([away.start()]) == [0]
    assert not (away.state / "purges").exists()
    assert "not recorded yet" in run_cli("doctor", "--node", away.address).stdout
    obstacles[0].rmdir()
    eventually((away.state / "purges").exists)


@pytest.mark.parametrize("release", RELEASES)
def test_the_settings_of_init_work_over_tls(network, start_node, tmp_path, release, request):
    etcd_host, host = network.add_host(), network.add_host()
    where = ("--etcd", f"{etcd_host.ip}:{PORT}", "--nodes", f"{host.ip}:7420")
    trial = Trial(tmp_path / "trial", *where)
    etcd = EtcdProcess(tmp_path, etcd_host, trial.directory / "etcd/etcd.yaml", release).start()
    request.addfinalizer(etcd.kill)
    node = start_node(config=trial.config(), address=f"{host.ip}:7420", wrapper=host.wrapper)
    eventually(lambda: etcd.keys("members") == {node.address})
