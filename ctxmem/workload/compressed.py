"""Opening a file that its name says is compressed."""

import bz2
import gzip
import io
import lzma
import mmap
import zlib
from collections.abc import Callable
from typing import Any

import cramjam

DECOMPRESSION_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error, cramjam.DecompressionError)


class TooLargeError(Exception):
    pass


def _open_zstd(file: io.BufferedReader, limit: int) -> io.BufferedReader:
    """Decompresses the whole file, since cramjam cannot stream. `limit` thus bounds the file."""
    if len(packed := file.read(limit + 1)) > limit:
        raise TooLargeError
    with mmap.mmap(-1, limit + 1) as room:  # only the pages that are written take memory
        try:
            size = cramjam.zstd.decompress_into(packed, room)
        except cramjam.DecompressionError as error:
            if "whole buffer" in str(error):  # cramjam's message for a full output buffer
                raise TooLargeError from None
            raise
        return io.BufferedReader(io.BytesIO(room[:size]))


# Each takes the open file and the most bytes that it may hold in memory.
DECOMPRESSORS: dict[str, Callable[[io.BufferedReader, int], Any]] = {
    ".bz2": lambda file, _: bz2.open(file),  # noqa: SIM115
    ".gz": lambda file, _: gzip.open(file),  # noqa: SIM115
    ".xz": lambda file, _: lzma.open(file),  # noqa: SIM115
    ".zst": _open_zstd,
}
