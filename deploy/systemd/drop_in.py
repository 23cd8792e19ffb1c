"""drop_in.py CONFIG CREDENTIALS: makes a node's directories, and prints what its unit needs."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from ctxmem.node import ipsec
from ctxmem.node.config import CREDENTIALS, Config, ConfigError, load_config

USER = "ctxmem"
PYTHON = "/opt/ctxmem/current/bin/python"
# The unit hides these, or gives the node empty ones of its own.
HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")


def directories(config: Config) -> Iterator[Path]:
    yield from (drive.directory for drive in config.flash)
    yield from filter(None, [config.object_directory])
    if config.persistent:
        yield config.state.absolute()


def dram_file(config: Config) -> Path | None:
    """A rollback runs this script with a release that lacks the setting."""
    path: Path | None = getattr(config, "dram_file", None)
    return path and path.absolute()


def check_visible(config: Config, credentials: Path) -> None:
    tables = [config.tls, config.etcd_tls, config.admin, config.monitor, config.peers]
    named = [v for t in (*tables, *config.tenants.values()) if t for _, v in t]
    for path in (*directories(config), config.key_file, dram_file(config), *named):
        if isinstance(path, Path) and any(path.is_relative_to(place) for place in HIDDEN):
            sys.exit(f"install: the service cannot see {path}; move it to {credentials.parent}")


def hand_over(directory: Path) -> None:
    """Makes the directory for the node's user. A missing parent means an unmounted drive."""
    directory.mkdir(mode=0o700, exist_ok=True)
    if directory.owner() != USER:
        if any(entry.name != "lost+found" for entry in directory.iterdir()):
            sys.exit(f"install: {directory} is not empty; if it is the node's, chown it to {USER}")
        shutil.chown(directory, USER, USER)


def quoted(path: Path) -> str:
    """The leading dash lets the unit start even if the path is missing, as on a failed drive."""
    if not str(path).isprintable() or {'"', "\\"} & set(str(path)):
        sys.exit(f"install: a unit cannot name the directory {str(path)!r}")
    return f'"-{str(path).replace("%", "%%")}"'


def ipsec_check(config: Config) -> list[str]:
    """Has systemd check the policies as root before each start, since the node cannot."""
    if not config.tls or config.tls.rdma != "ipsec" or config.rdma == "off":
        return []
    # A rollback runs this script with a release that checks for itself.
    if not (variable := getattr(ipsec, "CHECKED_DEVICES", None)):
        return []
    names = ipsec.protected_devices() if config.rdma == "auto" else [d[0] for d in config.rdma]
    if not all(re.fullmatch(r"[\w.-]+", name) for name in names):
        sys.exit(f"install: a unit cannot name the RDMA devices {names}")
    return [
        f"ExecStartPre=+{PYTHON} -I -m ctxmem.node.ipsec {' '.join(names)}",
        f'Environment="{variable}={" ".join(names)}"',
    ]


def main(file: Path, credentials: Path) -> None:
    os.environ |= {"CREDENTIALS_DIRECTORY": str(credentials), "XDG_STATE_HOME": "/var/lib"}
    os.chdir("/")  # as the service
    config = load_config(file)
    check_visible(config, credentials)
    print("# Written by deploy/install from ctxmem.toml. Put your own settings in another file.")
    print("[Service]")
    for directory in directories(config):
        hand_over(directory)
        print(f"ReadWritePaths={quoted(directory)}")
    if path := dram_file(config):
        print(f"ReadWritePaths={quoted(path.parent)}")
        print("RemoveIPC=no")  # systemd would delete the user's files in /dev/shm at each stop
    for line in ipsec_check(config):
        print(line)
    for name in CREDENTIALS:
        if (credentials / name).exists():
            print(f"LoadCredential={name}:{credentials / name}")


if __name__ == "__main__":
    try:
        main(*(Path(argument).absolute() for argument in sys.argv[1:]))
    except ConfigError as error:
        sys.exit(f"install: {error}")
    except OSError as error:
        sys.exit(f"install: {error.filename}: {error.strerror}")
