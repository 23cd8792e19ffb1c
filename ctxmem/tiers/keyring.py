"""The key file: one master key a line, in hex. New segments use the last one."""

import contextlib
import fcntl
import hashlib
import os
import re
import secrets
import threading
from pathlib import Path

from ctxmem import _native
from ctxmem.files import read_small
from ctxmem.tiers.base import TierError
from ctxmem.tiers.disk import Disk, make_directory, opened, replace_file

PLAIN = bytes(8)  # the key id of a segment that is authenticated against damage, but not secret


class Keyring:
    def __init__(self, path: Path, encrypt: bool) -> None:
        self.path, self._encrypt = path, encrypt
        self._keys: dict[bytes, bytes] = {PLAIN: bytes(32)}
        self._lock = threading.Lock()
        self.current = PLAIN
        self.reload()

    def __contains__(self, key_id: bytes) -> bool:
        return key_id in self._keys

    def __getitem__(self, key_id: bytes) -> bytes:
        return self._keys[key_id]

    def segment_key(self, key_id: bytes, salt: bytes) -> _native.SegmentKey:
        return _native.SegmentKey(self[key_id], salt, key_id != PLAIN)

    def reload(self) -> bool:
        """Rereads the key file, and returns whether another key has become the current one.

        Keys that were removed from the file stay usable until the node stops.
        """
        with self._lock:
            keys = _read(self.path)
            if not keys and self.current != PLAIN:
                raise TierError(
                    f"the key file {self.path} is missing or empty; without it, "
                    "the next start cannot read the cold tiers"
                )
            self._keys = self._keys | {_id(key): key for key in keys}
            before = self.current
            if keys and self._encrypt:
                self.current = _id(keys[-1])
            return before not in (PLAIN, self.current)

    def ensure_key(self, disk: Disk) -> None:
        if self._encrypt and self.current == PLAIN:
            add_key(self.path, disk)
            self.reload()


def add_key(path: Path, disk: Disk) -> None:
    path = path.resolve()  # replace a symlink's target, not the symlink
    try:
        make_directory(disk, path.parent)
        with opened(disk, path.parent, os.O_RDONLY | os.O_DIRECTORY) as directory:
            # Without the lock, one of two concurrent writers could drop a key that is in use.
            with contextlib.suppress(OSError):  # NFS cannot lock a directory
                fcntl.flock(directory, fcntl.LOCK_EX)
            keys = [*_read(path), secrets.token_bytes(32)]
            replace_file(disk, path, ["".join(f"{key.hex()}\n" for key in keys).encode()])
    except OSError as error:
        raise TierError(f"cannot write the key file {path}: {error.strerror}") from error


def _id(key: bytes) -> bytes:
    return hashlib.sha256(b"ctxmem key id\0" + key).digest()[:8]


def _read(path: Path) -> list[bytes]:
    try:
        text = read_small(path).decode("utf-8-sig", errors="replace")
    except FileNotFoundError:
        return []
    except OSError as error:
        raise TierError(f"cannot read the key file {path}: {error.strerror}") from error
    keys = []
    for number, line in enumerate(text.splitlines(), 1):
        if re.fullmatch(r"[0-9a-fA-F]{64}", line.strip()):
            keys.append(bytes.fromhex(line.strip()))
        elif line.strip():
            hint = "; save it as ASCII or UTF-8 text" if "\0" in line else ""
            raise TierError(
                f"line {number} of the key file {path} is not a key of 64 hex digits{hint}"
            )
    return keys
