import json
import shutil
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

import ctxmem
from ctxmem.tiers.disk import Disk
from ctxmem.tiers.keyring import Keyring, add_key
from tests.support import contents, eventually
from tests.tiers.inspection import cli, files, found_in, hand_down
from tests.tiers.support import BLOCK, segments

OLD, NEW = "0a" * 32, "b1" * 32


@pytest.fixture
def key_file(rig):
    rig.state.mkdir()
    return rig.state / "master.key"


def await_rotation(rig):
    eventually(lambda: rig["old_key_segments"] == 0)


def test_no_tier_shows_a_block_its_key_or_its_names(rig, key_file):
    old = rig.start(**rig.with_object).store(4, session="marker-session")
    hand_down(rig)
    keys = np.concatenate([old, rig.store(4, session="marker-session")])
    rig.stop()
    stored = files(rig.flash, rig.object)
    assert not any(found_in(stored, keys))
    everything, master = b"".join(stored.values()), bytes.fromhex(key_file.read_text())
    for marker in [b"marker-session", b"test/model", master, keys[0].tobytes()]:
        assert marker not in everything
        assert marker.hex().encode() not in everything
    assert key_file.stat().st_mode & 0o777 == 0o600
    assert rig.start().get(keys).all()


def test_a_segment_can_be_read_with_the_manual_alone(rig, key_file):
    """Follows the formats that docs/storage.md lists, and uses none of the node's code."""
    (key,) = rig.start().store(1, session="s", ttl=3600)
    rig.stop()
    (path,) = segments(rig.flash)
    data, master = path.read_bytes(), bytes.fromhex(key_file.read_text())
    magic, version, serial, salt, key_id, crc = struct.unpack_from("<8sHQ32s8sI", data)
    assert (magic, version, crc) == (b"CTXMEMSG", 1, zlib.crc32(data[:58]))
    assert path.name == f"{serial:016x}.segment"
    assert key_id == sha256(b"ctxmem key id\0" + master).digest()[:8]

    def decrypt(info, offset, length, associated):
        cipher = AESGCM(HKDF(SHA256(), 32, salt, info).derive(master))
        return cipher.decrypt(offset.to_bytes(12, "little"), data[offset:][:length], associated)

    footer = int.from_bytes(data[-4:], "little")
    magic, length, at, size = struct.unpack_from("<8sIII", data, footer)
    assert (magic, footer + length) == (b"CTXMEMEX", len(data))
    manifest = decrypt(b"ctxmem manifest v1", footer + at, size, data[footer:][:20])
    rows = 4 + int.from_bytes(manifest[:4], "little")
    ((tenant, space, *labels),) = json.loads(manifest[4:rows])
    assert (tenant, labels) == ("default", [b"s".hex(), "", 3_600_000])
    name, _, _, offset, length, *facts = struct.unpack("<16s16sQIIIIBB6x", manifest[rows:])
    assert (name, offset, facts) == (key.tobytes(), 4096 + 20, [BLOCK, 0, 0, 0])
    identity = struct.pack("<16sIB", name, BLOCK, 0) + bytes.fromhex(space)
    block = decrypt(b"ctxmem record v1 default", offset, length, identity)
    assert block == contents(key, BLOCK).tobytes()

    rig.start().purge(session="s")
    tombstones = (rig.flash / "tombstones").read_bytes()
    magic, version, digest, line, crc = struct.unpack("<8sH16sQI", tombstones)
    assert (magic, version, crc) == (b"CTXMEMTS", 1, zlib.crc32(tombstones[:-4]))
    assert digest == sha256(b"session\0s").digest()[:16]
    assert line > serial


@pytest.mark.parametrize("wrong", [NEW, "", None], ids=["another", "empty", "missing"])
def test_a_wrong_key_is_refused_and_wipes_nothing(rig, key_file, wrong):
    keys = rig.start().store(4)
    rig.stop()
    right, before = key_file.read_text(), files(rig.flash)
    key_file.unlink() if wrong is None else key_file.write_text(wrong)
    for _ in ("with the index", "without it"):
        with pytest.raises(ctxmem.Error) as caught:
            rig.start()
        assert f"{rig.flash} was encrypted with a key that is not in {key_file}" in str(
            caught.value
        )
        assert files(rig.flash) == before
        assert (key_file.read_text() if key_file.exists() else None) == wrong
        del caught
        shutil.rmtree(rig.state / "index")
    key_file.write_text(right)
    assert rig.start().get(keys).all()


def test_after_a_rotation_the_old_key_can_go(rig, key_file):
    keys = [rig.start(**rig.with_object).store(4)]
    hand_down(rig)
    keys.append(rig.store(4))
    assert cli("rotate-key", key_file).exit_code == 0
    keys.append(rig.store(4))
    await_rotation(rig)
    rig.stop()
    _, new = key_file.read_text().split()
    key_file.write_text(new)
    assert rig.start().get(np.concatenate(keys)).all()


def test_segments_of_a_key_that_was_dropped_too_soon_wait_for_it(rig, key_file, tmp_path):
    key_file.write_text(OLD)
    old = rig.start().store(4)
    rig.stop()
    (aside,) = (path.rename(tmp_path / path.name) for path in segments(rig.flash))
    key_file.write_text(NEW)
    new = rig.start().store(4)
    rig.stop()
    aside.rename(rig.flash / aside.name)
    assert rig.start().get(new).all()
    assert not rig.get(old).any()
    rig.stop()
    key_file.write_text(f"{OLD}\n{NEW}\n")
    assert rig.start().get(old).all()


def test_turning_encryption_on_rewrites_what_was_in_the_clear(rig, key_file):
    keys = rig.start(encryption=False).store(4)
    assert all(found_in(files(rig.flash), keys))
    assert not key_file.exists()
    await_rotation(rig.start(encryption=True))
    assert not any(found_in(files(rig.flash), keys))
    assert rig.get(keys).all()


@pytest.mark.parametrize(("text", "words"), [("oops", "line 1 of"), ("", "missing or empty")])
def test_a_running_node_outlasts_a_spoilt_key_file(rig, key_file, caplog, text, words):
    rig.start()
    right = key_file.read_text()
    key_file.write_text(text)
    assert rig["old_key_segments"] == 0
    assert words in caplog.text
    keys = rig.store(4)
    assert not any(found_in(files(rig.flash), keys))
    key_file.write_text(right)
    assert rig.start().get(keys).all()


@pytest.mark.parametrize(
    "text",
    [f"{OLD}\n{NEW}", f"\ufeff{OLD}\r\n{NEW}\r\n", f"\n {OLD}\t\n\n{NEW.upper()}\u00a0\n\n"],
    ids=["no last newline", "Notepad", "pasted"],
)
def test_a_key_file_is_read_as_people_save_it(key_file, text):
    key_file.write_bytes(text.encode())
    keyring = Keyring(key_file, encrypt=True)
    assert keyring[keyring.current].hex() == NEW
    assert cli("rotate-key", key_file).exit_code == 0
    assert key_file.read_text().split()[:-1] == [OLD, NEW]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (f"{OLD}\n{NEW[:-1]}\n".encode(), "line 2 of the key file"),
        (f"{NEW}\r\n".encode("utf-16"), "save it as ASCII or UTF-8"),
        (bytes.fromhex(NEW), "64 hex digits"),
    ],
    ids=["cut short", "PowerShell", "binary"],
)
def test_a_bad_key_file_is_named_but_neither_shown_nor_changed(key_file, data, words):
    key_file.write_bytes(data)
    done = cli("rotate-key", key_file)
    assert done.exit_code == 1
    assert words in done.stderr
    assert NEW[:16] not in done.output
    assert key_file.read_bytes() == data


def test_a_key_file_keeps_its_link_and_its_mode(key_file, tmp_path):
    key_file.symlink_to(target := tmp_path / "vault.key")
    Keyring(key_file, encrypt=True).ensure_key(Disk())
    target.chmod(0o640)
    assert cli("rotate-key", key_file).exit_code == 0
    assert key_file.is_symlink()
    assert (len(target.read_text().split()), target.stat().st_mode & 0o777) == (2, 0o640)


def test_keys_that_are_added_at_once_are_all_kept(key_file):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_key, [key_file] * 16, [Disk()] * 16))
    assert len(set(key_file.read_text().split())) == 16
