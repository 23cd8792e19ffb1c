"""The installed unit under a real systemd, with a Soft-RoCE device. The tests run in order."""

import json
from pathlib import Path

import pytest

from tests.deploy.support import DEPLOY
from tests.support import WAIT_SECONDS, eventually, new_keys
from tests.support.conversations import ask
from tests.support.trial import Trial
from tests.tiers.support import get, namespace, put

ADDRESS, SETTINGS = "192.0.2.1:7420", Path("/etc/ctxmem")
KEYS = new_keys(16)
trial = Trial.at(SETTINGS / "trial")


def connect(transport="rdma", **options):
    return trial.connect(ADDRESS, transport=transport, timeout=WAIT_SECONDS, **options)


def assert_in_dram():
    """Asks before it reads, since a read would bring the blocks from flash."""
    keys = [bytes(key).hex() for key in KEYS]
    located = ask("locate", "--node", ADDRESS, *keys, env=trial.env("admin"))
    assert sum(place["tier"] == "dram" for place in located["places"]) == len(KEYS)
    with connect() as client:
        assert get(namespace(client), KEYS).all()


def test_the_install_starts_it_confined(systemd):
    started = systemd.run(DEPLOY / "install", check=False)
    assert started.returncode == 0, started.stderr + systemd.journal()
    assert (systemd.show("ActiveState"), systemd.show("UnitFileState")) == ("active", "enabled")
    assert systemd.show("StatusText") == f"Serving on {ADDRESS}"
    pid = systemd.show("MainPID")
    text = systemd.run("cat", f"/proc/{pid}/status").stdout
    status = {name: value.split() for name, value in (s.split(":", 1) for s in text.splitlines())}
    assert "0" not in status["Uid"]
    assert (status["CapBnd"], status["NoNewPrivs"], status["Seccomp"]) == (["0" * 16], ["1"], ["2"])
    assert not Path("/var/lib/ctxmem/master.key").exists()  # the credential is in use

    systemd.run(DEPLOY / "install")
    assert systemd.show("MainPID") == pid


@pytest.mark.parametrize("mover", ["rdma", "shm", "tcp"])
def test_it_serves(systemd, mover):
    with connect(mover) as client:
        assert get(namespace(client), put(namespace(client), 16)).all()
        assert client.transport == mover


def test_the_acceptance_command_faults_only_the_guests_file_system(systemd):
    env = [f"{name}={value}" for name, value in trial.env("admin").items()]
    flags = "--strict", "--json", "--tenant-token-file", SETTINGS / "alpha.token"
    done = systemd.run("env", *env, "/usr/local/bin/ctxmem", "doctor", *flags, check=False)
    findings = json.loads(done.stdout)["findings"]
    faulted = {one["check"] for one in findings if one["verdict"] != "ok"}
    assert faulted <= {"direct I/O"}  # tmpfs has it only since Linux 6.6
    assert done.returncode == len(faulted)
    checks = {one["check"] for one in findings if one["node"] == ADDRESS}
    assert {"rdma", "GID", "MTU", "memlock", "flash tier", "certificate"} <= checks


def test_a_reload_takes_a_new_tenant_and_survives_a_mistake(systemd):
    pid, config = systemd.show("MainPID"), SETTINGS / "ctxmem.toml"
    (SETTINGS / "beta.token").write_text("the token of beta")
    good = config.read_text() + f'[tenants.beta]\ntoken_file = "{SETTINGS}/beta.token"\n'
    config.write_text("nonsense")
    systemd.run("systemctl", "reload", "ctxmem")
    eventually(lambda: "the last reload failed" in systemd.show("StatusText"))
    assert systemd.journal("-p", "err").startswith('level=error part=cli.serve msg="not reloaded')
    config.write_text(good)
    systemd.run("systemctl", "reload", "ctxmem")
    eventually(lambda: "failed" not in systemd.show("StatusText"))
    with connect(token="the token of beta") as client:
        put(namespace(client), 1)
    assert systemd.show("MainPID") == pid


def test_a_restart_is_warm_without_a_flush(systemd):
    shorter = Path("/etc/systemd/system/ctxmem.service.d/watchdog.conf")  # for the next test
    shorter.write_text("[Service]\nWatchdogSec=10\nTimeoutAbortSec=1\n")
    systemd.run("systemctl", "daemon-reload")
    with connect() as client:
        put(namespace(client), KEYS)
    systemd.run("systemctl", "restart", "ctxmem")
    assert_in_dram()
    assert (systemd.show("NRestarts"), systemd.show("NFileDescriptorStore")) == ("0", "1")


def test_the_watchdog_replaces_a_node_that_hangs(systemd):
    systemd.run("systemctl", "kill", "--signal=STOP", "ctxmem")
    eventually(lambda: systemd.show("NRestarts") == "1")
    eventually(lambda: systemd.show("ActiveState") == "active")
    assert "Watchdog timeout" in systemd.journal()
    assert_in_dram()


def test_another_size_starts_at_once_with_empty_dram(systemd):
    config = SETTINGS / "ctxmem.toml"
    config.write_text(config.read_text().replace('dram = "32MiB"', 'dram = "48MiB"'))
    systemd.run("systemctl", "restart", "ctxmem")
    assert "discarding the DRAM that systemd has kept" in systemd.journal()
    with connect() as client:
        assert get(namespace(client), KEYS).all()
    systemd.run("systemctl", "restart", "ctxmem")
    assert_in_dram()


def test_a_named_dram_file_outlasts_a_stop(systemd):
    config = SETTINGS / "ctxmem.toml"
    config.write_text('dram_file = "/dev/shm/ctxmem"\n' + config.read_text())
    systemd.run(DEPLOY / "install")
    assert systemd.show("NFileDescriptorStore") == "0"
    with connect() as client:
        assert get(namespace(client), KEYS).all()
    systemd.run("systemctl", "stop", "ctxmem")
    systemd.run("systemctl", "start", "ctxmem")
    assert_in_dram()
    systemd.run("systemctl", "stop", "ctxmem")
    assert systemd.show("Result") == "success"
