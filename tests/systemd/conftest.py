import shutil
import subprocess
from pathlib import Path

import pytest

from tests.deploy.support import run
from tests.support import eventually

JOURNAL = ("systemd-journald.service", "systemd-journald.socket", "systemd-journald-dev-log.socket")


class Systemd:
    """Process 1 of a PID namespace, with the journal and no other unit of the host's."""

    def __init__(self, pid):
        self._enter = ["nsenter", "-t", pid, "-p", "-m"]

    def run(self, *command, **options):
        return run(*self._enter, *command, timeout=400, **options)

    def show(self, name):
        return self.run("systemctl", "show", "ctxmem", "--value", "-p", name).stdout.strip()

    def journal(self, *flags):
        self.run("journalctl", "--sync")
        return self.run("journalctl", "-u", "ctxmem", "-o", "cat", *flags).stdout


@pytest.fixture(scope="session")
def systemd():
    units = Path("/run/units")
    (units / "basic.target.wants").mkdir(parents=True)
    for target in ("sysinit", "basic", "multi-user"):
        (units / f"{target}.target").write_text("[Unit]\nDefaultDependencies=no\n")
    for name in JOURNAL:
        shutil.copy(f"/lib/systemd/system/{name}", units)
        (units / "basic.target.wants" / name).symlink_to(units / name)
    Path("/etc/machine-id").write_text("1" * 32 + "\n")
    run("mount", "-t", "cgroup2", "none", "/sys/fs/cgroup")
    env = {
        "container": "test",
        "SYSTEMD_UNIT_PATH": f"/etc/systemd/system:{units}",
        "SYSTEMD_GENERATOR_PATH": "/nonexistent",
    }
    command = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command += ["--propagation=shared"]  # as on a host; credentials are mounted through it
    command += ["/lib/systemd/systemd", "--system", "--unit=basic.target"]
    with subprocess.Popen(command, env=env) as outer:
        eventually(Path("/run/systemd/journal/stdout").exists)
        manager = Systemd(Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text().strip())
        try:
            yield manager
            print(manager.journal())
        finally:
            outer.kill()
