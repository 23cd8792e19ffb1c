"""Identifies the weights that are now at a path or under a hub name."""

import hashlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ctxmem.connectors.digests import file_digest
from ctxmem.errors import UsageError

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".npz", ".tensors"}
_SETTINGS = ("*config.json", "params.json", "*.index.json", "*.py")


class Source(NamedTuple):
    """Where an engine is told to find weights."""

    model: str  # a path, or a name on the hub
    revision: str | None = None
    cache_dir: str | None = None

    @property
    def pinned_commit(self) -> str | None:
        """The commit that the revision fixes, if any.

        vLLM resolves a branch once, and attaches the commit to the revision as `resolved`.
        """
        commit = getattr(self.revision, "resolved", self.revision) or ""
        return commit if re.fullmatch("[0-9a-f]{40}", commit) else None

    def hub_ref(self) -> Path | None:
        """The file in the hub's cache that says which commit the branch or tag was at."""
        from huggingface_hub.constants import HF_HUB_CACHE

        repository = f"models--{self.model.replace('/', '--')}"
        caches = filter(None, (self.cache_dir, HF_HUB_CACHE))
        refs = (Path(cache, repository, "refs", self.revision or "main") for cache in caches)
        return next(filter(Path.is_file, refs), None)


def model_id(model: str, revision: str | None = None, cache_dir: str | None = None) -> str:
    """`org/name@commit` for a model from the hub; `name@digest` for a local folder or file.

    Copies of a folder that keep its name get the same id on every host, whatever their path.
    """
    path = Path(model).absolute()
    if not path.exists():
        return f"{model}@{_hub_commit(Source(model, revision, cache_dir))}"
    if is_snapshot(path):
        repository = path.parent.parent.name.removeprefix("models--")
        return f"{repository.replace('--', '/')}@{path.name}"
    return f"{path.name}@{content_digest(path)}"


def is_snapshot(path: Path) -> bool:
    """Returns whether the path is one commit's folder in the hub's cache.

    An engine in offline mode replaces a hub name with such a path.
    """
    in_cache = path.parent.name == "snapshots" and path.parent.parent.name.startswith("models--")
    return in_cache and not path.is_symlink()


def content_digest(path: Path) -> str:
    """Covers every byte of the weights, and of the settings and code beside them."""
    files = model_files(path)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        digests = pool.map(file_digest, files)
        lines = [f"{f.relative_to(path)} {d}\n" for f, d in zip(files, digests, strict=True)]
    return hashlib.sha256(os.fsencode("".join(lines))).hexdigest()[:32]


def model_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    weights = {file for file in path.iterdir() if file.suffix in _WEIGHT_SUFFIXES}
    if not weights:
        raise UsageError(f"{path} holds no weights: name them with the setting weights_id")
    return sorted(weights.union(*map(path.glob, _SETTINGS)))


def _hub_commit(source: Source) -> str:
    if commit := source.pinned_commit:
        return commit
    if ref := source.hub_ref():
        return ref.read_text().strip()
    raise UsageError(
        f"cannot tell which weights {source.model} has: name them with the setting weights_id"
    )
