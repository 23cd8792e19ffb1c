"""The L2 adapter under the storage manager of `lmcache server`."""

import contextlib
import dataclasses
import zlib
from unittest import mock

import pytest
import torch
from lmcache.v1.distributed import storage_manager
from lmcache.v1.distributed.api import (
    GroupedObjectKeys,
    MemoryLayoutDesc,
    ObjectKey,
    PrefetchTaskSpec,
)
from lmcache.v1.distributed.config import parse_args
from lmcache.v1.distributed.storage_manager import StorageManager

import ctxmem
from ctxmem.connectors.lmcache.chunks import Chunks
from tests.engines.inside import ctxmem_json, purge
from tests.engines.lmcache.flags import l2_flags
from tests.support import WAIT_SECONDS, eventually

LAYOUT = MemoryLayoutDesc([torch.Size([2, 3, 256, 16])], [torch.bfloat16])
L1_FLAGS = ["--l1-size-gb", "0.03", "--no-l1-use-lazy", "--eviction-policy", "LRU"]


def new_keys(name, **fields):
    key = {"model_name": "org/model", "kv_rank": 0} | fields
    return [ObjectKey(f"{name}{index}".encode(), **key) for index in range(4)]


def contents(key, like):
    seed = torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
    return torch.rand(like.shape, generator=seed).to(like.dtype)


class Server:
    def __init__(self, flags):
        self.manager = StorageManager(parse_args([*L1_FLAGS, *flags]))
        ((_, self._adapter),) = self.manager.l2_adapters()

    def close(self):
        self.manager.close()

    def store(self, keys):
        """Leaves the chunks only on the node."""
        chunks = self.manager.reserve_write(keys, LAYOUT)
        owners_of = getattr(storage_manager, "l1_owners_of", None)  # 0.5.6 has none
        owners = [owners_of(chunks)] if owners_of else []
        for key, chunk in chunks.items():
            chunk.tensor.copy_(contents(key, chunk.tensor))
        submit = self._adapter.submit_store_task
        with mock.patch.object(self._adapter, "submit_store_task", wraps=submit) as spy:
            self.manager.finish_write(keys, *owners)
            eventually(lambda: spy.called)  # They are locked from now until the task ends.
        self._empty_l1()

    def load(self, keys, layout=LAYOUT):
        """How many chunks came from the node. Checks their bytes."""
        task = self.manager.submit_prefetch_task(
            PrefetchTaskSpec([GroupedObjectKeys(keys, keys[0].object_group_id, layout)])
        )
        assert self.manager.wait_prefetch_status(task, WAIT_SECONDS)
        result = self.manager.query_prefetch_status(task)
        assert result.l1_hit_count == 0
        hits = keys[: result.l2_hit_count]
        with self.manager.read_prefetched_results(hits) as chunks:
            for key, chunk in zip(hits, chunks, strict=True):
                assert torch.equal(chunk.tensor, contents(key, chunk.tensor))
        self.manager.finish_read_prefetched(hits)
        self._empty_l1()
        return len(hits)

    def errors(self):
        return self._adapter.report_status()["errors"]

    def _empty_l1(self):
        """Fails if a chunk stays locked."""
        eventually(lambda: self.manager.clear() or self.manager.get_l1_usage()[0] == 0)


@pytest.fixture
def server(node):
    """`with server(*options, **settings)`. LMCache allows one at a time in a process."""
    return lambda *args, **more: contextlib.closing(Server(l2_flags(node.address, *args, **more)))


def test_a_fresh_server_loads_the_stored_prefix(server, transport):
    keys = new_keys("a")
    with server(transport=transport) as writer:
        writer.store(keys[:3])
    with server(transport=transport) as reader:
        assert reader.load(keys) == 3


def test_every_field_of_a_key_counts(server):
    changes = {"model_name": "org/other", "kv_rank": 1, "object_group_id": 1, "cache_salt": "bob"}
    identity = getattr(new_keys("a")[0], "identity", ObjectKey)  # 0.5.6 has none
    assert {field.name for field in dataclasses.fields(identity)} == {"chunk_hash", *changes}
    with server("--weights-id", "step-7") as cache:
        cache.store(new_keys("a"))
        for name, value in changes.items():
            assert cache.load(new_keys("a", **{name: value})) == 0
        request = {} if identity is ObjectKey else {"extra_attributes": {"request": 17}}
        assert cache.load(new_keys("a", **request)) == 4
    with server("--weights-id", "step-8") as cache:
        assert cache.load(new_keys("a")) == 0


@pytest.mark.parametrize(
    "change", [{"dtypes": [torch.float16]}, {"shapes": [torch.Size([3, 2, 256, 16])]}], ids=str
)
def test_a_chunk_of_the_same_size_but_another_form_is_not_loaded(change, server):
    with server() as cache:
        cache.store(new_keys("a"))
        assert cache.load(new_keys("a"), dataclasses.replace(LAYOUT, **change)) == 0
        assert cache.load(new_keys("a")) == 4


def test_a_purge_by_salt_takes_one_users_chunks(server, node):
    alice, bob = (new_keys("a", cache_salt=name) for name in ("alice", "bob"))
    with server() as cache:
        cache.store(alice + bob)
        ctxmem_json("purge", "--node", node.address, "--salt", "alice")
        assert (cache.load(alice), cache.load(bob)) == (0, 4)
    assert node.counters()["dram_blocks"] == 2 * len(bob)


@pytest.mark.parametrize("fault", ["absent", "killed", "frozen"])
def test_an_outage_is_a_miss_and_hits_resume(fault, server, node):
    if fault == "absent":
        node.kill()
    with server(timeout=1) as cache:
        cache.store(new_keys("a"))
        node.freeze() if fault == "frozen" else node.kill()

        assert cache.load(new_keys("a")) == 0
        cache.store(new_keys("b"))

        node.thaw() if fault == "frozen" else node.start()
        eventually(lambda: cache.store(new_keys("c")) or cache.load(new_keys("c")) == 4)
        assert cache.errors() == 0


def test_chunks_gone_just_before_their_load_are_a_miss(server, node, monkeypatch):
    get = Chunks.get
    monkeypatch.setattr(Chunks, "get", lambda *args: purge(node) or get(*args))
    with server() as cache:
        cache.store(new_keys("a"))
        assert node.counters()["dram_blocks"] == 8
        assert cache.load(new_keys("a")) == 0
        assert node.counters()["dram_blocks"] == 0


def test_an_error_ends_its_task_and_is_counted(server, monkeypatch):
    def fail(*_):
        raise ctxmem.UsageError("a mistake")

    monkeypatch.setattr(Chunks, "get", fail)
    with server() as cache:
        cache.store(new_keys("a"))
        assert cache.load(new_keys("a")) == 0
        assert cache.errors() == 1
