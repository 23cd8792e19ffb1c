"""Reading a trace from files and folders."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from ctxmem.errors import UsageError
from ctxmem.workload.records import DECOMPRESSORS, Record, read_records
from ctxmem.workload.traces.forest import quote_id_lists
from ctxmem.workload.traces.formats import AiperfReader, MooncakeReader, Reader, reader_for
from ctxmem.workload.traces.trace import Recording

_SUFFIXES = (".json", ".jsonl", ".ndjson")


def trace_files(paths: Sequence[Path]) -> list[Path]:
    """Expands each folder to the JSON files at any depth in it, except hidden ones."""
    files = []
    for path in paths:
        found = sorted(_files_in(path)) if path.is_dir() else [path]
        if not found:
            raise UsageError(f"{path} holds no file that ends in {', '.join(_SUFFIXES)}")
        files += found
    return files


def read_trace(
    files: Sequence[Path],
    block_tokens: int | None = None,
    advance: Callable[[int], None] = lambda files: None,
) -> Recording:
    """Reads files of one format. `block_tokens` overrides the block size of format and files."""
    reader: Reader | None = None
    for path in files:
        records = read_records(path, quote_id_lists)
        if first := next(records, None):
            if (kind := reader_for(first)) is None:
                raise first.error(
                    "not a trace in a known format: weka and AgentX have `requests`, and "
                    "Mooncake, AIPerf and Bailian have `hash_ids`"
                )
            reader = reader or kind(block_tokens)
            reader.read_file(_plain_name(path), _of_format(reader, chain([first], records)))
        advance(1)
    if reader is None or not len((recording := reader.finish()).forest):
        where = files[0] if len(files) == 1 else "the trace"
        raise UsageError(f"{where} holds no request with a block")
    return recording


def _files_in(folder: Path) -> Iterator[Path]:
    for path in folder.rglob("*"):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if not hidden and _plain_name(path).lower().endswith(_SUFFIXES) and not path.is_dir():
            yield path


def _plain_name(path: Path) -> str:
    return path.stem if path.suffix in DECOMPRESSORS else path.name


def _of_format(reader: Reader, records: Iterator[Record]) -> Iterator[Record]:
    for record in records:
        kind = reader_for(record)
        # AIPerf takes a request without a session as one of its own.
        is_lone_turn = kind is MooncakeReader and isinstance(reader, AiperfReader)
        if kind and not isinstance(reader, kind) and not is_lone_turn:
            raise record.error(f"a {kind.format} record in a {reader.format} trace")
        yield record
