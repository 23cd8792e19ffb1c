"""`make cluster`, and the dashboard and the alerts against the Prometheus that watches it."""

import json
import re
import ssl
import sys
import urllib.parse
import urllib.request

import psutil
import pytest
import yaml

from ctxmem.connectors import meter
from tests.deploy.support import DEPLOY, PROMTOOL, ROOT, run
from tests.support import WAIT_SECONDS, eventually, run_cli
from tests.support.trial import Trial

PORT = 7420  # in the network namespace that `make test-deploy` makes
DASHBOARD = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
RULES = yaml.safe_load((DEPLOY / "monitoring/alerts.yaml").read_text())["groups"][0]["rules"]
# No engine and no pool node is in that cluster. Their own tests scrape these.
ELSEWHERE = {meter.NAME, "ctxmem_peer_failing"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("poc") / "cluster"
    command = [sys.executable, "-m", "scripts.cluster", "--directory", directory]
    assert "ctxmem top" in run(*command, "start", cwd=ROOT).stdout
    try:
        assert "running already" in run(*command, "start", cwd=ROOT, check=False).stderr
        yield Trial.at(directory / "trial")
    finally:
        supervisor = psutil.Process(int(directory.with_suffix(".lock").read_text()))
        processes = supervisor.children(recursive=True)
        run(*command, "stop", cwd=ROOT)
    assert len(processes) >= 6
    assert not any(process.is_running() for process in processes)
    assert run(*command, "stop", cwd=ROOT).stdout == "No cluster is running.\n"


def fetch(request, context=None):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    with urllib.request.build_opener(*handlers).open(request, timeout=WAIT_SECONDS) as page:
        return page.read().decode()


def ask(query):
    query = query.replace("$job", "ctxmem").replace("$__rate_interval", "1m")
    url = f"http://127.0.0.1:{PORT + 40}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
    return json.loads(fetch(url))["data"]["result"]


@pytest.fixture(scope="module")
def watched(cluster):
    """Both tenants hit, and Prometheus has seen it."""

    def hitting():
        try:
            return len(ask("sum by (tenant) (rate(ctxmem_tenant_get_bytes_total[1m])) > 0")) == 2
        except OSError:  # it is still starting
            return False

    eventually(hitting)


def test_doctor_finds_every_node_well(cluster):
    sender = "--tenant-token-file", cluster.directory / "tenants/alpha.token"
    done = run_cli("doctor", "--json", *sender, env=cluster.env("admin"))
    assert done.returncode == 0, done.stdout
    passed = [one["check"] for one in json.loads(done.stdout)["findings"] if one["verdict"] == "ok"]
    for check in ("etcd", "object volume", "flash tier", "tcp", "shm"):
        assert passed.count(check) == 3


def test_the_metrics_follow_the_naming_rules(cluster, watched):
    token = cluster.credentials("monitor").token
    request = urllib.request.Request(
        f"https://127.0.0.1:{PORT + 2}/metrics", headers={"Authorization": f"Bearer {token}"}
    )
    page = fetch(request, ssl.create_default_context(cafile=cluster.directory / "ca.pem"))
    assert "ctxmem_lookup_missed_blocks_total" in page
    run(PROMTOOL, "check", "metrics", input=page)


@pytest.mark.parametrize("query", QUERIES)
def test_each_panel_has_data(watched, query):
    if meter.NAME in query:
        assert ask(query) == []
    else:
        eventually(lambda: ask(query))


@pytest.mark.parametrize("query", QUERIES + [rule["expr"] for rule in RULES])
def test_each_metric_and_label_exists(watched, query):
    for name, labels in re.findall(r"(ctxmem_\w+)(\{.*?\})?", query):
        if name == meter.NAME:
            assert set(re.findall(r"(\w+)!?=", labels)) <= set(meter.LABELS)
        elif name not in ELSEWHERE:
            assert ask(name + labels), name


def test_no_alert_holds_on_a_sound_cluster(watched):
    quick = [rule for rule in RULES if "rate(" not in rule["expr"]]
    assert [rule["alert"] for rule in quick if ask(rule["expr"])] == []
