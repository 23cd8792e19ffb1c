"""Disks that fail: with errors, or by losing power."""

import errno
import os
import threading
from dataclasses import dataclass, field
from pathlib import Path

from ctxmem.tiers.disk import Disk

SECTOR = 4096


class WatchedDisk(Disk):
    """Calls `before` ahead of each call. No test cuts real power, so syncs are not passed on."""

    def __init__(self):
        self.paths = {}

    def before(self, call, path):
        pass

    def open(self, path, flags):
        self.before("create" if flags & os.O_CREAT else "open", path)
        fd = super().open(path, flags)
        self.paths[fd] = path
        return fd

    def read(self, fd, into, offset):
        self.before("read", self.paths[fd])
        return super().read(fd, into, offset)

    def write(self, fd, data, offset):
        self.before("write", self.paths[fd])
        return super().write(fd, data, offset)

    def allocate(self, fd, size):
        self.before("allocate", self.paths[fd])
        super().allocate(fd, size)

    def truncate(self, fd, size):
        self.before("truncate", self.paths[fd])
        super().truncate(fd, size)

    def sync(self, fd):
        self.before("sync", self.paths[fd])

    def rename(self, source, target):
        self.before("rename", target)
        super().rename(source, target)

    def unlink(self, path):
        self.before("unlink", path)
        super().unlink(path)

    def sizes(self, directory):
        self.before("list", directory)
        return super().sizes(directory)


class FailingDisk(WatchedDisk):
    def __init__(self):
        super().__init__()
        self._lock = threading.Lock()
        self.failures = 0
        self.heal()

    def fail(self, calls, under, number=errno.EIO, named="*", after=0, times=float("inf")):
        """`calls` is a string of names. The first `after` such calls still succeed."""
        with self._lock:
            self._calls, self._under, self._named = calls.split(), under, named
            self._number, self._after, self._times = number, after, times
            self.failures = 0

    def heal(self):
        with self._lock:
            self._calls = []

    def before(self, call, path):
        with self._lock:
            if call in self._calls and path.is_relative_to(self._under) and path.match(self._named):
                self._after -= 1
                if self._after < 0 and self.failures < self._times:
                    self.failures += 1
                    raise OSError(self._number, os.strerror(self._number))


@dataclass
class _File:
    synced: bytes = b""
    unsynced: list = field(default_factory=list)  # (offset, data), or (size, None)

    def contents(self, lands):
        if not self.unsynced:
            return self.synced
        image = bytearray(self.synced)
        for at, data in self.unsynced:
            if lands():
                image += bytes(max(0, at - len(image)))
                if data is None:
                    del image[at:]
                else:
                    image[at : at + len(data)] = data
        return bytes(image)


def files_in(directory):
    """Not those that go while it reads."""
    files = {}
    for path in directory.glob("*"):
        try:
            files[path] = path.read_bytes()
        except (FileNotFoundError, IsADirectoryError):
            continue
    return files


class PowerDisk(Disk):
    """Notes what a power cut just before a given step would have left, and lets the node run on.

    Each unsynced sector, size, create, rename and unlink lands or not, by chance.
    """

    def __init__(self, directories, index, rng, cut_at):
        self._directories, self._rng, self._steps_left = [*directories, index], rng, cut_at
        self._index = index
        self._lock = threading.Lock()
        self._names = {p: _File(data) for d in directories for p, data in files_in(d).items()}
        self._synced_names = dict(self._names)
        self._changes = []  # each a dict from path to file or None, and atomic
        self._open = {}
        self._old_index = files_in(index)
        self._image = None
        self.cut = False

    def restore(self):
        """Puts back what the cut left. The node has stopped."""
        for directory in self._directories:
            for path, data in files_in(directory).items():
                if self._image.get(path) == data:
                    del self._image[path]
                else:
                    path.unlink()
        for path, data in self._image.items():
            path.write_bytes(data)

    def _step(self):
        self._steps_left -= 1
        if self._steps_left > 0 or self.cut:
            return
        self.cut, rng = True, self._rng
        chance = rng.choice([0, 0, 0.5, 0.9, 1])
        names = dict(self._synced_names)
        for change in self._changes:
            names |= change if rng.random() < chance else {}
        chance = rng.choice([0, 0, 0.5, 0.9, 1])
        self._image = {
            path: file.contents(lambda: rng.random() < chance)
            for path, file in names.items()
            if file
        }
        # RocksDB writes by itself, and is never synced.
        self._image |= rng.choice([self._old_index, files_in(self._index), {}])

    def _change(self, change):
        self._names |= change
        self._changes.append(change)

    def open(self, path, flags):
        with self._lock:
            if flags & os.O_CREAT:
                self._step()
            fd = super().open(path, flags)
            if flags & os.O_CREAT and not self._names.get(path):
                self._change({path: _File()})
            self._open[fd] = path if flags & os.O_DIRECTORY else self._names[path]
            if flags & os.O_TRUNC:
                self._open[fd].unsynced.append((0, None))
            return fd

    def write(self, fd, data, offset):
        with self._lock:
            self._step()
            written = super().write(fd, data, offset)
            self._open[fd].unsynced += [
                (offset + at, bytes(data[at : min(at + SECTOR, written)]))
                for at in range(0, written, SECTOR)
            ]
            return written

    def truncate(self, fd, size):
        with self._lock:
            self._step()
            super().truncate(fd, size)
            self._open[fd].unsynced.append((size, None))

    allocate = truncate

    def sync(self, fd):
        with self._lock:
            self._step()
            target = self._open[fd]
            if not isinstance(target, Path):
                target.synced, target.unsynced = target.contents(lambda: True), []
                return
            for change in [c for c in self._changes if next(iter(c)).parent == target]:
                self._synced_names |= change
                self._changes = [c for c in self._changes if c is not change]

    def rename(self, source, target):
        with self._lock:
            self._step()
            super().rename(source, target)
            self._change({source: None, target: self._names[source]})

    def unlink(self, path):
        with self._lock:
            self._step()
            super().unlink(path)
            self._change({path: None})
