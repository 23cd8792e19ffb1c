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
_TLS_FIELDS = ("ca", "cert", "key", "server_name")
_TOKEN = re.compile(r"[ -~]{1,1024}")
_HOST_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")


@dataclass(frozen=True)
class Tls:
    """PEM files. Without `ca`, the system's authorities are trusted.

    `cert` and `key` are for a node that demands a client's certificate. With `server_name`, every
    node's certificate must have that name, and need not have the node's own.
    """

    ca: PathLike | None = None
    cert: PathLike | None = None
    key: PathLike | None = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        files, name = (self.ca, self.cert, self.key), self.server_name
        if not all(isinstance(file, str | os.PathLike | None) for file in files):
            raise UsageError("a TLS setting is the path of a PEM file")
        if name is not None and not (isinstance(name, str) and _HOST_NAME.fullmatch(name)):
            raise UsageError(f"a TLS server name is a host name, without a port, not {name!r}")
        if (self.cert is None) != (self.key is None):
            raise UsageError("a TLS certificate and its key go together")

    def _context(self, for_node: bool = False) -> _native.Tls:
        for file in filter(None, (self.ca, self.cert, self.key)):
            # Check only the size here. OpenSSL reports an unreadable file better, with its role.
            with contextlib.suppress(OSError):
                read_small(file)
        ca, cert, key = (os.fsencode(file or "") for file in (self.ca, self.cert, self.key))
        try:
            return _native.Tls(for_node, ca, cert, key, self.server_name or "")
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
        given = {name: os.environ.get(f"CTXMEM_TLS_{name.upper()}") or None for name in _TLS_FIELDS}
        return Tls(**given) if any(given.values()) else None
    if isinstance(tls, bool):
        return Tls() if tls else None
    if isinstance(tls, str | os.PathLike):
        return Tls(tls)
    if isinstance(tls, Mapping) and tls.keys() <= set(_TLS_FIELDS):
        return Tls(**tls)
    if isinstance(tls, Tls):
        return tls
    raise UsageError("tls is a ctxmem.Tls, the path of an authority's certificate, or a bool")
