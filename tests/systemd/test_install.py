"""deploy/install, before systemd runs. It leaves the node that test_unit.py starts."""

import shutil
import zipfile
from pathlib import Path

import pytest

from tests.deploy.support import DEPLOY, ROOT, run
from tests.support.trial import Trial

HOME, SETTINGS = Path("/opt/ctxmem"), Path("/etc/ctxmem")
DROP_IN = Path("/etc/systemd/system/ctxmem.service.d/10-paths.conf")
CONFIG = """
listen = "192.0.2.1:7420"
dram = "32MiB"
flash = ["/var/lib/flash 100%:64MiB"]
rdma = ["rxe0"]

[tls]
ca = "/etc/ctxmem/trial/ca.pem"
cert = "/etc/ctxmem/trial/node1/node.pem"
rdma = "external"

[admin]
token_file = "/etc/ctxmem/admin.token"

[tenants.alpha]
token_file = "/etc/ctxmem/alpha.token"
"""

pytestmark = pytest.mark.timeout(600)


def install(*arguments, **options):
    return run(DEPLOY / "install", *arguments, timeout=600, **options)


def snapshot():
    files = [SETTINGS / "ctxmem.toml", DROP_IN, HOME / "current/complete"]
    return [(file.resolve(), file.stat().st_mtime_ns) for file in files]


def test_it_installs_upgrades_rolls_back_and_changes_nothing_twice(tmp_path):
    assert "name a wheel" in install(check=False).stderr
    assert "no wheel for" in install(tmp_path, check=False).stderr
    install(ROOT / "dist")
    first = snapshot()
    assert run("/usr/local/bin/ctxmem", "--version").stdout.startswith("ctxmem ")
    assert "no earlier release" in install("--rollback", check=False).stderr

    version = run(
        "/usr/bin/python3", "-c", "import sys; print(min(12, sys.version_info[1]))"
    ).stdout
    (wheel,) = (ROOT / "dist").glob(f"*-cp3{version.strip()}-*_x86_64.whl")
    assert "Writing" not in install(wheel).stdout
    assert snapshot() == first

    with zipfile.ZipFile(shutil.copy(wheel, tmp_path), "a") as other:
        other.comment = b"another build"
    install(tmp_path / wheel.name)
    assert snapshot() != first
    install("--rollback")
    assert snapshot() == first


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("drma = 1", "unknown setting 'drma'"),
        ('flash = ["/var/unmounted/ctxmem:1G"]', "No such file"),
        ('flash = ["/var/lib:1G"]\nencryption = false', "is not empty"),
        ('[tenants.a]\ntoken_file = "/root/a.token"', "cannot see /root/a.token"),
    ],
)
def test_bad_settings_change_nothing(tmp_path, text, complaint):
    before = snapshot()
    (tmp_path / "bad.toml").write_text(text)
    done = install("--config", tmp_path / "bad.toml", check=False)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert complaint in line
    assert snapshot() == before


def test_the_unit_follows_the_settings(tmp_path):
    trial = Trial(SETTINGS / "trial", "--nodes", "192.0.2.1:7420").directory
    shutil.move(trial / "node1/node.key", SETTINGS / "credentials/tls.key")
    (SETTINGS / "credentials/key_file").write_text("ab" * 32)
    for token in ("admin.token", "tenants/alpha.token"):
        run("install", "-m", "640", "-g", "ctxmem", trial / token, SETTINGS)
    (tmp_path / "node.toml").write_text(CONFIG)
    install("--config", tmp_path / "node.toml")
    assert "LoadCredential=tls.key:" in DROP_IN.read_text()
    assert Path("/var/lib/flash 100%").owner() == "ctxmem"
