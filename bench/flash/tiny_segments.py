"""Writes segments of one small block each, in format 1 as ctxmem/tiers/format.py specifies it.

A node would take many minutes over half a million of them, since it syncs each.
"""

from __future__ import annotations

import hashlib
import hmac
import json
import multiprocessing
import os
import struct
import time
import zlib
from collections.abc import Sequence
from pathlib import Path

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from ctxmem.types.identity import Identity

IDENTITY = Identity(model="bench/tiny-segments", dtype="uint8", block_tokens=16, block_bytes=64)
_PAGE, _EXTENT_HEAD, _TAG = 4096, 20, 16
_SPACE = IDENTITY.encode()
_ORIGINS = json.dumps([["default", _SPACE.hex(), "", "", 0]]).encode()


def key_of(number: int) -> bytes:
    return hashlib.blake2b(b"%d" % number, digest_size=16).digest()


def block_of(key: bytes) -> bytes:
    return key * (IDENTITY.block_bytes // len(key))


def write(drives: Sequence[Path], key_file: Path, count: int) -> None:
    """Makes a master key, and deals the segments of the blocks 0 to `count` out to the drives."""
    master, first_serial = os.urandom(32), time.time_ns() - count
    key_file.parent.mkdir(parents=True)
    key_file.touch(0o600)
    key_file.write_text(master.hex() + "\n")
    shares = [
        (drive, master, first_serial, range(number, count, len(drives)))
        for number, drive in enumerate(drives)
    ]
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        pool.starmap(_fill, shares)


def _fill(drive: Path, master: bytes, first_serial: int, numbers: range) -> None:
    drive.mkdir()
    for number in numbers:
        serial = first_serial + number
        (drive / f"{serial:016x}.segment").write_bytes(_segment(master, serial, key_of(number)))


def _segment(master: bytes, serial: int, key: bytes) -> bytes:
    salt, key_id = os.urandom(32), hashlib.sha256(b"ctxmem key id\0" + master).digest()[:8]
    header = struct.pack("<8sHQ32s8s", b"CTXMEMSG", 1, serial, salt, key_id)
    header += struct.pack("<I", zlib.crc32(header))
    # HKDF needs only one round of expansion for a key of 32 bytes.
    secret = hmac.digest(salt, master, "sha256")
    records, manifests = (
        AESGCM(hmac.digest(secret, info + b"\x01", "sha256"))
        for info in (b"ctxmem record v1 default", b"ctxmem manifest v1")
    )
    block, offset = block_of(key), _PAGE + _EXTENT_HEAD
    identity = struct.pack("<16sIB", key, len(block), 0) + _SPACE
    record = records.encrypt(_nonce(offset), block, identity)
    row = struct.pack("<16s16xQIII12x", key, serial // 10**6, offset, len(record), len(block))
    manifest = struct.pack("<I", len(_ORIGINS)) + _ORIGINS + row
    extent = _extent(manifests, _PAGE, record, manifest)
    return header.ljust(_PAGE, b"\0") + extent + _extent(manifests, 2 * _PAGE, b"", manifest)


def _extent(cipher: AESGCM, offset: int, records: bytes, manifest: bytes) -> bytes:
    at = _EXTENT_HEAD + len(records)
    head = struct.pack("<8sIII", b"CTXMEMEX", _PAGE, at, len(manifest) + _TAG)
    body = head + records + cipher.encrypt(_nonce(offset + at), manifest, head)
    return body.ljust(_PAGE - 4, b"\0") + struct.pack("<I", offset)


def _nonce(offset: int) -> bytes:
    return offset.to_bytes(12, "little")
