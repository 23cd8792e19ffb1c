"""The keys of portable blocks.

SGLang gives a storage backend only its page hashes and no tokens, so the other engines derive the
same hashes.
"""

from collections.abc import Mapping
from hashlib import sha256

from numpy.typing import ArrayLike

from ctxmem.types.arguments import KEY_BYTES, Keys, as_integers
from ctxmem.types.keys import split_keys


class PortableChain:
    """The keys of one prompt. Each call goes on where the one before has ended."""

    def __init__(self, block_tokens: int, salt: str = "") -> None:
        self._step, self._parent = 4 * block_tokens, b""
        if salt:
            text = salt.encode(errors="surrogatepass")
            length = len(text).to_bytes(8, "little")
            self._parent = sha256(b"sglang-cache-namespace-v1\0\1" + length + text).digest()

    def extend(self, token_ids: ArrayLike, extra: Mapping[int, str] | None = None) -> Keys:
        """Returns a key for each full block. `extra` is as for `Namespace.keys`."""
        tokens = as_integers(token_ids, "token_ids", 0, 2**32 - 1).astype("<u4").tobytes()
        keys, extra = bytearray(), extra or {}
        for block in range(len(tokens) // self._step):
            content = tokens[block * self._step : (block + 1) * self._step]
            suffix = extra.get(block, "").encode(errors="surrogatepass")
            self._parent = sha256(self._parent + content + suffix).digest()
            keys += self._parent[:KEY_BYTES]
        return split_keys(keys)
