"""Weights are named by what was loaded, whatever happens to their files meanwhile."""

import os
import resource
import shutil
import signal
from types import SimpleNamespace

import pytest

from ctxmem.connectors import digests
from ctxmem.connectors.loading import loaded_id, note_before_loading
from ctxmem.connectors.weights import Source, model_id
from tests.support import eventually
from tests.support.processes import exit_status, forked

OLD, NEW = "1" * 40, "2" * 40


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def rollout(tmp_path):
    """The model is `current/model`, and `current` is a link to the folder `v1`."""
    for version in ("v1", "v2"):
        (tmp_path / version / "model").mkdir(parents=True)
        (tmp_path / version / "model/model.safetensors").write_text(version)
    (tmp_path / "current").symlink_to("v1")
    next_tick(tmp_path)
    return tmp_path


def next_tick(folder):
    """Waits for the file system's clock, and for the one by which processes start."""

    def now():
        (folder / "clock").write_text("tick")
        return (folder / "clock").stat().st_ctime_ns

    began = now()
    eventually(lambda: now() > began + 20_000_000)


def point(link, target):
    link.with_name("next").symlink_to(target)
    link.with_name("next").rename(link)


def move_the_link(root):
    point(root / "current", "v2")


def move_the_link_and_back(root):
    point(root / "current", "v2")
    point(root / "current", "v1")


def swap_the_folders(root):
    (root / "v1").rename(root / "v0")
    (root / "v2").rename(root / "v1")


def replace_the_file(root):
    (root / "v2/model/model.safetensors").rename(root / "v1/model/model.safetensors")


def write_in_place(root):
    file = root / "v1/model/model.safetensors"
    before = file.stat()
    file.write_text("v2")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def add_a_file(root):
    shutil.copy(root / "v2/model/model.safetensors", root / "v1/model/more.safetensors")


CHANGES = [
    move_the_link,
    move_the_link_and_back,
    swap_the_folders,
    replace_the_file,
    write_in_place,
    add_a_file,
]


@pytest.mark.parametrize("change", [None, *CHANGES])
@pytest.mark.parametrize("plug_in", [True, False])
def test_a_change_after_the_load_began_ends_the_sharing(rollout, change, plug_in, caplog):
    source = Source(str(rollout / "current/model"))

    def start_engine():
        if plug_in:
            note_before_loading(source)
        next_tick(rollout)
        if change is None:
            assert loaded_id(source) == model_id(source.model)
        else:
            change(rollout)
            assert "@unshared-" in loaded_id(source)
            assert "changed while the weights were being loaded" in caplog.text

    with forked(start_engine) as engine:
        assert exit_status(engine) == 0


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_while_hashing_ends_the_sharing(rollout, change, monkeypatch):
    source, unwatched = Source(str(rollout / "current/model")), digests._hash
    monkeypatch.setattr(digests, "_hash", lambda file: change(rollout) or unwatched(file))
    note_before_loading(source)
    assert "@unshared-" in loaded_id(source)


def test_a_later_change_leaves_the_name(rollout):
    source = Source(str(rollout / "current/model"))
    note_before_loading(source)
    name = loaded_id(source)
    move_the_link(rollout)
    assert loaded_id(source) == name != model_id(source.model)


@pytest.fixture
def hub(tmp_path):
    repository = tmp_path / "models--org--tiny"

    def download(commit):
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)
        next_tick(tmp_path)

    return SimpleNamespace(download=download, source=Source("org/tiny", None, str(tmp_path)))


def test_a_first_download_is_known_and_a_branch_that_moves_is_not(hub):
    note_before_loading(hub.source)
    hub.download(OLD)
    assert loaded_id(hub.source) == f"org/tiny@{OLD}"
    note_before_loading(hub.source)
    hub.download(NEW)
    assert "@unshared-" in loaded_id(hub.source)


def test_a_commit_that_the_engine_has_pinned_outlasts_its_branch(hub):
    from huggingface_hub import ResolvedRevision

    source = hub.source._replace(revision=ResolvedRevision(OLD))
    hub.download(OLD)
    note_before_loading(source)
    hub.download(NEW)
    assert loaded_id(source) == f"org/tiny@{OLD}"


def test_a_full_disk_costs_only_the_memo(rollout):
    model = str(rollout / "v1/model")

    def on_a_full_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        name = model_id(model)
        assert name.startswith("model@") and name == model_id(model)

    with forked(on_a_full_disk) as engine:
        assert exit_status(engine) == 0
    (memo,) = (rollout / "cache/ctxmem/digests").iterdir()
    assert not memo.read_bytes()
    expected = model_id(model)
    memo.write_bytes(bytes(64))
    assert model_id(model) == expected
