"""What a node and systemd tell each other. Outside a unit, these calls do nothing."""

import logging
import os
import socket
import sys
from pathlib import Path

_FIRST_PASSED_DESCRIPTOR = 3

log = logging.getLogger(__name__)


def notify(*assignments: str, descriptor: int | None = None) -> None:
    """As sd_pid_notify_with_fds(3)."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    abstract = "\0" + address[1:] if address.startswith("@") else None
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.settimeout(5)
            manager.connect(abstract or address)
            descriptors = [] if descriptor is None else [descriptor]
            socket.send_fds(manager, ["\n".join(assignments).encode()], descriptors)
    except OSError as error:
        log.warning("cannot notify systemd: %s", error)


def has_descriptor_store() -> bool:
    """systemd sets FDSTORE from version 254 on. Our unit sets it too, for older versions."""
    return bool(os.environ.get("NOTIFY_SOCKET")) and os.environ.get("FDSTORE", "0") != "0"


def store_descriptor(name: str, descriptor: int) -> None:
    """systemd keeps a duplicate until the unit is stopped, and passes it to each later start."""
    notify("FDSTORE=1", f"FDNAME={name}", "FDPOLL=0", descriptor=descriptor)


def remove_stored_descriptor(name: str) -> None:
    notify("FDSTOREREMOVE=1", f"FDNAME={name}")


def take_stored_descriptor(name: str) -> int | None:
    """As sd_listen_fds_with_names(3). The caller must close what it gets."""
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return None
    names = os.environ.pop("LISTEN_FDNAMES", "").split(":")
    return _FIRST_PASSED_DESCRIPTOR + names.index(name) if name in names else None


def credential(name: str) -> Path | None:
    directory = os.environ.get("CREDENTIALS_DIRECTORY")
    return Path(directory, name) if directory and Path(directory, name).exists() else None


def stderr_is_journal() -> bool:
    """Compares inodes, since a child with a redirected stderr inherits JOURNAL_STREAM too."""
    status = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"
