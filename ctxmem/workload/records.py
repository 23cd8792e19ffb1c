"""JSON files, read a record at a time, with errors that give the file, the line and the cause."""

import bz2
import gzip
import io
import json
import lzma
import mmap
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import cramjam
import pydantic
from pydantic_core import PydanticCustomError

from ctxmem.errors import UsageError
from ctxmem.sizes import format_size

Location = Sequence[str | int]  # keys and indices that lead to a value
Model = TypeVar("Model", bound=pydantic.BaseModel)

MAX_VALUE_BYTES = 1 << 30  # for one line, or for a file that is a single value


class _TooLargeError(Exception):
    pass


def _open_zstd(path: Path, limit: int) -> io.BufferedReader:
    """Decompresses the whole file, since cramjam cannot stream. `limit` thus bounds the file."""
    if path.stat().st_size > limit:
        raise _TooLargeError
    with mmap.mmap(-1, limit + 1) as room:  # only the pages that are written take memory
        try:
            size = cramjam.zstd.decompress_into(path.read_bytes(), room)
        except cramjam.DecompressionError as error:
            if "whole buffer" in str(error):  # cramjam's message for a full output buffer
                raise _TooLargeError from None
            raise
        return io.BufferedReader(io.BytesIO(room[:size]))


DECOMPRESSORS: dict[str, Callable[[Path, int], Any]] = {
    ".bz2": lambda path, _: bz2.open(path),  # noqa: SIM115
    ".gz": lambda path, _: gzip.open(path),  # noqa: SIM115
    ".xz": lambda path, _: lzma.open(path),  # noqa: SIM115
    ".zst": _open_zstd,
}
_NOT_TEXT = f"not text; a compressed file's name must end in {', '.join(DECOMPRESSORS)}"
_UNREADABLE = (OSError, EOFError, lzma.LZMAError, zlib.error, cramjam.DecompressionError)
_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"[\s\ufeff]*")  # concatenated files keep their byte-order marks
_PUNCTUATION = re.compile(r"\s*[\[{,:]?\s*")


def _no_bool(value: object) -> object:
    if isinstance(value, bool):
        raise PydanticCustomError("number", "Input should be a number")
    return value


NUMBER = pydantic.BeforeValidator(_no_bool)  # pydantic would take true for 1


@dataclass(frozen=True)
class Record:
    """A value that starts at `text[start]`, where `text` starts on line `first_line`."""

    value: Any
    path: Path
    text: str
    start: int
    first_line: int

    def part(self, at: Location) -> Any:
        value = self.value
        for step in at:
            value = value[step]
        return value

    def parse(self, model: type[Model], at: Location = ()) -> Model:
        if not isinstance(value := self.part(at), dict):
            raise self.error(f"expected a JSON object, not {value!r:.40}", at)
        try:
            return model.model_validate(value)
        except pydantic.ValidationError as invalid:
            first = invalid.errors()[0]
            cause = f"{first['msg'][0].lower()}{first['msg'][1:]}, not {first['input']!r:.40}"
            where = [*at, *first["loc"]]
            raise self.error("missing" if first["type"] == "missing" else cause, where) from None

    def error(self, cause: str, at: Location = ()) -> UsageError:
        line = self.first_line + self.text.count("\n", 0, _find(self.text, self.start, at))
        field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in at)
        label = f"{field.removeprefix('.')}: " if field else ""
        return UsageError(f"{self.path}, line {line}: {label}{cause}")


def read_records(
    path: Path, rewrite: Callable[[str], str] = str, limit: int = MAX_VALUE_BYTES
) -> Iterator[Record]:
    """Yields the values of a JSON or JSON Lines file. A top-level array yields its items.

    `rewrite` is applied to the text before it is parsed, and must preserve its length.
    """
    try:
        with DECOMPRESSORS.get(path.suffix, _open_plain)(path, limit) as stream:
            encoding = json.detect_encoding(start := stream.peek(1000))
            if "\0" in start[:1000].decode(encoding, errors="replace"):
                raise UsageError(f"{path}, line 1: {_NOT_TEXT}")
            with io.TextIOWrapper(stream, encoding, errors="replace") as lines:
                for number, line in enumerate(iter(lambda: _read(lines.readline, limit), ""), 1):
                    try:
                        records = list(_split(path, rewrite(line), number))
                    except json.JSONDecodeError as error:
                        following = _read(lines.readline, limit)
                        if not _is_cut_short(error) or _are_both_records(line, following):
                            raise _syntax_error(path, error, number) from None
                        # The value continues on the next line, so parse the rest as a whole.
                        rest = rewrite(line + following + _read(lines.read, limit))
                        yield from _split_rest(path, rest, number)
                    else:
                        yield from records
    except _UNREADABLE as error:
        raise UsageError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    except _TooLargeError:
        raise UsageError(f"{path}: a JSON value may take at most {format_size(limit)}") from None
    except RecursionError:
        raise UsageError(f"{path}: its JSON is nested too deeply") from None
    except ValueError as error:  # a number with thousands of digits
        raise UsageError(f"{path}: a number has too many digits") from error


def _read(read: Callable[[int], str], limit: int) -> str:
    if len(text := read(limit + 1)) > limit:
        raise _TooLargeError
    return text


def _open_plain(path: Path, _limit: int) -> io.BufferedReader:
    return path.open("rb")


def _split_rest(path: Path, text: str, first_line: int) -> Iterator[Record]:
    try:
        yield from _split(path, text, first_line)
    except json.JSONDecodeError as error:
        raise _syntax_error(path, error, first_line) from None


def _split(path: Path, text: str, first_line: int) -> Iterator[Record]:
    end = 0
    while (start := _skip(_SPACE, text, end)) < len(text):
        value, end = _DECODER.raw_decode(text, start)
        if not isinstance(value, list):
            yield Record(value, path, text, start, first_line)
            continue
        item_end = start
        for _ in value:
            item_start = _skip(_PUNCTUATION, text, item_end)
            item, item_end = _DECODER.raw_decode(text, item_start)
            yield Record(item, path, text, item_start, first_line)


def _syntax_error(path: Path, error: json.JSONDecodeError, first_line: int) -> UsageError:
    text = error.doc.rstrip()
    line = first_line + text.count("\n", 0, error.pos)
    if text.startswith("version https://git-lfs"):
        cause = "this is a Git LFS pointer; `git lfs pull` fetches the file itself"
    elif "\0" in text[:1000] or "\ufffd" in text[:16]:
        cause = _NOT_TEXT
    elif _is_cut_short(error):
        cause = "the JSON is cut short"
    else:
        cause = f"invalid JSON at column {error.colno}: {error.msg.removesuffix(' at')}"
    return UsageError(f"{path}, line {line}: {cause}")


def _is_cut_short(error: json.JSONDecodeError) -> bool:
    return error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")


def _are_both_records(line: str, following: str) -> bool:
    """Whether an unfinished line is a truncated JSON Lines record, not a longer value's start."""
    return line.startswith("{") and following.startswith("{") and not line.rstrip().endswith("[")


def _find(text: str, start: int, at: Location) -> int:
    """Returns the offset of the value at `at`, or of its deepest ancestor that exists."""
    for step in at:
        members = _members(text, start)
        if (found := next((where for name, where in members if name == step), None)) is None:
            break
        start = found
    return start


def _members(text: str, start: int) -> Iterator[tuple[str | int, int]]:
    """The key or index, and the position, of each member of the valid JSON at `start`."""
    if text[start] not in "[{":
        return
    end, index = start, 0
    while text[position := _skip(_PUNCTUATION, text, end)] not in "]}":
        name: str | int = index
        if text[start] == "{":
            name, end = _DECODER.raw_decode(text, position)
            position = _skip(_PUNCTUATION, text, end)
        yield name, position
        end, index = _DECODER.raw_decode(text, position)[1], index + 1


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position
