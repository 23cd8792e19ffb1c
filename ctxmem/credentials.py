"""Tokens and certificates: from arguments, or else from the environment."""

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ctxmem import _native
from ctxmem.errors import UsageError
from ctxmem.files import read_small

PathLike = str | os.PathLike[str]

MAX_TOKEN_FILE_BYTES = 1 << 16
_TOKEN = re.compile(r"[ -~]{1,1024}")


@dataclass(frozen=True)
class Tls:
    """PEM files. Without `ca`, the system's authorities are trusted.

    `cert` and `key` are for a node that demands a client's certificate.
    """

    ca: PathLike | None = None
    cert: PathLike | None = None
    key: PathLike | None = None

    def __post_init__(self) -> None:
        if not all(isinstance(file, str | os.PathLike | None) for file in vars(self).values()):
            raise UsageError("a TLS setting is the path of a PEM file")
        if (self.cert is None) != (self.key is None):
            raise UsageError("a TLS certificate and its key go together")

    def _context(self, for_node: bool = False) -> _native.Tls:
        for file in filter(None, (self.ca, self.cert, self.key)):
            # Check only the size here. OpenSSL reports an unreadable file better, with its role.
            with contextlib.suppress(OSError):
                read_small(file)
        files = (os.fsencode(file or "") for file in (self.ca, self.cert, self.key))
        try:
            return _native.Tls(for_node, *files)
        except _native.Failure as error:
            raise UsageError(str(error)) from None


@dataclass(frozen=True)
class Credentials:
    token: str = field(default="", repr=False)
    tls: Tls | None = None

    @classmethod
    def of(cls, token: object = None, tls: object = None) -> "Credentials":
        """An argument that is None is taken from the environment."""
        return cls(_token(token), _tls(tls))

    def native_tls(self) -> _native.Tls | None:
        return self.tls._context() if self.tls else None


def read_tokens(file: PathLike) -> list[str]:
    """Reads one token from each line. A node accepts them all, and a client uses the last."""
    try:
        with Path(file).open(encoding="utf-8-sig", errors="replace") as opened:
            text = opened.read(MAX_TOKEN_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the token file {file}: {error.strerror}") from error
    tokens = [line.strip() for line in text.split("\n") if line.strip()]
    if len(text) > MAX_TOKEN_FILE_BYTES or not all(map(_TOKEN.fullmatch, tokens)):
        raise UsageError(
            f"the token file {file} must be ASCII text of at most 64 KiB, "
            "with a token of at most 1,024 characters on each line"
        )
    if not tokens:
        raise UsageError(f"the token file {file} is empty")
    return tokens


def _token(token: object) -> str:
    if token is None:
        if file := os.environ.get("CTXMEM_TOKEN_FILE"):
            return read_tokens(file)[-1]
        token = os.environ.get("CTXMEM_TOKEN", "")
    if not isinstance(token, str) or not _TOKEN.fullmatch(token.strip() or "-"):
        raise UsageError("a token is a string of at most 1,024 printable ASCII characters")
    return token.strip()


def _tls(tls: object) -> Tls | None:
    if tls is None:
        files = [os.environ.get(f"CTXMEM_TLS_{name}") or None for name in ("CA", "CERT", "KEY")]
        return Tls(*files) if any(files) else None
    if isinstance(tls, bool):
        return Tls() if tls else None
    if isinstance(tls, str | os.PathLike):
        return Tls(tls)
    if isinstance(tls, Mapping) and tls.keys() <= {"ca", "cert", "key"}:
        return Tls(**tls)
    if isinstance(tls, Tls):
        return tls
    raise UsageError("tls is a ctxmem.Tls, the path of an authority's certificate, or a bool")
