"""The files under deploy/, each checked by its own tool."""

import json
import shutil

import pytest
import yaml

import ctxmem
from ctxmem.node import machine
from ctxmem.node.config import CREDENTIALS, load_config
from tests.deploy.support import DEPLOY, TOOLS, run

MANIFESTS = DEPLOY / "kubernetes/ctxmem.yaml"
UNIT = DEPLOY / "systemd/ctxmem.service"


@pytest.fixture
def large_host(monkeypatch):
    monkeypatch.setattr(machine, "memory_limit", lambda: 1 << 40)


@pytest.mark.parametrize("file", sorted(DEPLOY.glob("examples/*.toml")), ids=lambda f: f.stem)
def test_an_example_is_a_valid_config(file, large_host, tmp_path, monkeypatch):
    for name in set(CREDENTIALS) - {"key_file"} if file.stem != "loopback" else ():
        (tmp_path / name).touch()
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    config = load_config(file)
    assert not config.exposed or (config.tls and config.tenants)


@pytest.mark.parametrize("pinning", sorted(DEPLOY.glob("examples/*.conf")), ids=lambda f: f.stem)
def test_systemd_accepts_the_unit_with_a_pinning(pinning, tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("/opt/ctxmem/current/bin/ctxmem", "/bin/true"))
    (tmp_path / "ctxmem.service.d").mkdir()
    shutil.copy(pinning, tmp_path / "ctxmem.service.d")
    assert run("systemd-analyze", "verify", "--recursive-errors=no", unit).stderr == ""


def test_systemd_rates_the_unit_as_well_confined():
    run("systemd-analyze", "security", "--offline=yes", "--threshold=20", UNIT)


def test_compose_accepts_its_file():
    file = DEPLOY / "container/compose.yaml"
    done = run(TOOLS / "compose/bin/docker-compose", "-f", file, "config", "--format", "json")
    node = json.loads(done.stdout)["services"]["node"]
    assert node["image"] == f"ctxmem:{ctxmem.__version__}"
    assert (DEPLOY / node["build"]["dockerfile"]).is_file()


def test_the_config_map_fits_the_pod(large_host, tmp_path):
    _, settings, daemons = yaml.safe_load_all(MANIFESTS.read_text())
    (tmp_path / "ctxmem.toml").write_text(settings["data"]["ctxmem.toml"])
    config = load_config(tmp_path / "ctxmem.toml", advertise="host1")
    (container,) = daemons["spec"]["template"]["spec"]["containers"]
    ports = [port["containerPort"] for port in container["ports"]]
    assert ports == [config.listen.port, config.control_port, config.metrics_port]
    mounts = {mount["mountPath"] for mount in container["volumeMounts"]}
    assert {str(config.flash[0].directory), str(config.tls.key.parent)} <= mounts
    assert container["image"] == f"ctxmem:{ctxmem.__version__}"


def test_kubernetes_accepts_the_manifests(kubectl):
    apply = "apply", "--validate=strict", "--warnings-as-errors", "-f", "-"
    assert "daemonset.apps/ctxmem created" in kubectl(*apply, input=MANIFESTS.read_text()).stdout
    misspelt = MANIFESTS.read_text().replace("hostNetwork", "hostNetworks")
    assert "unknown field" in kubectl(*apply, input=misspelt, check=False).stderr
