"""Names the weights that an engine has loaded, which need not be those that lie there now.

An engine makes its connector after it has read the weights. In between, a link or a hub branch may
have moved, or a file may have been replaced. So files stand for the loaded weights only if nothing
on the way to them has changed from before the engine read them until after they are hashed.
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

_MAX_LINKS = 40  # as the kernel's limit for one path

# By Source.model.
_before_loading: dict[str, tuple[Source, Versions]] = {}
_names: dict[str, str] = {}


class ChangedError(UsageError):
    """The files may not be those that the engine has read."""


def note_before_loading(source: Source) -> None:
    """For an engine's plug-in to call before any of its ranks reads weights."""
    _before_loading[source.model] = source, versions_of(source)
    _names.pop(source.model, None)


def noted_source(model: str) -> Source:
    """For a connector that is told only the model's name: the engine may have named a revision."""
    return _before_loading[model][0] if model in _before_loading else Source(model)


def loaded_id(source: Source) -> str:
    """The `model_id` of what was loaded; if that is in doubt, a name that no other engine has.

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
    """`before` is from before the weights were read. Without it, the files' own times decide."""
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
    """Of the files that decide which weights the source names, as far as they can be read."""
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
    """A link that has moved and moved back leads to the same files, but has another version."""
    for step in (path, *path.parents):
        if depth < _MAX_LINKS and step.is_symlink():
            yield step
            yield from _links_to(step.parent / step.readlink(), depth + 1)


def _renamed_folders(files: Versions) -> Versions:
    """A rename sets a folder's ctime alone, where a new entry in it sets its mtime too."""
    folders = {folder: Version.of(folder) for file in files for folder in file.parents}
    return {folder: v for folder, v in folders.items() if v.ctime_ns > v.mtime_ns}


def _has_one_snapshot(source: Source) -> bool:
    """As after a first download, which is what wrote the ref."""
    if Path(source.model).exists() or not (ref := source.hub_ref()):
        return False
    repository = next(folder for folder in ref.parents if folder.name.startswith("models--"))
    return len(list(repository.glob("snapshots/*"))) == 1


def _process_start_ns() -> int:
    """On the wall clock, rounded up to the kernel's next tick."""
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19]) + 1
    age_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - ticks * 10**9 // os.sysconf("SC_CLK_TCK")
    return time.time_ns() - age_ns
