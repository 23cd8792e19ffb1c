import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import ctxmem
from ctxmem.connectors.weights import model_id
from tests.support import eventually

FILES = ("config.json", "model-1.safetensors", "model-2.safetensors", "modeling.py")
COMMITS = {"main": "a" * 40, "v2": "b" * 40}


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "tiny"
    folder.mkdir()
    for name in FILES:
        (folder / name).write_text(name * 100)
    return folder


@pytest.fixture
def hub(tmp_path):
    """A download cache as huggingface_hub lays it out."""
    repository = tmp_path / "hub" / "models--org--tiny"
    (repository / "refs").mkdir(parents=True)
    for ref, commit in COMMITS.items():
        (repository / "refs" / ref).write_text(commit)
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "snapshots" / commit / "config.json").write_text("{}")
    return repository.parent


def test_copies_of_a_folder_have_one_id(folder, tmp_path, monkeypatch):
    copy = shutil.copytree(folder, tmp_path / "another host" / folder.name)
    (copy / "README.md").write_text("not read by the engine")
    expected = model_id(str(folder))
    assert expected.startswith("tiny@")
    assert model_id(f"{copy}/") == expected
    monkeypatch.chdir(copy)
    assert model_id(".") == expected


@pytest.mark.parametrize("name", FILES)
def test_one_changed_byte_counts_though_size_and_mtime_stay(folder, name):
    before, file = model_id(str(folder)), folder / name
    facts, text = file.stat(), file.read_text()

    def rewritten_in_a_later_clock_tick():
        file.write_text(f"{text[:500]}#{text[501:]}")
        os.utime(file, ns=(facts.st_atime_ns, facts.st_mtime_ns))
        return file.stat().st_ctime_ns != facts.st_ctime_ns

    eventually(rewritten_in_a_later_clock_tick)
    assert model_id(str(folder)) != before


def test_a_single_file_is_named_by_its_bytes(tmp_path):
    file = tmp_path / "tiny.gguf"
    file.write_text("one")
    before = model_id(str(file))
    file.write_text("another")
    assert before.startswith("tiny.gguf@")
    assert model_id(str(file)) != before


def test_ranks_that_start_together_hash_each_file_once(folder, caplog):
    with caplog.at_level(logging.INFO, "ctxmem"), ThreadPoolExecutor(4) as ranks:
        ids = set(ranks.map(model_id, [str(folder)] * 8))
    assert len(ids) == 1
    assert len(caplog.records) == len(FILES)


def test_a_torn_or_unwritable_memo_changes_no_id(folder, cache_home):
    expected = model_id(str(folder))
    memos = [path for path in cache_home.rglob("*") if path.is_file()]
    assert memos
    for memo in memos:
        memo.write_text(memo.read_text()[:20])
    assert model_id(str(folder)) == expected
    shutil.rmtree(cache_home)
    cache_home.write_text("a file, where a folder is needed")
    assert model_id(str(folder)) == expected


@pytest.mark.parametrize(("revision", "ref"), [(None, "main"), ("v2", "v2"), (COMMITS["v2"], "v2")])
def test_a_hub_model_is_named_by_its_commit(hub, revision, ref):
    assert model_id("org/tiny", revision, str(hub)) == f"org/tiny@{COMMITS[ref]}"


def test_a_snapshot_folder_is_named_like_its_hub_model(hub):
    snapshot = hub / "models--org--tiny" / "snapshots" / COMMITS["main"]
    assert model_id(str(snapshot)) == model_id("org/tiny", cache_dir=str(hub))


@pytest.mark.parametrize("model", ["org/never-downloaded", "s3://bucket/tiny", "/no/such/folder/"])
def test_weights_that_cannot_be_read_ask_for_a_name(model):
    with pytest.raises(ctxmem.UsageError, match="weights_id"):
        model_id(model)


def test_a_folder_without_weights_asks_for_a_name(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ctxmem.UsageError, match=r"holds no weights.*weights_id"):
        model_id(str(tmp_path))
