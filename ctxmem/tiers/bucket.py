"""A bucket as a tier: S3, GCS or Azure."""

import errno
import itertools
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import numpy as np
import obstore
from obstore.exceptions import BaseError
from obstore.store import ObjectStore, from_url

from ctxmem.tiers.base import TierError
from ctxmem.tiers.buffers import Buffer, Scratch

T = TypeVar("T")

PART_BYTES = 8 << 20
PARTS_IN_FLIGHT = 4
IO_TIMEOUT = timedelta(seconds=5)
# The read timeout also runs while a request's body is being sent, so uploads need a longer one.
UPLOAD_IO_TIMEOUT = timedelta(seconds=20)
SMALL_BYTES = 1 << 20
THROTTLED_ATTEMPTS, THROTTLED_SECONDS = 5, 1

_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AZURE_STORAGE_ENDPOINT")
_NO_BUCKET = re.compile(r"NoSuchBucket|ContainerNotFound|InvalidBucketName")
# S3 reports these with status 400, but they mean bad credentials, as 401 and 403 do.
_BAD_CREDENTIALS = re.compile(
    r"ExpiredToken|InvalidToken|TokenRefreshRequired|AuthorizationHeaderMalformed|InvalidSecurity"
)
# S3 and Azure report these with status 403, but the cause is the host's clock, not credentials.
_WRONG_CLOCK = re.compile(r"RequestTimeTooSkewed|Request date header too (old|new)")
_ERRNOS = {"404": errno.ENOENT, "416": errno.ERANGE, "429": errno.EAGAIN}


class Bucket:
    """Credentials, region and endpoint come from the provider's usual environment variables."""

    def __init__(self, url: str) -> None:
        self.name = url
        self.path: Path | None = None
        self._unsent: dict[str, Buffer] = {}
        self._store, self._upload_store = (
            _connect(url, IO_TIMEOUT),
            _connect(url, UPLOAD_IO_TIMEOUT),
        )

    def open(self, create: bool) -> None:
        """Does nothing: a bucket cannot be locked, and the operator creates it."""

    def close(self) -> None:
        self._unsent.clear()

    def sizes(self) -> dict[str, int]:
        with _as_os_error():
            listing = obstore.list_with_delimiter(self._store)
        return {item["path"]: item["size"] for item in listing["objects"]}

    def read(self, name: str, offset: int, length: int, scratch: Scratch) -> Buffer:
        if (unsent := self._unsent.get(name)) is not None:
            return unsent[offset : offset + length]
        try:
            with _as_os_error():
                data = obstore.get_range(self._store, name, start=offset, length=length)
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
            return np.empty(0, np.uint8)
        return np.frombuffer(memoryview(data), np.uint8)

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        chunks = iter(chunks)
        first = next(chunks, b"")
        store = self._store if len(first) <= SMALL_BYTES else self._upload_store
        if (second := next(chunks, None)) is None:
            _paced(lambda: obstore.put(store, name, first, use_multipart=False))
            return
        with _as_os_error():
            parts = itertools.chain([first, second], chunks)
            obstore.put(store, name, parts, chunk_size=PART_BYTES, max_concurrency=PARTS_IN_FLIGHT)

    def keeps_deleted(self, name: str) -> bool:
        """Returns whether the bucket is versioned, so that a delete erases nothing.

        It finds out by writing and deleting an object called `name`.
        """
        version = _paced(lambda: obstore.put(self._store, name, b"probe"))["version"]
        self.delete(name)
        if not self.name.startswith("gs:"):
            return version not in (None, "null")
        # GCS gives every object a version, so check whether the deleted one can still be read.
        try:
            with _as_os_error():
                obstore.get(self._store, name, options={"version": version or ""})
        except FileNotFoundError:
            return False
        return True

    def append_to(self, name: str, size: int) -> "Upload":
        self._unsent[name] = np.empty(size, np.uint8)
        return Upload(self, name, self._unsent)

    def sync(self, name: str) -> None:
        """An object is durable once it exists."""

    def delete(self, name: str) -> None:
        try:
            _paced(lambda: obstore.delete(self._store, name))
        except FileNotFoundError:
            return


class Upload:
    """Buffers a segment in memory and uploads it whole, since objects cannot be appended to."""

    survives_sync = False
    descriptor: int | None = None

    def __init__(self, bucket: Bucket, name: str, unsent: dict[str, Buffer]) -> None:
        self._bucket, self._name, self._unsent = bucket, name, unsent

    def write(self, data: Buffer, offset: int) -> None:
        self._unsent[self._name][offset : offset + len(data)] = data

    def sync(self) -> None:
        """Nothing is durable before `finish`."""

    def finish(self, length: int) -> None:
        data = self._unsent[self._name][:length]
        parts = (data[at : at + PART_BYTES].tobytes() for at in range(0, len(data), PART_BYTES))
        self._bucket.write(self._name, parts)

    def close(self) -> None:
        self._unsent.pop(self._name, None)


def _connect(url: str, read_timeout: timedelta) -> ObjectStore:
    """Creates the client without sending a request."""
    plain = any(os.environ.get(name, "").startswith("http://") for name in _ENDPOINTS)
    try:
        return from_url(
            url,
            # We delete one object at a time, and some S3-compatible stores lack bulk deletes.
            config={"disable_bulk_delete": True} if url.startswith("s3:") else None,
            client_options={
                "allow_http": plain,
                "connect_timeout": IO_TIMEOUT,
                "read_timeout": read_timeout,
                "timeout": timedelta(seconds=60),
            },
            retry_config={
                "max_retries": 4,
                "retry_timeout": IO_TIMEOUT,
                "backoff": {
                    "init_backoff": timedelta(seconds=0.05),
                    "max_backoff": timedelta(seconds=0.5),
                    "base": 2,
                },
            },
        )
    except (BaseError, ValueError) as error:
        raise TierError(f"cannot use {url}: {_first_line(error)}") from error


def _paced(change: Callable[[], T]) -> T:
    """Runs `change`, and retries it while the store throttles it.

    GCS and R2 allow one change a second to an object, and obstore's own retries come too soon for
    that.
    """
    for _ in range(THROTTLED_ATTEMPTS - 1):
        with suppress(BlockingIOError), _as_os_error():
            return change()
        time.sleep(THROTTLED_SECONDS)
    with _as_os_error():
        return change()


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except (BaseError, FileNotFoundError) as error:
        raise _explain(error) from error


def _explain(error: Exception) -> OSError:
    """Converts an obstore error, most of which are only text, into an OSError.

    The reply's body is left out of the message, since it may echo the signed request.
    """
    text = str(error)
    if not (status := re.search(r"status code: ((\d{3})[\w ]*)", text)):
        number = errno.ENOENT if isinstance(error, FileNotFoundError) else errno.EIO
        cause = re.search(r"Connection ?refused|Timed ?Out|dns error|certificate", text, re.I)
        return OSError(number, _first_line(error) + (f" ({cause[0]})" if cause else ""))
    code = re.search(r"<Code>(\w+)</Code>", text)
    answer = f"it answers {status[1]}" + (f" ({code[1]})" if code else "")
    if _NO_BUCKET.search(text):
        return OSError(errno.ENOTDIR, f"the bucket does not exist: {answer}")
    if _WRONG_CLOCK.search(text):
        return OSError(errno.ETIME, f"{answer}; set this host's clock")
    if status[2] in ("401", "403") or _BAD_CREDENTIALS.search(text):
        return OSError(errno.EACCES, f"{answer}; check the credentials and their rights")
    return OSError(_ERRNOS.get(status[2], errno.EIO), answer)


def _first_line(error: Exception) -> str:
    """Returns the error's first line without URL queries, which may hold an access signature."""
    return re.sub(r"\?\S+", "", str(error).partition("\n")[0])[:300]
