"""A directory as a tier: one flash drive, or an NFS mount."""

import errno
import fcntl
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from ctxmem.tiers.base import TierError
from ctxmem.tiers.buffers import ALIGNMENT, Buffer, Scratch, align_up
from ctxmem.tiers.disk import Disk, make_directory, opened, replace_file, sync_directory, write_all

T = TypeVar("T")

LOCK_FILE = "ctxmem.lock"

log = logging.getLogger(__name__)


class Directory:
    def __init__(self, path: Path, disk: Disk) -> None:
        self.name = str(path)
        self._path, self._disk = path, disk
        # A test's Disk must see every call, so native code leaves those to it.
        self.path = path if type(disk) is Disk else None
        self._lock: int | None = None
        self._direct = os.O_DIRECT

    def open(self, create: bool) -> None:
        if create:
            make_directory(self._disk, self._path)
        lock_file = self._path / LOCK_FILE
        held = self._lock is not None and lock_file.exists() and os.fstat(self._lock)
        if held and os.path.samestat(held, lock_file.stat()):
            return
        self.close()
        fd = self._disk.open(lock_file, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self._disk.close(fd)
            if isinstance(error, BlockingIOError):
                raise TierError(f"{self._path} is in use by another ctxmem node") from None
            raise
        self._lock = fd

    def close(self) -> None:
        if self._lock is not None:
            self._disk.close(self._lock)
            self._lock = None

    def sizes(self) -> dict[str, int]:
        return self._disk.sizes(self._path)

    def read(self, name: str, offset: int, length: int, scratch: Scratch) -> Buffer:
        lead = offset % ALIGNMENT
        buffer = scratch.take(align_up(lead + length))
        fd = self._open_direct(name, os.O_RDONLY)
        try:
            got = self.transfer(fd, lambda: self._fill(fd, buffer, offset - lead))
        finally:
            self._disk.close(fd)
        return buffer[lead : min(got, lead + length)]

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        replace_file(self._disk, self._path / name, chunks)

    def append_to(self, name: str, size: int) -> "FileAppender":
        with opened(self._disk, self._path / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
            try:
                self._disk.allocate(fd, size)
            except OSError as error:
                # Without fallocate support, the file simply grows as it is written.
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    raise
        sync_directory(self._disk, self._path)
        return FileAppender(
            self, self._disk, self._path / name, self._open_direct(name, os.O_WRONLY)
        )

    def sync(self, name: str) -> None:
        with opened(self._disk, self._path / name, os.O_RDONLY) as fd:
            self._disk.sync(fd)

    def delete(self, name: str) -> None:
        self._disk.unlink(self._path / name)
        sync_directory(self._disk, self._path)

    def transfer(self, fd: int, move: Callable[[], T]) -> T:
        """Runs `move`, and repeats it without O_DIRECT if the file system rejects that.

        Some file systems accept the flag when a file is opened, and fail only on reads and writes.
        """
        try:
            return move()
        except OSError as error:
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            if error.errno != errno.EINVAL or not flags & os.O_DIRECT:
                raise
        fcntl.fcntl(fd, fcntl.F_SETFL, flags & ~os.O_DIRECT)
        result = move()
        self._give_up_direct()
        return result

    def _fill(self, fd: int, buffer: Buffer, offset: int) -> int:
        """Reads until the buffer is full or the file ends, since a short read is not damage."""
        got = 0
        while got < len(buffer):
            more = self._disk.read(fd, buffer[got:], offset + got)
            got += more
            if not more or (got < len(buffer) and offset + got >= os.fstat(fd).st_size):
                break
        return got

    def _give_up_direct(self) -> None:
        if self._direct:
            self._direct = 0
            log.warning("%s refuses direct I/O, so it goes through the page cache", self._path)

    def _open_direct(self, name: str, flags: int) -> int:
        direct = self._direct
        try:
            return self._disk.open(self._path / name, flags | direct)
        except OSError as error:
            if error.errno != errno.EINVAL or not direct:
                raise
        self._give_up_direct()
        return self._disk.open(self._path / name, flags)


class FileAppender:
    survives_sync = True

    def __init__(self, directory: Directory, disk: Disk, path: Path, fd: int) -> None:
        self._directory, self._disk, self._path, self._fd = directory, disk, path, fd
        self.descriptor = fd if directory.path else None

    def write(self, data: Buffer, offset: int) -> None:
        fd = self._fd
        self._directory.transfer(fd, lambda: write_all(self._disk, fd, data.data, offset))

    def sync(self) -> None:
        self._disk.sync(self._fd)
        # Writes to a file that has been deleted or replaced succeed, and are lost.
        if not os.path.samestat(os.fstat(self._fd), self._path.stat()):
            raise OSError(errno.ESTALE, f"{self._path.name} has been replaced")

    def finish(self, length: int) -> None:
        self._disk.truncate(self._fd, length)
        self.sync()

    def close(self) -> None:
        self._disk.close(self._fd)
