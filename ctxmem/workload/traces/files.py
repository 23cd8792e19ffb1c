"""Reading a trace from files and folders."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from ctxmem.errors import UsageError
from ctxmem.workload.compressed import DECOMPRESSORS
from ctxmem.workload.records import Batch, read_batches
from ctxmem.workload.traces.forest import quote_id_lists
from ctxmem.workload.traces.reader import Reader
from ctxmem.workload.traces.request_formats import AiperfReader, BailianReader, MooncakeReader
from ctxmem.workload.traces.trace import Recording
from ctxmem.workload.traces.weka import WekaReader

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
    advance: Callable[[int], None] = lambda size: None,
) -> Recording:
    """Reads files of one format. `block_tokens` overrides the block size of format and files.

    `advance` is told how many of the files' bytes have just been read.
    """
    reader: Reader | None = None
    for path in files:
        batches = read_batches(path, quote_id_lists, advance=advance)
        if first := next(batches, None):
            if (kind := _reader_for(first.values[0])) is None:
                raise first.record(0).error(
                    "not a trace in a known format: weka and AgentX have `requests`, and "
                    "Mooncake, AIPerf and Bailian have `hash_ids`"
                )
            if kind is MooncakeReader and AiperfReader in map(_reader_for, first.values):
                kind = AiperfReader
            reader = reader or kind(block_tokens)
            reader.read_file(_plain_name(path), _of_format(reader, chain([first], batches)))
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


def _reader_for(value: object) -> type[Reader] | None:
    if isinstance(value, dict):
        if "requests" in value:
            return WekaReader
        if "chat_id" in value:
            return BailianReader
        if "hash_ids" in value:
            return AiperfReader if "session_id" in value else MooncakeReader
    return None


def _of_format(reader: Reader, batches: Iterator[Batch]) -> Iterator[Batch]:
    """Refuses a value that is no object, or that is of another format than the reader's."""
    # AIPerf takes a request without a session as one of its own.
    fitting = {type(reader), MooncakeReader} if isinstance(reader, AiperfReader) else {type(reader)}
    for batch in batches:
        for row, value in enumerate(batch.values):
            if (kind := _reader_for(value)) in fitting:
                continue
            if kind:
                raise batch.record(row).error(
                    f"this record is {kind.format}, but the trace is {reader.format}"
                )
            if not isinstance(value, dict):
                raise batch.record(row).error(f"expected a JSON object, not {value!r:.40}")
        yield batch
