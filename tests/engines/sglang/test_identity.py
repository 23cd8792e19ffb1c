"""What must be equal for one backend to find another's pages."""

import dataclasses
import shutil

import pytest
import torch
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolName, PoolTransfer

import ctxmem
from tests.engines.sglang.backend import host_pool, page_hashes, slots

KEYS = page_hashes(1)
MLA = {"is_mla_model": True}


@pytest.fixture
def shares(backend):
    """`shares(a, b)`: whether a backend made with `b` finds what one made with `a` has stored."""

    def make(pool=None, **arguments):
        return backend(host_pool(**pool or {}), **arguments)

    def check(first, second):
        writer = make(**first)
        assert writer.batch_set_v1(KEYS, slots(writer.mem_pool_host, [0])) == [True]
        assert make(**first).exists(KEYS[0])
        return make(**second).exists(KEYS[0])

    return check


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "float16"},
        {"kv_cache_dtype": "fp8_e5m2"},
        {"quantization": "fp8"},
        {"json_model_override_args": '{"rope_theta": 5000}'},
        {"attention_backend": "triton"},
        {"mamba_ssm_dtype": "bfloat16"},
        {"speculative_algorithm": "EAGLE"},
        {"settings": {"weights_id": "step-8"}},
        {"pool": {"layout": "page_first_direct"}},
        {"pool": {"dtype": torch.float16}},
        {"pool": {"page_size": 32}},
        {"pool": {"head_num": 4, "head_dim": 8}},
        {"pool": {"start_layer": 3, "end_layer": 6}},
        {"ranks": {"tp_rank": 1}},
        {"ranks": {"tp_size": 4}},
        {"ranks": {"pp_rank": 1}},
        {"ranks": {"pp_size": 4}},
        {"ranks": {"attn_cp_rank": 1}},
        {"ranks": {"attn_cp_size": 2}},
    ],
    ids=str,
)
def test_a_change_that_shapes_the_bytes_misses(change, shares):
    assert not shares({}, change)


@pytest.mark.parametrize(
    "change",
    [
        {"ranks": {"dp_rank": 3}},
        {"ranks": {"model_name": "alias"}},
        {"port": 1, "random_seed": 2, "max_total_tokens": 3, "load_format": "safetensors"},
        {"pool": {"size": 1024}},
    ],
    ids=str,
)
def test_other_changes_hit(change, shares):
    assert shares({}, change)


def test_every_field_that_sglang_gives_a_backend_has_been_considered():
    counted = {"tp_rank", "tp_size", "pp_rank", "pp_size", "attn_cp_rank", "attn_cp_size"}
    from_the_pool = {"is_mla_model", "is_page_first_layout"}
    counted |= {"dcp_size", "dcp_rank", "logical_page_size"}
    harmless = {"dp_rank", "model_name", "enable_storage_metrics", "extra_config"}
    never_split = {"tp_lcm_size", "should_split_heads"}
    known = counted | from_the_pool | harmless | never_split
    assert {field.name for field in dataclasses.fields(HiCacheStorageConfig)} == known


def test_weights_count_by_their_contents_and_not_their_place(shares, model, tmp_path):
    assert shares({}, {"model_path": str(shutil.copytree(model(), tmp_path / model().name))})
    assert not shares({}, {"model_path": str(model(seed=1))})


@pytest.mark.parametrize("name", ["scales", "adapter", "draft"])
def test_a_file_rewritten_under_its_old_name_misses(name, backend, tmp_path):
    file, pool = tmp_path / "weights.safetensors", host_pool()
    adapter = LoRARef(LoRARef.deterministic_id("a", str(tmp_path)), "a", str(tmp_path))
    arguments = {
        "scales": {"quantization_param_path": str(file)},
        "adapter": {"lora_paths": [adapter]},
        "draft": {"speculative_draft_model_path": str(tmp_path)},
    }[name]
    file.write_bytes(b"old")
    backend(pool, **arguments).batch_set_v1(KEYS, slots(pool, [0]))
    assert backend(pool, **arguments).exists(KEYS[0])
    file.write_bytes(b"newer")
    assert not backend(pool, **arguments).exists(KEYS[0])


def test_mla_is_shared_by_the_ranks_and_its_recurrent_state_is_not(backend):
    latent, state = host_pool("mla"), host_pool("mamba")
    first, second = (backend(latent, ranks=MLA | {"tp_rank": rank}) for rank in (0, 1))
    transfers = [PoolTransfer(PoolName.MAMBA, slots(state, [0]), keys=KEYS)]
    for storage in (first, second):
        storage.register_mem_host_pool_v2(state, PoolName.MAMBA)
    first.batch_set_v1(KEYS, slots(latent, [0]))
    first.batch_set_v2(transfers)
    assert second.exists(KEYS[0])
    assert first.batch_exists_v2(KEYS, transfers).kv_hit_pages == 1
    assert second.batch_exists_v2(KEYS, transfers).kv_hit_pages == 0


@pytest.mark.parametrize(
    ("kind", "arguments", "cause"),
    [
        ("mha", {"load_format": "dummy"}, "weights_id"),
        ("mha", {"settings": {"adress": "kv1:7420"}}, "bad ctxmem setting"),
        ("mha", {"settings": {"interface_v1": 0}}, "interface_v1"),
        ("mha", {"ranks": MLA}, "stores only the first rank's"),
        ("mla", {"ranks": MLA | {"attn_cp_size": 2}}, "context-parallel"),
        ("mla", {"ranks": MLA | {"dcp_size": 2, "logical_page_size": 128}}, "dcp-size"),
    ],
)
def test_what_cannot_be_served_exactly_is_refused(kind, arguments, cause, backend):
    with pytest.raises(ctxmem.UsageError, match=cause):
        backend(host_pool(kind), **arguments)
