"""Master keys: one a line in hex, and the last is current."""

import hashlib
import re
import secrets
from pathlib import Path

from ctxmem.tiers.base import TierError
from ctxmem.tiers.disk import Disk, make_directory, replace_file

PLAIN = bytes(8)  # the key id of a segment that is authenticated against damage, but not secret


class Keyring:
    def __init__(self, path: Path, encrypt: bool) -> None:
        self.path, self._encrypt = path, encrypt
        self._keys: dict[bytes, bytes] = {PLAIN: bytes(32)}
        self.current = PLAIN
        self.reload()

    def __contains__(self, key_id: bytes) -> bool:
        return key_id in self._keys

    def __getitem__(self, key_id: bytes) -> bytes:
        return self._keys[key_id]

    def reload(self) -> None:
        """Keys that have left the file stay usable until the node stops."""
        keys = {hashlib.sha256(b"ctxmem key id\0" + k).digest()[:8]: k for k in _read(self.path)}
        self._keys = self._keys | keys
        if keys and self._encrypt:
            self.current = list(keys)[-1]

    def ensure_key(self, disk: Disk) -> None:
        if self._encrypt and self.current == PLAIN:
            add_key(self.path, disk)
            self.reload()


def add_key(path: Path, disk: Disk) -> None:
    lines = "".join(f"{key.hex()}\n" for key in [*_read(path), secrets.token_bytes(32)])
    try:
        make_directory(disk, path.parent)
        replace_file(disk, path, [lines.encode()])
    except OSError as error:
        raise TierError(f"cannot write the key file {path}: {error.strerror}") from error


def _read(path: Path) -> list[bytes]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except FileNotFoundError:
        return []
    except OSError as error:
        raise TierError(f"cannot read the key file {path}: {error.strerror}") from error
    keys = []
    for number, line in enumerate(text.splitlines(), 1):
        if re.fullmatch(r"[0-9a-fA-F]{64}", line.strip()):
            keys.append(bytes.fromhex(line.strip()))
        elif line.strip():
            raise TierError(f"line {number} of the key file {path} is not a key of 64 hex digits")
    return keys
