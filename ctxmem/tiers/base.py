"""What a cold tier is: a flat set of named files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from ctxmem.errors import Error
from ctxmem.tiers.buffers import Buffer, Scratch


class TierError(Error):
    """A tier cannot be used as configured. Nothing on it has been changed."""


class Appender(Protocol):
    """A file that is being written. Appended data can be read back at once."""

    survives_sync: bool  # whether `sync` makes data durable; if not, only `finish` does
    descriptor: int | None  # by which native code may write, in place of calling `write`

    def write(self, data: Buffer, offset: int) -> None:
        """The address and the length of `data`, and `offset`, must be multiples of ALIGNMENT."""

    def sync(self) -> None: ...

    def finish(self, length: int) -> None:
        """Makes the file durable, at that length."""

    def close(self) -> None: ...


class Tier(Protocol):
    """Thread-safe. Failures are OSError, and FileNotFoundError for a missing file."""

    name: str
    path: Path | None  # of a directory that native code may read, in place of calling `read`

    def open(self, create: bool) -> None:
        """Called again after each failure. Raises TierError if another node has the tier."""

    def close(self) -> None: ...

    def sizes(self) -> dict[str, int]: ...

    def read(self, name: str, offset: int, length: int, scratch: Scratch) -> Buffer:
        """Returns fewer bytes if the file ends sooner. The result may point into `scratch`."""

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        """Creates or replaces a file, atomically and durably."""

    def append_to(self, name: str, size: int) -> Appender:
        """Creates a file that will hold at most `size` bytes."""

    def sync(self, name: str) -> None:
        """Makes durable a file that an earlier run was appending to."""

    def delete(self, name: str) -> None:
        """Deletes a file durably. It is no error if the file is absent."""
