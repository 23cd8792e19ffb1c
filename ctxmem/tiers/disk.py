"""The file system calls that tiers make. Tests replace them with ones that fail."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ctxmem.tiers.buffers import Buffer

PARTIAL = ".partial"  # the suffix of a file that is still being written


class Disk:
    def open(self, path: Path, flags: int) -> int:
        return os.open(path, flags, 0o600)

    def close(self, fd: int) -> None:
        os.close(fd)

    def read(self, fd: int, into: Buffer, offset: int) -> int:
        return os.preadv(fd, [into.data], offset)

    def write(self, fd: int, data: memoryview, offset: int) -> int:
        return os.pwrite(fd, data, offset)

    def allocate(self, fd: int, size: int) -> None:
        os.posix_fallocate(fd, 0, size)

    def truncate(self, fd: int, size: int) -> None:
        os.ftruncate(fd, size)

    def sync(self, fd: int) -> None:
        os.fsync(fd)

    def rename(self, source: Path, target: Path) -> None:
        source.replace(target)

    def unlink(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def sizes(self, directory: Path) -> dict[str, int]:
        sizes = {}
        for entry in list(os.scandir(directory)):
            try:
                sizes[entry.name] = entry.stat().st_size
            except FileNotFoundError:
                continue  # removed since it was listed
        return sizes


@contextmanager
def opened(disk: Disk, path: Path, flags: int) -> Iterator[int]:
    fd = disk.open(path, flags)
    try:
        yield fd
    finally:
        disk.close(fd)


def write_all(disk: Disk, fd: int, data: memoryview, offset: int) -> None:
    while data:
        if not (written := disk.write(fd, data, offset)):
            raise OSError(errno.EIO, "a write made no progress")
        data, offset = data[written:], offset + written


def sync_directory(disk: Disk, path: Path) -> None:
    with opened(disk, path, os.O_RDONLY | os.O_DIRECTORY) as fd:
        disk.sync(fd)


def make_directory(disk: Disk, path: Path) -> None:
    """Creates the directory and any missing parents, durably."""
    if not path.is_dir():
        make_directory(disk, path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        sync_directory(disk, path.parent)


def replace_file(disk: Disk, path: Path, chunks: Iterable[bytes]) -> None:
    """Replaces a file atomically: after a crash it has either its old or its new contents."""
    partial, offset = path.with_name(path.name + PARTIAL), 0
    try:
        with opened(disk, partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
            for chunk in chunks:
                write_all(disk, fd, memoryview(chunk), offset)
                offset += len(chunk)
            disk.sync(fd)
        disk.rename(partial, path)
    except OSError:
        disk.unlink(partial)
        raise
    sync_directory(disk, path.parent)


class OwnerPreservingDisk(Disk):
    """Preserves a replaced file's owner and mode.

    Otherwise a key rotation run by root would leave a key file that the node cannot read.
    """

    def rename(self, source: Path, target: Path) -> None:
        old = target.stat()
        os.chown(source, old.st_uid, old.st_gid)
        source.chmod(stat.S_IMODE(old.st_mode))
        super().rename(source, target)
