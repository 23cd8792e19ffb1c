"""JSON files, read as they stream, with errors that give the file, the line and the cause."""

import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import pydantic
from pydantic_core import ErrorDetails, PydanticCustomError, from_json

from ctxmem.errors import UsageError
from ctxmem.sizes import format_size
from ctxmem.workload.compressed import DECOMPRESSION_ERRORS, DECOMPRESSORS, TooLargeError

Location = Sequence[str | int]  # keys and indices that lead to a value
Item = TypeVar("Item")
Model = TypeVar("Model", bound=pydantic.BaseModel)

MAX_VALUE_BYTES = 1 << 30  # for one line, or for a file that is a single value

_BATCH_CHARACTERS, _BATCH_RECORDS = 1 << 20, 4096
_NOT_TEXT = f"not text; a compressed file's name must end in {', '.join(DECOMPRESSORS)}"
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
            raise self.error(_cause(first), [*at, *first["loc"]]) from None

    def error(self, cause: str, at: Location = ()) -> UsageError:
        line = self.first_line + self.text.count("\n", 0, _find(self.text, self.start, at))
        field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in at)
        label = f"{field.removeprefix('.')}: " if field else ""
        return UsageError(f"{self.path}, line {line}: {label}{cause}")


@dataclass(frozen=True)
class Batch:
    """Consecutive values of a file. A Record is made only for one that is asked for."""

    values: list[Any]
    record: Callable[[int], Record]

    def __iter__(self) -> Iterator[Record]:
        return map(self.record, range(len(self.values)))

    def column(self, name: str, adapter: pydantic.TypeAdapter[list[Item]]) -> list[Item]:
        """Validates one field of every value, all of which must be objects. A bool never fits."""
        cells = [value.get(name) for value in self.values]
        if bool in set(map(type, cells)):
            row = [type(cell) for cell in cells].index(bool)
            raise self.record(row).error(f"input should not be {cells[row]}", [name])
        try:
            return adapter.validate_python(cells)
        except pydantic.ValidationError as invalid:
            first = invalid.errors()[0]
            row = int(first["loc"][0])
            cause = _cause(first) if name in self.values[row] else "missing"
            raise self.record(row).error(cause, [name]) from None


def _cause(error: ErrorDetails) -> str:
    if error["type"] == "missing":
        return "missing"
    return f"{error['msg'][0].lower()}{error['msg'][1:]}, not {error['input']!r:.40}"


def read_records(path: Path, limit: int = MAX_VALUE_BYTES) -> Iterator[Record]:
    """Yields the values of a JSON or JSON Lines file. A top-level array yields its items."""
    for batch in read_batches(path, limit=limit):
        yield from batch


def read_batches(
    path: Path,
    rewrite: Callable[[str], str] = str,
    limit: int = MAX_VALUE_BYTES,
    advance: Callable[[int], None] = lambda size: None,
) -> Iterator[Batch]:
    """Yields the same values in batches, and tells `advance` how many of the file's bytes it read.

    `rewrite` is applied to the text before it is parsed, and must preserve its length.
    """
    try:
        with path.open("rb") as file:
            decompress = DECOMPRESSORS.get(path.suffix)
            stream = decompress(file, limit) if decompress else file
            encoding = json.detect_encoding(start := stream.peek(1000))
            if "\0" in start[:1000].decode(encoding, errors="replace"):
                raise UsageError(f"{path}, line 1: {_NOT_TEXT}")
            with io.TextIOWrapper(stream, encoding, errors="replace") as text:
                done = 0
                for batch in _batches(path, text, rewrite, limit):
                    yield batch
                    if file.seekable():
                        advance(file.tell() - done)
                        done = file.tell()
    except DECOMPRESSION_ERRORS as error:
        raise UsageError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    except TooLargeError:
        raise UsageError(f"{path}: a JSON value may take at most {format_size(limit)}") from None
    except RecursionError:
        raise UsageError(f"{path}: its JSON is nested too deeply") from None
    except ValueError as error:  # a number with thousands of digits
        raise UsageError(f"{path}: a number has too many digits") from error


def _batches(
    path: Path, text: io.TextIOWrapper, rewrite: Callable[[str], str], limit: int
) -> Iterator[Batch]:
    number = 1
    while chunk := text.read(_BATCH_CHARACTERS) + _read(text.readline, limit):
        lines = rewrite(chunk).removesuffix("\n").split("\n")
        if batch := _one_object_a_line(path, lines, number):
            yield batch
        else:
            records = _any_layout(path, io.StringIO(chunk), text, number, rewrite, limit)
            while some := list(islice(records, _BATCH_RECORDS)):
                yield Batch([record.value for record in some], some.__getitem__)
        number += len(lines)


def _one_object_a_line(path: Path, lines: list[str], first_line: int) -> Batch | None:
    """Parses the usual layout of a large file, several times as fast as `_any_layout`."""
    try:
        values = list(map(from_json, lines))
    except ValueError:
        return None
    if set(map(type, values)) != {dict}:
        return None
    return Batch(
        values,
        lambda row: Record(values[row], path, lines[row], lines[row].index("{"), first_line + row),
    )


def _any_layout(
    path: Path,
    chunk: io.StringIO,
    rest: io.TextIOWrapper,
    first_line: int,
    rewrite: Callable[[str], str],
    limit: int,
) -> Iterator[Record]:
    """Yields the chunk's values. If one spans lines, it yields the rest of the file's too."""
    for number, line in enumerate(chunk, first_line):
        try:
            records = list(_split(path, rewrite(line), number))
        except json.JSONDecodeError as error:
            following = chunk.readline() or _read(rest.readline, limit)
            if not _is_cut_short(error) or _are_both_records(line, following):
                raise _syntax_error(path, error, number) from None
            whole = line + following + chunk.read() + _read(rest.read, limit)
            yield from _split_rest(path, rewrite(whole), number)
        else:
            yield from records


def _read(read: Callable[[int], str], limit: int) -> str:
    if len(text := read(limit + 1)) > limit:
        raise TooLargeError
    return text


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
