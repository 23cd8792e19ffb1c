import json
import re
import socket
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

import ctxmem
from ctxmem.cli import COMMANDS, remote
from ctxmem.node.web import MAX_SCRAPES
from ctxmem.v1 import control_pb2 as pb
from tests.support import WAIT_SECONDS, contents, eventually, new_keys, run_cli


def put(node, count, ttl=None):
    keys = new_keys(count)
    with ctxmem.connect(node.address) as client:
        cache = client.namespace(model="m", dtype="uint8", block_tokens=1, block_bytes=4096)
        assert cache.put(keys, contents(keys, 4096), ttl=ttl).ok.all()


def scrape(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=WAIT_SECONDS) as page:
        return list(text_string_to_metric_families(page.read().decode()))


def test_status_and_metrics_count_what_was_put(node):
    put(node, 3)
    status = node.status()
    empty = {"blocks": 0, "bytes": 0, "stored_bytes": 0, "capacity_bytes": 0}
    dram = {"blocks": 3, "bytes": 12288, "stored_bytes": 12288, "capacity_bytes": 64 << 20}
    assert status["tiers"] == {"dram": dram, "flash": empty, "object": empty}
    assert (status["address"], status["version"]) == (node.address, ctxmem.__version__)
    assert status["counters"]["put_stored_blocks_total"] == 3

    metrics = {s.name: (f.type, s.value) for f in scrape(status["metrics_url"]) for s in f.samples}
    assert metrics["ctxmem_put_stored_blocks_total"] == ("counter", 3)
    assert metrics["ctxmem_dram_bytes"] == ("gauge", 12288)
    assert {f"ctxmem_{name.partition('.')[0]}" for name in status["counters"]} <= set(metrics)

    table = run_cli("status", "--node", node.address).stdout
    assert "dram 3 12KiB 12KiB 64MiB 0%" in " ".join(table.split())


def test_every_metric_call_and_command_is_documented(start_node, tmp_path, pytestconfig):
    manual = "".join(
        (pytestconfig.rootpath / f"docs/{page}.md").read_text()
        for page in ("operations", "monitoring")
    )
    counters = start_node("--flash", f"{tmp_path}:16M").counters()
    names = [
        re.sub("^(flash|object)_(?!dwpd)", "TIER_", name) for name in counters if "." not in name
    ]
    names += pb.DESCRIPTOR.services_by_name["Control"].methods_by_name
    assert [name for name in names if f"`{name}`" not in manual] == []
    assert {name for name in COMMANDS if f"ctxmem {name}" not in manual} <= {"bench"}


def test_expired_blocks_go_without_being_asked_for(node):
    put(node, 3, ttl=0.05)
    eventually(lambda: node.counters()["dram_blocks"] == 0)


def test_idle_scrapers_are_bounded(node):
    port = int(node.status()["metrics_url"].removesuffix("/metrics").rpartition(":")[2])
    idle = [
        socket.create_connection(("127.0.0.1", port), WAIT_SECONDS) for _ in range(MAX_SCRAPES + 1)
    ]
    assert idle[-1].recv(1) == b""
    assert node.terminate() == 0
    for connection in idle:
        connection.close()


def test_status_takes_a_list_and_ignores_proxies(node, shared_node):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        env = dict.fromkeys(("grpc_proxy", "https_proxy", "http_proxy"), proxy)
        env |= {"no_proxy": "", "no_grpc_proxy": ""}
        both = f"{node.address}, {shared_node.address}"
        done = run_cli("status", "--json", "--node", both, env=env)
    assert done.returncode == 0, done.stderr
    assert [one["address"] for one in json.loads(done.stdout)["nodes"]] == both.split(", ")


def test_a_node_on_every_interface_is_shown_under_the_host_given():
    info = pb.NodeInfo(host="0.0.0.0", port=1, control_port=2, metrics_port=3)
    node = remote.describe(pb.NodeStatus(info=info), "kv.example")
    assert (node["address"], node["control_address"]) == ("kv.example:1", "kv.example:2")
    assert node["metrics_url"] == "http://kv.example:3/metrics"


def test_no_node_is_one_line():
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{refusing.getsockname()[1]}"
        done = run_cli("status", "--node", address)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert f"cannot connect to {address}" in line
