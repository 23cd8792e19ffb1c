"""AES-256-GCM for one segment.

The key is derived from the segment's random salt, and each nonce is an offset in the segment. A
segment is written once, by one process, and never after a failed write, so no key is ever used
twice with the same nonce.
"""

import functools

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import ciphers, hashes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from ctxmem.tiers.buffers import Buffer

TAG_BYTES = 16


class DamagedError(Exception):
    """Stored bytes are not what was written."""


class Cipher:
    def __init__(self, key: bytes, secret: bool) -> None:
        self._key, self._secret, self._aead = key, secret, AESGCM(key)

    def seal(self, offset: int, plain: Buffer, identity: bytes, out: Buffer) -> None:
        """`out` is TAG_BYTES longer than `plain`."""
        if self._secret:
            self._aead.encrypt_into(_nonce(offset), plain.data, identity, out.data)
        else:
            out[:-TAG_BYTES] = plain
            out.data[-TAG_BYTES:] = self._tag_only(offset, plain, identity)

    def open(self, offset: int, sealed: Buffer, identity: bytes, out: Buffer) -> None:
        """After a DamagedError, `out` holds nothing of use."""
        if len(sealed) != len(out) + TAG_BYTES:
            raise DamagedError
        if not self._secret:
            out[:] = sealed[:-TAG_BYTES]
            if self._tag_only(offset, out, identity) != sealed[-TAG_BYTES:].tobytes():
                raise DamagedError
            return
        try:
            self._aead.decrypt_into(_nonce(offset), sealed.data, identity, out.data)
        except InvalidTag:
            raise DamagedError from None

    def _tag_only(self, offset: int, plain: Buffer, identity: bytes) -> bytes:
        mode = ciphers.modes.GCM(_nonce(offset))
        gmac = ciphers.Cipher(ciphers.algorithms.AES(self._key), mode).encryptor()
        gmac.authenticate_additional_data(identity)
        gmac.authenticate_additional_data(plain.data)
        gmac.finalize()
        return gmac.tag


@functools.lru_cache(1024)
def derive(master: bytes, salt: bytes, purpose: str, secret: bool) -> Cipher:
    return Cipher(HKDF(hashes.SHA256(), 32, salt, purpose.encode()).derive(master), secret)


def _nonce(offset: int) -> bytes:
    return offset.to_bytes(12, "little")
