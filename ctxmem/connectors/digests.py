"""The SHA-256 of a large file, remembered on disk so that each host reads the file once."""

import contextlib
import fcntl
import hashlib
import io
import logging
import os
import time
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger("ctxmem")

_CHUNK_BYTES = 4 << 20
_DIGEST_BYTES = 64


class Version(NamedTuple):
    """A file's identity and times, which change whenever it is written, replaced or renamed."""

    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, file: Path) -> "Version":
        """Describes a symlink itself, not its target."""
        status = file.lstat()
        return cls(
            status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        )


def file_digest(file: Path) -> str:
    """Returns the file's SHA-256 in hex.

    It works without the cache of digests too, since a container's home is often read-only, full or
    absent.
    """
    file = file.resolve()
    version, digest = Version.of(file), None
    with contextlib.suppress(OSError, RuntimeError), _open_memo(version) as memo:
        fcntl.flock(memo, fcntl.LOCK_EX)  # the other ranks of this host wait for the first
        if len(known := os.pread(memo.fileno(), _DIGEST_BYTES + 1, 0)) == _DIGEST_BYTES:
            with contextlib.suppress(ValueError):  # a crash can leave a file of zeros
                return bytes.fromhex(known.decode()).hex()
        _await_next_tick(version)
        digest = _hash(file)
        if Version.of(file) == version:
            memo.truncate(0)
            memo.write(digest.encode())
    return digest or _hash(file)


def _await_next_tick(version: Version) -> None:
    """Waits until the file system's clock has passed the file's ctime.

    A second write within the same tick would not change the version, so it could go unnoticed.
    """
    tick = 0.02 if version.ctime_ns % 10**9 else 2  # some file systems round to 1 or 2 s
    time.sleep(min(tick, max(0, version.ctime_ns / 1e9 + tick - time.time())))


def _open_memo(version: Version) -> io.FileIO:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ctxmem", "digests")
    folder.mkdir(parents=True, exist_ok=True)
    return (folder / "-".join(map(str, version))).open("a+b", buffering=0)


def _hash(file: Path) -> str:
    log.info("hashing %s to identify the weights", file)
    digest = hashlib.sha256()
    with file.open("rb") as source:
        while chunk := source.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
