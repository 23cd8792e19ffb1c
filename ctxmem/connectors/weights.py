"""Names a model by its weights, as a namespace's `model`."""

import contextlib
import fcntl
import hashlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ctxmem.errors import UsageError

log = logging.getLogger("ctxmem")

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".npz", ".tensors"}
_SETTINGS = ("*config.json", "params.json", "*.index.json", "*.py")
_CHUNK_BYTES = 4 << 20


def model_id(model: str, revision: str | None = None, cache_dir: str | None = None) -> str:
    """`org/name@commit` for a model from the hub; `name@digest` for a local folder or file.

    Copies of a folder get one id on every host, wherever they lie.
    """
    path = Path(model).absolute()
    if not path.exists():
        return f"{model}@{_hub_commit(model, revision, cache_dir)}"
    # An engine in offline mode replaces a hub name with the path of its snapshot.
    repository = path.parent.parent.name
    if path.parent.name == "snapshots" and repository.startswith("models--"):
        return f"{repository.removeprefix('models--').replace('--', '/')}@{path.name}"
    return f"{path.name}@{content_digest(path)}"


def content_digest(path: Path) -> str:
    """Covers every byte of the weights, and of the settings and code beside them."""
    files = [path] if path.is_file() else _model_files(path)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        digests = pool.map(_file_digest, files)
        lines = [f"{f.relative_to(path)} {d}\n" for f, d in zip(files, digests, strict=True)]
    return hashlib.sha256(os.fsencode("".join(lines))).hexdigest()[:32]


def _model_files(folder: Path) -> list[Path]:
    weights = {file for file in folder.iterdir() if file.suffix in _WEIGHT_SUFFIXES}
    if not weights:
        raise UsageError(f"{folder} holds no weights: name them with the setting weights_id")
    return sorted(weights.union(*map(folder.glob, _SETTINGS)))


def _hub_commit(model: str, revision: str | None, cache_dir: str | None) -> str:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    with contextlib.suppress(HFValidationError):  # a URL, or a path that this host lacks
        for folder in (cache_dir, None):
            for name in ("config.json", "params.json", "adapter_config.json"):
                found = try_to_load_from_cache(model, name, cache_dir=folder, revision=revision)
                if isinstance(found, str):
                    return Path(found).parent.name
    raise UsageError(
        f"cannot tell which weights {model} has: name them with the setting weights_id"
    )


def _file_digest(file: Path) -> str:
    """Remembered on disk, so that the ranks of one host and later starts hash a file once."""
    facts = file.stat()
    state = (facts.st_dev, facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ctxmem", "digests")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        memo = (folder / "-".join(map(str, state))).open("a+")
    except OSError:  # containers often have a read-only home
        return _hash(file)
    with memo:
        fcntl.flock(memo, fcntl.LOCK_EX)
        memo.seek(0)
        if len(digest := memo.read()) != 64:
            digest = _hash(file)
            memo.truncate(0)
            memo.write(digest)
        return digest


def _hash(file: Path) -> str:
    log.info("hashing %s to identify the weights", file)
    digest = hashlib.sha256()
    with file.open("rb") as source:
        while chunk := source.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
