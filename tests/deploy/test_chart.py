"""The Helm chart, checked by helm and a real API server. No pod runs."""

import json
import re

import pytest
import yaml

import ctxmem
from ctxmem.cluster.authority import Authority
from ctxmem.connectors.settings import Settings
from ctxmem.node.config import load_config
from tests.deploy.support import DEPLOY, TOOLS, run
from tests.support import new_keys
from tests.support.conversations import ask, is_whole, open_cache, put

CHART = DEPLOY / "helm/ctxmem"
HOST = "kv-ctxmem.cache.svc"
EVERYTHING = {
    "hugePages": {"amount": "50Gi"},
    "rdma": {"resource": "rdma/hca", "encryption": "external"},
    "etcd": {"secretName": "etcd"},
    "tls": {"certManager": {"enabled": True}},
    "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "exampleEngine": {"enabled": True},
    "tenants": [{"name": "default"}, {"name": "team.x", "quota": "1GiB", "max_connections": 9}],
    "settings": {"max_blocks": 200_000_000, "ttl": "1h", "fabric": {"traffic_class": 106}},
}
SHAPES = {
    "defaults": {},
    "daemons": EVERYTHING | {"flash": [{"size": "1TB", "hostPath": "/mnt/nvme0"}]},
    "memory nodes": EVERYTHING
    | {"kind": "StatefulSet", "flash": [{"size": "1TB", "request": "1Ti", "storageClass": "nvme"}]},
    "plain": {"keepDram": False, "tls": {"enabled": False}, "etcd": {"urls": ["http://etcd:2379"]}},
}


def helm(*arguments, values, check=True):
    command = TOOLS / "helm/bin/helm", *arguments, CHART, "--namespace=cache", "--values=-"
    return run(*command, input=json.dumps(values), env={"HOME": "/nonexistent"}, check=check)


def render(values):
    objects = filter(None, yaml.safe_load_all(helm("template", "kv", values=values).stdout))
    return {one["kind"]: one for one in objects}


def pod_of(objects):
    return (objects.get("DaemonSet") or objects["StatefulSet"])["spec"]["template"]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_settings_are_valid_and_name_only_what_is_mounted(shape, tmp_path):
    helm("lint", "--strict", values=SHAPES[shape])
    objects = render(SHAPES[shape])
    (file := tmp_path / "ctxmem.toml").write_text(text := objects["ConfigMap"]["data"][file.name])
    config = load_config(file, True, advertise="10.0.0.1")
    (node,) = pod_of(objects)["spec"]["containers"]
    mounts = tuple(f"{mount['mountPath']}/" for mount in node["volumeMounts"])
    assert all(path.startswith(mounts) for path in re.findall(r'"(/[^"]*)"', text))
    ports = [port["containerPort"] for port in node["ports"]]
    assert ports == [config.listen.port, config.control_port, config.metrics_port]
    assert node["image"] == f"ctxmem:{ctxmem.__version__}"


def custom_resource(group, kind):
    """Its schema is not the real one, which has no package, so only the envelope is checked."""
    plural, anything = f"{kind.lower()}s", {"x-kubernetes-preserve-unknown-fields": True}
    schema = {"openAPIV3Schema": {"type": "object", **anything}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def test_kubernetes_accepts_every_shape(kubectl):
    for group, kind in (
        ("cert-manager.io", "Certificate"),
        ("monitoring.coreos.com", "PodMonitor"),
    ):
        kubectl("create", "-f", "-", input=json.dumps(custom_resource(group, kind)))
    kubectl("wait", "--for=condition=established", "crd", "--all")
    kubectl("create", "namespace", "cache")
    kubectl("create", "serviceaccount", "default", "--namespace=cache")
    for values in SHAPES.values():
        manifests = helm("template", "kv", values=values).stdout
        strictly = "--validate=strict", "--warnings-as-errors", "--dry-run=server"
        assert (
            "service/kv-ctxmem" in kubectl("create", *strictly, "-f", "-", input=manifests).stdout
        )


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"drams": "1GiB"}, "drams"),
        ({"dram": 48}, "dram"),
        ({"flash": [{"size": "1TB"}]}, "needs a hostPath"),
        ({"rdma": {"resource": "rdma/hca"}}, "RDMA bypasses TLS"),
    ],
)
def test_a_wrong_value_is_refused(values, cause):
    done = helm("template", "kv", values=values, check=False)
    assert done.returncode and cause in done.stderr


def test_only_changed_settings_roll_the_pods():
    usual = pod_of(render({}))
    assert pod_of(render({"podMonitor": {"enabled": True}})) == usual
    assert pod_of(render({"settings": {"ttl": "1h"}}))["metadata"] != usual["metadata"]


def test_a_node_runs_on_the_rendered_settings_and_serves_the_example_engine(
    start_node, tmp_path, dram_file
):
    flash = [{"size": "64MiB", "hostPath": "/mnt/nvme0"}]
    objects = render({"dram": "64MiB", "flash": flash, "exampleEngine": {"enabled": True}})

    def here(text):
        text = text.replace("/mnt/dram/arena", str(dram_file))
        return re.sub("/(etc|var|mnt)/", rf"{tmp_path}/\1/", text)

    authority = Authority.create("pool")
    cert, key = authority.issue("node", [HOST])
    secrets = {f"tokens/{name}.token": name for name in ("admin", "monitor", "peers", "default")}
    secrets |= {"tls/ca.crt": authority.pem.cert, "tls/tls.crt": cert, "tls/tls.key": key}
    for name, text in (secrets | {"token": "default", "ca.crt": authority.pem.cert}).items():
        (file := tmp_path / "etc/ctxmem" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    prepare = [here(word) for word in pod_of(objects)["spec"]["initContainers"][0]["command"]]
    prepare[2] = prepare[2].replace("-o 7420 -g 7420", "")  # The test need not run as root.

    def start_pod(host):
        run(*prepare, env={"HOST_NAME": host, "PATH": "/usr/bin:/bin"})
        return node.start() if node else start_node("--advertise", "127.0.0.1", config=settings)

    node, settings = None, here(objects["ConfigMap"]["data"]["ctxmem.toml"])
    settings = settings.replace("https://etcd:2379", "https://127.0.0.1:1")
    node = start_pod("a")
    transfer = json.loads(here(objects["Pod"]["spec"]["containers"][0]["args"][1]))
    assert transfer["kv_connector_extra_config"]["address"] == f"{HOST}:7420"
    engine = Settings.read(transfer["kv_connector_extra_config"] | {"address": node.address})
    with engine.connect() as client:
        keys = put(open_cache(client), new_keys(4))
    env = {"CTXMEM_TOKEN": "admin", "CTXMEM_TLS_CA": engine.tls_ca, "CTXMEM_TLS_SERVER_NAME": HOST}

    def in_dram_after_a_restart_on(host):
        node.kill()
        start_pod(host)
        return ask("status", "--node", node.address, env=env)["nodes"][0]["tiers"]["dram"]["blocks"]

    assert in_dram_after_a_restart_on("a") == 4
    with engine.connect() as client:
        assert is_whole(open_cache(client), keys)
    assert in_dram_after_a_restart_on("b") == 0
