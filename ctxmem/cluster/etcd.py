"""The few calls of etcd's v3 API that a node needs, through its JSON gateway."""

import base64
import contextlib
import http.client
import json
import ssl
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

TIMEOUT_SECONDS = 1.5
WATCH_SECONDS = 60


class EtcdError(Exception):
    """No server gave a good answer."""


class Entry(NamedTuple):
    name: str  # the key, without the prefix that was asked for
    value: bytes
    revision: int


class Position(NamedTuple):
    """A point in etcd's history. The revision goes back if etcd is restored from a snapshot."""

    cluster: str
    revision: int


class Etcd:
    """Thread-safe. It stays with one server until that fails."""

    def __init__(self, urls: Sequence[str]) -> None:
        self._urls = list(urls)
        self.tls: ssl.SSLContext | None = None
        self._lock = threading.Lock()
        self._connection: http.client.HTTPConnection | None = None

    def grant(self, seconds: int) -> str:
        return str(self._post("lease/grant", TTL=seconds)["ID"])

    def renew(self, lease: str) -> tuple[bool, Position]:
        """Renews a lease. Returns whether it was still alive, and etcd's current position."""
        result = self._post("lease/keepalive", ID=lease)["result"]
        header = result["header"]
        return int(result.get("TTL", 0)) > 0, Position(
            header["cluster_id"], int(header["revision"])
        )

    def revoke(self, lease: str) -> None:
        self._post("lease/revoke", ID=lease)

    def put(self, key: str, value: bytes = b"", lease: str = "0") -> None:
        self._post("kv/put", key=_encode(key.encode()), value=_encode(value), lease=lease)

    def delete(self, key: str) -> bool:
        return "deleted" in self._post("kv/deleterange", key=_encode(key.encode()))

    def summary(self, prefix: str) -> object:
        """Returns a small value that changes whenever the keys under the prefix do."""
        newest = {"sort_target": "MOD", "sort_order": "DESCEND", "limit": 1, "keys_only": True}
        reply = self._post("kv/range", **_range(prefix), **newest)
        return reply.get("count"), reply.get("kvs")

    def list(self, prefix: str) -> list[Entry]:
        """Returns the entries under the prefix, least recently modified first."""
        reply = self._post("kv/range", **_range(prefix))
        entries = [
            Entry(
                base64.b64decode(pair["key"]).decode(errors="replace").removeprefix(prefix),
                base64.b64decode(pair.get("value", "")),
                int(pair["mod_revision"]),
            )
            for pair in reply.get("kvs", ())
        ]
        return sorted(entries, key=lambda entry: entry.revision)

    def changes(self, prefix: str) -> Iterator[None]:
        """Yields once the watch is set up, then on each change. Ends on a timeout or an error."""
        connection = self._connect(WATCH_SECONDS)
        with (
            contextlib.closing(connection),
            contextlib.suppress(OSError, http.client.HTTPException),
        ):
            connection.request("POST", "/v3/watch", json.dumps({"create_request": _range(prefix)}))
            stream = connection.getresponse()
            while stream.status == http.HTTPStatus.OK and stream.readline():
                yield

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _post(self, path: str, **request: object) -> Any:
        with self._lock:
            # One more try than there are servers, since a kept connection may have gone stale.
            for _ in range(len(self._urls) + (self._connection is not None)):
                try:
                    return self._exchange(path, request)
                except (OSError, http.client.HTTPException, ValueError) as error:
                    cause = f"{self._urls[0]}: {getattr(error, 'strerror', None) or error}"
                    self._disconnect()
                    self._urls = [*self._urls[1:], self._urls[0]]
        raise EtcdError(cause)

    def _exchange(self, path: str, request: object) -> Any:
        connection = self._connection = self._connection or self._connect(TIMEOUT_SECONDS)
        connection.request("POST", f"/v3/{path}", json.dumps(request))
        response = connection.getresponse()
        body = response.read()
        reply = json.loads(body) if response.status == http.HTTPStatus.OK else None
        if not (isinstance(reply, dict) and reply.keys() & {"header", "result"}):
            raise ValueError(f"HTTP {response.status}: {body[:200].decode(errors='replace')!r}")
        return reply

    def _connect(self, timeout: float) -> http.client.HTTPConnection:
        url = urlsplit(self._urls[0])
        if url.scheme == "https":
            return http.client.HTTPSConnection(url.netloc, timeout=timeout, context=self.tls)
        return http.client.HTTPConnection(url.netloc, timeout=timeout)

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _range(prefix: str) -> dict[str, str]:
    first = prefix.encode()
    return {"key": _encode(first), "range_end": _encode(first[:-1] + bytes([first[-1] + 1]))}
