"""The remote connector under LMCache's cache engine. `Engine.retrieve` checks every byte."""

import contextlib
import logging
import threading
from pathlib import Path

import pytest
import torch

from ctxmem.connectors.lmcache.chunks import Chunks
from ctxmem.connectors.loading import note_before_loading
from ctxmem.connectors.weights import Source
from tests.engines.inside import purge
from tests.engines.lmcache.engine import CHUNK, Engine, new_prompt
from tests.engines.lmcache.flags import remote_variables
from tests.support import WAIT_SECONDS, eventually, run_python

pytestmark = pytest.mark.timeout(300)

PROMPT = new_prompt(1)


@pytest.fixture
def start_engine(node):
    with contextlib.ExitStack() as stack:

        def start(*options, settings=None, variables=None, **metadata):
            env = remote_variables(node.address, *options, **settings or {}) | (variables or {})
            return stack.enter_context(contextlib.closing(Engine(env, **metadata)))

        yield start


def store(engine, prompt):
    engine.store(prompt)
    eventually(lambda: not engine.chunks_in_use())


def test_a_fresh_process_retrieves_what_another_stored(node):
    script, env = Path(__file__).with_name("engine.py"), remote_variables(node.address)
    stored = run_python(script, "store", env=env)
    assert stored.returncode == 0, stored.stderr
    retrieved = run_python(script, "retrieve", env=env)
    assert f"retrieved {len(PROMPT)}" in retrieved.stdout, retrieved.stderr


def test_a_short_last_chunk_keeps_its_shape(start_engine, transport):
    partial = {"LMCACHE_SAVE_UNFULL_CHUNK": "true"}
    writer, reader = (
        start_engine(settings={"transport": transport}, variables=partial) for _ in "ab"
    )
    prompt = new_prompt(2, length=2 * CHUNK + 37)
    assert reader.cache.lookup(prompt) == 0
    store(writer, prompt)
    assert reader.cache.lookup(prompt) == reader.retrieve(prompt) == len(prompt)
    assert reader.chunks_in_use() == 0


@pytest.mark.parametrize(
    "change",
    [
        {"model_name": "org/other"},
        {"kv_dtype": torch.float16},
        {"kv_shape": (3, 2, CHUNK, 4, 4)},
        {"worker_id": 1},
        {"world_size": 4},
        {"settings": {"weights_id": "step-8"}},
        {"variables": {"LMCACHE_USE_GPU_CONNECTOR_V3": "true"}},
    ],
    ids=str,
)
def test_another_identity_misses(change, start_engine):
    writer = start_engine("--weights-id", "step-7")
    store(writer, PROMPT)
    assert start_engine("--weights-id", "step-7", **change).cache.lookup(PROMPT) == 0
    assert writer.retrieve(PROMPT) == len(PROMPT)


def test_chunks_are_shared_only_under_the_weights_that_were_loaded(
    start_engine, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def start(loaded, then=None):
        file = tmp_path / "model.safetensors"
        file.write_bytes(loaded)
        note_before_loading(Source(str(tmp_path)))
        if then:
            file.write_bytes(then)
        return start_engine(model_name=str(tmp_path), settings={"weights_id": None})

    store(start(b"old"), PROMPT)
    assert start(b"old").retrieve(PROMPT) == len(PROMPT)
    store(start(b"old", then=b"newer"), PROMPT)
    assert start(b"newer").retrieve(PROMPT) == 0


def test_weights_that_are_unknown_are_not_shared(start_engine, caplog, monkeypatch):
    # Our lines go to LMCache's own handlers.
    monkeypatch.setattr(logging.getLogger("ctxmem"), "handlers", [caplog.handler])
    unnamed = {"settings": {"weights_id": None}}
    writer = start_engine(**unnamed)
    store(writer, PROMPT)
    assert writer.retrieve(PROMPT) == len(PROMPT)
    assert start_engine(**unnamed).retrieve(PROMPT) == 0
    assert "shares no blocks of org/model" in caplog.text


@pytest.mark.parametrize("fault", ["absent", "killed", "frozen"])
def test_an_outage_is_a_miss_and_hits_resume(fault, start_engine, node):
    if fault == "absent":
        node.kill()
    engine = start_engine(settings={"timeout": 1})
    store(engine, PROMPT)
    node.freeze() if fault == "frozen" else node.kill()

    assert engine.cache.lookup(PROMPT) == engine.retrieve(PROMPT) == 0
    store(engine, new_prompt(2))

    node.thaw() if fault == "frozen" else node.start()
    eventually(lambda: store(engine, new_prompt(3)) or engine.retrieve(new_prompt(3)) == 4 * CHUNK)


def test_chunks_gone_just_before_their_load_are_a_miss(start_engine, node, monkeypatch):
    engine, get = start_engine(), Chunks.get
    store(engine, PROMPT)
    monkeypatch.setattr(Chunks, "get", lambda *args: purge(node) or get(*args))
    assert engine.cache.lookup(PROMPT) == len(PROMPT)
    assert engine.retrieve(PROMPT) == 0
    assert engine.chunks_in_use() == 0


def test_a_load_that_lmcache_gives_up_on_returns_its_memory(start_engine, monkeypatch):
    engine = start_engine(variables={"LMCACHE_BLOCKING_TIMEOUT_SECS": "1"})
    store(engine, PROMPT)
    given_up, get = threading.Event(), Chunks.get
    monkeypatch.setattr(Chunks, "get", lambda *args: given_up.wait(WAIT_SECONDS) and get(*args))
    assert engine.retrieve(PROMPT) == 0
    eventually(lambda: engine.chunks_in_use() == 4)  # The load may yet write to them.
    given_up.set()
    eventually(lambda: engine.chunks_in_use() == 0)


@pytest.mark.brief
def test_packed_chunks(start_engine):
    named = "--weights-id", "packed or not"
    writer, reader, plain = (
        start_engine(*named, *more) for more in (["--packed"], ["--packed"], [])
    )
    store(writer, PROMPT)
    assert reader.cache.lookup(PROMPT) == reader.retrieve(PROMPT) == len(PROMPT)
    assert plain.cache.lookup(PROMPT) == 0
