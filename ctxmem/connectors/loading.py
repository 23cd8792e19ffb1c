"""Identifies the weights that an engine loaded, which may differ from the files on disk now.

An engine creates its connector after it has read the weights. In between, a symlink or a hub branch
may have moved, or a file may have been replaced. So the files identify the loaded weights only if
neither they nor the links to them changed between the start of loading and the end of hashing.
"""

import contextlib
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ctxmem.connectors.digests import Version
from ctxmem.connectors.weights import Source, is_snapshot, model_files, model_id
from ctxmem.errors import UsageError

log = logging.getLogger("ctxmem")

Versions = dict[Path, Version]

_MAX_LINKS = 40  # the kernel's limit on symlinks in one path

# Both are keyed by Source.model.
_before_loading: dict[str, tuple[Source, Versions]] = {}
_names: dict[str, str] = {}


class ChangedError(UsageError):
    """The files may not be those that the engine has read."""


def note_before_loading(source: Source) -> None:
    """For an engine's plug-in to call before any of its ranks reads weights."""
    _before_loading[source.model] = source, versions_of(source)
    _names.pop(source.model, None)


def noted_source(model: str) -> Source:
    """Returns the source that the plug-in noted, with its revision, given only the model's name."""
    return _before_loading[model][0] if model in _before_loading else Source(model)


def loaded_id(source: Source) -> str:
    """Returns the `model_id` of the loaded weights, or a unique name if that is uncertain.

    Raises UsageError if the source names no weights at all.
    """
    if source.model in _names:
        return _names[source.model]  # the files may well have changed since then
    _, before = _before_loading.get(source.model, (source, None))
    try:
        name = verified_id(source, before, lambda one: model_id(*one))
    except ChangedError as error:
        name = unshared_id(source.model, f"{error}; restart the engine to share them")
    if before is not None:
        _names[source.model] = name
    return name


def unshared_id(model: str, reason: str) -> str:
    log.warning("this process shares no blocks of %s with any other: %s", model, reason)
    return f"{Path(model).name}@unshared-{secrets.token_hex(8)}"


def verified_id(source: Source, before: Versions | None, identify: Callable[[Source], str]) -> str:
    """Returns `identify(source)`, or raises ChangedError if the files may have changed.

    `before` holds their versions from before the weights were read. Without it, any file that
    changed after this process started counts as changed.
    """
    now = versions_of(source)
    if before is None:
        started, suspects = _process_start_ns(), now | _renamed_folders(now)
        changed = [file for file, version in suspects.items() if version.ctime_ns > started]
    else:
        changed = [file for file in before | now if before.get(file) != now.get(file)]
    if changed and not _has_one_snapshot(source):
        raise ChangedError(f"{changed[0]} changed while the weights were being loaded")
    try:
        name = identify(source)
    finally:
        if versions_of(source) != now:
            raise ChangedError(f"{source.model} changed while it was being hashed")
    return name


def versions_of(source: Source) -> Versions:
    """Returns the versions of the files that determine the weights, up to any unreadable one."""
    versions = {}
    with contextlib.suppress(OSError, UsageError):
        for file in _deciding_files(source):
            versions[file] = Version.of(file)
    return versions


def _deciding_files(source: Source) -> Iterator[Path]:
    path = Path(source.model).absolute()
    if not path.exists():
        if not source.pinned_commit and (ref := source.hub_ref()):
            yield ref
    elif not is_snapshot(path):
        for file in model_files(path):
            yield from _links_to(file)
            yield file.resolve()


def _links_to(path: Path, depth: int = 0) -> Iterator[Path]:
    """Yields every symlink on the way to `path`.

    A link that was repointed and then restored leads to the same files, so only its own version
    shows the change.
    """
    for step in (path, *path.parents):
        if depth < _MAX_LINKS and step.is_symlink():
            yield step
            yield from _links_to(step.parent / step.readlink(), depth + 1)


def _renamed_folders(files: Versions) -> Versions:
    """Finds renamed folders: a rename changes only the ctime, a new entry the mtime too."""
    folders = {folder: Version.of(folder) for file in files for folder in file.parents}
    return {folder: v for folder, v in folders.items() if v.ctime_ns > v.mtime_ns}


def _has_one_snapshot(source: Source) -> bool:
    """Returns whether the hub's cache has only one snapshot of the model.

    A first download writes the ref during loading, but then no other weights can have been read.
    """
    if Path(source.model).exists() or not (ref := source.hub_ref()):
        return False
    repository = next(folder for folder in ref.parents if folder.name.startswith("models--"))
    return len(list(repository.glob("snapshots/*"))) == 1


def _process_start_ns() -> int:
    """Returns the process's start time on the wall clock, rounded up to a kernel tick."""
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19]) + 1
    age_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - ticks * 10**9 // os.sysconf("SC_CLK_TCK")
    return time.time_ns() - age_ns
