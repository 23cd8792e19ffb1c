"""A place for DRAM files."""

import contextlib
import tempfile
from pathlib import Path


@contextlib.contextmanager
def tmpfs_directory():
    with tempfile.TemporaryDirectory(prefix="ctxmem-test-", dir="/dev/shm") as directory:
        yield Path(directory)
