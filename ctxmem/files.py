"""Small files that users name: settings, keys and certificates."""

import os
from pathlib import Path

from ctxmem.errors import UsageError
from ctxmem.sizes import format_size

MAX_BYTES = 1 << 20


def read_small(file: str | os.PathLike[str], limit: int = MAX_BYTES) -> bytes:
    """Raises OSError, or UsageError above `limit`, as when the path names weights by mistake."""
    with Path(file).open("rb") as opened:
        data = opened.read(limit + 1)
    if len(data) > limit:
        raise UsageError(f"{file} is larger than {format_size(limit)}, the limit for such a file")
    return data


def stamp_of(file: Path) -> object:
    """Changes when the file does, or the link to it. None if there is no such file."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
