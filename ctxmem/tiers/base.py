"""What a cold tier is: a flat set of named files."""

from collections.abc import Iterable
from typing import Protocol

from ctxmem.errors import Error
from ctxmem.tiers.buffers import Buffer, Scratch


class TierError(Error):
    """A tier cannot be used as configured. Nothing on it has been changed."""


class Appender(Protocol):
    """A file that is being written. What it has been given can be read at once."""

    survives_sync: bool  # if not, only `finish` makes anything durable

    def append(self, data: Buffer) -> None:
        """`data` is aligned, in address and in length."""

    def sync(self) -> None: ...

    def finish(self) -> None:
        """Makes the file durable, at the length that was appended."""

    def close(self) -> None: ...


class Tier(Protocol):
    """Thread-safe. Failures are OSError, and FileNotFoundError for a missing file."""

    name: str

    def open(self, create: bool) -> None:
        """Called again after each failure. Raises TierError if another node has the tier."""

    def close(self) -> None: ...

    def sizes(self) -> dict[str, int]: ...

    def read(self, name: str, offset: int, length: int, scratch: Scratch) -> Buffer:
        """Fewer bytes if the file ends sooner. The result may lie in `scratch`."""

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        """Atomic and durable."""

    def append_to(self, name: str, size: int) -> Appender:
        """A new file, which will hold at most `size` bytes."""

    def sync(self, name: str) -> None:
        """Makes durable a file that an earlier run was appending to."""

    def delete(self, name: str) -> None:
        """Durable, and no error if the file is absent."""
