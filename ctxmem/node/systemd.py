"""What a node and systemd tell each other. Outside a unit, nothing."""

import logging
import os
import socket
import sys
from pathlib import Path

log = logging.getLogger(__name__)


def notify(*assignments: str) -> None:
    """As sd_notify(3)."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    abstract = "\0" + address[1:] if address.startswith("@") else None
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.settimeout(5)
            manager.sendto("\n".join(assignments).encode(), abstract or address)
    except OSError as error:
        log.warning("cannot notify systemd: %s", error)


def credential(name: str) -> Path | None:
    directory = os.environ.get("CREDENTIALS_DIRECTORY")
    return Path(directory, name) if directory and Path(directory, name).exists() else None


def stderr_is_journal() -> bool:
    """The variable alone does not tell: children inherit it with their stderr redirected."""
    status = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"
