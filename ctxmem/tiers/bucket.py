"""A bucket as a tier: S3, GCS or Azure."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import numpy as np
import obstore
from obstore.exceptions import BaseError
from obstore.store import from_url

from ctxmem.tiers.base import TierError
from ctxmem.tiers.buffers import Buffer, Scratch

PART_BYTES = 8 << 20
PARTS_IN_FLIGHT = 4
SILENCE = timedelta(seconds=5)


class Bucket:
    """Credentials, region and endpoint come from the provider's usual environment variables."""

    def __init__(self, url: str) -> None:
        self.name = url
        self._unsent: dict[str, Buffer] = {}
        endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
        try:
            self._store = from_url(
                url,
                client_options={
                    "allow_http": endpoint.startswith("http://"),
                    "connect_timeout": SILENCE,
                    "read_timeout": SILENCE,
                    "timeout": timedelta(seconds=60),
                },
                retry_config={
                    "max_retries": 4,
                    "retry_timeout": SILENCE,
                    "backoff": {
                        "init_backoff": timedelta(seconds=0.05),
                        "max_backoff": timedelta(seconds=0.5),
                        "base": 2,
                    },
                },
            )
        except (BaseError, ValueError) as error:
            raise TierError(f"cannot use {url}: {_first_line(error)}") from error

    def open(self, create: bool) -> None:
        """A bucket has no lock, and is made by its owner."""

    def close(self) -> None:
        self._unsent.clear()

    def sizes(self) -> dict[str, int]:
        with _as_os_error():
            listing = obstore.list_with_delimiter(self._store)
        return {item["path"]: item["size"] for item in listing["objects"]}

    def read(self, name: str, offset: int, length: int, scratch: Scratch) -> Buffer:
        if (unsent := self._unsent.get(name)) is not None:
            return unsent[offset : offset + length]
        with _as_os_error():
            data = obstore.get_range(self._store, name, start=offset, length=length)
        return np.frombuffer(memoryview(data), np.uint8)

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        chunks = iter(chunks)
        first = next(chunks, b"")
        with _as_os_error():
            if (second := next(chunks, None)) is None:
                obstore.put(self._store, name, first, use_multipart=False)
                return
            parts = (part for some in ([first, second], chunks) for part in some)
            obstore.put(
                self._store, name, parts, chunk_size=PART_BYTES, max_concurrency=PARTS_IN_FLIGHT
            )

    def append_to(self, name: str, size: int) -> "Upload":
        self._unsent[name] = np.empty(size, np.uint8)
        return Upload(self, name, self._unsent)

    def sync(self, name: str) -> None:
        """An object is durable once it exists."""

    def delete(self, name: str) -> None:
        try:
            with _as_os_error():
                obstore.delete(self._store, name)
        except FileNotFoundError:
            return


class Upload:
    """Objects cannot grow, so a segment is gathered in memory and goes up whole."""

    survives_sync = False

    def __init__(self, bucket: Bucket, name: str, unsent: dict[str, Buffer]) -> None:
        self._bucket, self._name, self._unsent, self._length = bucket, name, unsent, 0

    def append(self, data: Buffer) -> None:
        self._unsent[self._name][self._length : self._length + len(data)] = data
        self._length += len(data)

    def sync(self) -> None:
        """Nothing is durable before `finish`."""

    def finish(self) -> None:
        data = self._unsent[self._name][: self._length]
        parts = (data[at : at + PART_BYTES].tobytes() for at in range(0, len(data), PART_BYTES))
        self._bucket.write(self._name, parts)

    def close(self) -> None:
        self._unsent.pop(self._name, None)


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, _first_line(error)) from error
    except BaseError as error:
        raise OSError(errno.EIO, _first_line(error)) from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]
