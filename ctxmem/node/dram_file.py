"""Finds, locks or makes the file in which DRAM outlives the process."""

import fcntl
import logging
import mmap
import os
import stat
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from ctxmem import _native
from ctxmem.node import memfd, systemd
from ctxmem.node.config import Config, ConfigError
from ctxmem.sizes import format_size

STORED_NAME = "dram"
NO_FILE = -1
# A node that was killed holds its lock until the kernel has unmapped the arena.
LOCK_WAIT_SECONDS = 3
# This is MAP_HUGETLB and MAP_HUGE_2MB, which Python's mmap module lacks.
_MAP_HUGETLB_2MIB = 0x40000 | 21 << 26
_HUGE_PAGE = 2 << 20

# It is given a descriptor, or NO_FILE, and keeps a duplicate of it.
NewStore = Callable[[int], _native.Store]

log = logging.getLogger(__name__)


class _UnusableError(Exception):
    """The message says why the node cannot use the file."""


_FAILURES = (_UnusableError, OSError, _native.Failure)


def open_store(config: Config, new_store: NewStore) -> tuple[_native.Store, str | None]:
    """Returns the store, and a name for its file if that outlives the process."""
    stored = systemd.take_stored_descriptor(STORED_NAME)
    if stored is not None:
        try:
            if not config.dram_file:
                return _reuse(stored, new_store), "systemd"
        except _FAILURES as error:
            # Failing instead would make systemd restart the node with the same file for ever.
            log.warning("discarding the DRAM that systemd has kept: %s", _cause(error))
        finally:
            os.close(stored)
        systemd.remove_stored_descriptor(STORED_NAME)
    if path := config.dram_file:
        try:
            return _open_path(path, new_store), str(path.resolve())
        except _FAILURES as error:
            raise ConfigError(f"dram_file: cannot use {path}: {_cause(error)}") from error
    if systemd.has_descriptor_store() and (store := _create_stored(config.dram, new_store)):
        return store, "systemd"
    return new_store(NO_FILE), None


def _open_path(path: Path, new_store: NewStore) -> _native.Store:
    if path.is_symlink():
        raise _UnusableError("it is a symbolic link")
    if (existed := path.exists()) and not path.is_file():
        raise _UnusableError("it is not a regular file")
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    with ExitStack() as stack:
        stack.callback(os.close, descriptor)
        # In a directory that all may write to, another user could have put a file in wait.
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid() or not stat.S_ISREG(status.st_mode):
            raise _UnusableError(f"it belongs to user {status.st_uid}, not to {os.geteuid()}")
        _lock(descriptor)
        try:
            return new_store(descriptor)
        except _native.Failure as error:
            if os.fstat(descriptor).st_size:
                raise _UnusableError(f"{error}; to start with empty DRAM, delete it") from error
            if not existed:
                path.unlink()
            raise


def _reuse(stored: int, new_store: NewStore) -> _native.Store:
    # A lock lasts as long as any duplicate of its descriptor, and systemd keeps one of `stored`.
    descriptor = os.open(f"/proc/self/fd/{stored}", os.O_RDWR)
    try:
        _lock(descriptor)
        return new_store(descriptor)
    finally:
        os.close(descriptor)


def _create_stored(dram: int, new_store: NewStore) -> _native.Store | None:
    """Returns None if the reserved huge pages hold only the arena, without header and records."""
    # Records take 1% of the arena if blocks have 8 KiB, and less if they are larger.
    huge_pages = _has_huge_pages(needed := dram + dram // 100 + 3 * _HUGE_PAGE)
    if not huge_pages and dram >= _HUGE_PAGE and _has_huge_pages(dram):
        # Ordinary pages beside an idle pool of that size could exhaust the machine's memory.
        log.warning(
            "DRAM will not outlive this process; for that, reserve %s of huge pages",
            format_size(needed),
        )
        return None
    descriptor = memfd.create("ctxmem-dram", huge_pages=huge_pages)
    try:
        store = _reuse(descriptor, new_store)
        # The next node has to write to the file, so it cannot be sealed against writing.
        memfd.forbid_shrinking(descriptor)
        systemd.store_descriptor(STORED_NAME, descriptor)
        return store
    finally:
        os.close(descriptor)


def _has_huge_pages(size: int) -> bool:
    """A mapping reserves its huge pages at once, so one that succeeds shows that they are free."""
    with suppress(OSError):
        mmap.mmap(-1, size + -size % _HUGE_PAGE, mmap.MAP_PRIVATE | _MAP_HUGETLB_2MIB).close()
        return True
    return False


def _lock(descriptor: int) -> None:
    give_up = time.monotonic() + LOCK_WAIT_SECONDS
    while time.monotonic() < give_up:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.01)
    raise _UnusableError("it is in use by another node")


def _cause(error: Exception) -> str:
    return (isinstance(error, OSError) and error.strerror) or str(error)
