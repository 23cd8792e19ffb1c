import json
import math

import pytest

import ctxmem
from ctxmem.workload.plan.shape import read_shape

GQA = {"num_hidden_layers": 12, "hidden_size": 1024, "num_attention_heads": 16}
GQA |= {"num_key_value_heads": 4}
LAYER = 2 * 4 * 64 * 2
V4 = {"model_type": "deepseek_v4", "head_dim": 512, "index_head_dim": 128, "sliding_window": 128}


def shape(tmp_path, config, kv_dtype=None, tp=1):
    (tmp_path / "config.json").write_text(json.dumps(config, indent=2))
    return read_shape(str(tmp_path), kv_dtype, tp)


@pytest.mark.parametrize(
    ("changes", "full", "window"),
    [
        ({}, 12 * LAYER, 0),
        ({"head_dim": None, "sliding_window": None, "unheard_of": [1]}, 12 * LAYER, 0),
        ({"head_dim": 128}, 24 * LAYER, 0),
        ({"num_key_value_heads": None}, 48 * LAYER, 0),
        ({"multi_query": True}, 3 * LAYER, 0),
        ({"torch_dtype": "float32"}, 12 * LAYER, 0),
        ({"attn_type_list": [1] * 12}, 12 * LAYER, 0),
        ({"sliding_window": 512}, 0, 12 * LAYER),
        ({"sliding_window": 512, "use_sliding_window": False}, 12 * LAYER, 0),
        ({"sliding_window": 512, "max_window_layers": 9}, 9 * LAYER, 3 * LAYER),
        ({"sliding_window": 512, "sliding_window_pattern": "LLLG"}, 3 * LAYER, 9 * LAYER),
        ({"sliding_window": 512, "model_type": "gemma3_text"}, 8 * LAYER, 40 * LAYER),
        ({"attention_chunk_size": 512, "model_type": "llama4_text"}, 3 * LAYER, 9 * LAYER),
        ({"num_kv_shared_layers": 5}, 7 * LAYER, 0),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 12 * 1152, 0),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}, 12 * 1284, 0),
    ],
    ids=str,
)
def test_bytes_a_token(tmp_path, changes, full, window):
    for config in (GQA | changes, {"vision_config": {"head_dim": 7}, "text_config": GQA | changes}):
        found = shape(tmp_path, config)
        assert (found.full_bytes, found.window_bytes) == (full, window)
        assert found.load_bytes(1000) == 1000 * full + 512 * window


TINY = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 4}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "dtype": "float32"}
TINY |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
FAMILIES = {
    "gemma2": {"sliding_window": 8},
    "deepseek_v3": {"num_key_value_heads": 4, "kv_lora_rank": 24, "first_k_dense_replace": 4},
    "qwen3_next": {"linear_value_head_dim": 12, "mlp_only_layers": [0, 1, 2, 3]},
    "jamba": {"attn_layer_offset": 2, "num_experts": 1, "use_mamba_kernels": False},
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_chunk_size": 8},
    "lfm2": {"full_attn_idxs": [2]},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_bytes_are_those_of_the_cache_that_transformers_builds(tmp_path, family):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **TINY | FAMILIES[family])
    config.save_pretrained(tmp_path)
    model, tokens = AutoModelForCausalLM.from_config(config).eval(), 21
    cache = model(torch.ones(1, tokens, dtype=torch.long), use_cache=True).past_key_values

    def tensors(name):
        held = [getattr(layer, name, None) for layer in cache.layers]
        held = [x for one in held for x in (one.values() if isinstance(one, dict) else [one])]
        return [x for x in held if x is not None and x.dim() > 1]

    # The model runs in float32 here, and vLLM would serve it in bfloat16.
    kv = [(x.shape[-2], 2 * x.numel() // x.shape[-2]) for x in tensors("keys") + tensors("values")]
    # Transformers also keeps a convolution's oldest input, which no later token reads.
    state = sum(2 * math.prod(x[..., 1:].shape) for x in tensors("conv_states"))
    state += sum(2 * x.numel() for x in tensors("recurrent_states"))
    found = read_shape(str(tmp_path), None, 1)
    assert found.full_bytes == sum(size for length, size in kv if length == tokens) > 0
    assert found.window_bytes == sum(size for length, size in kv if length < tokens)
    assert found.state_bytes == state


def test_a_hybrids_state_keeps_its_own_dtype(tmp_path):
    config = GQA | {"hybrid_override_pattern": "M-*ME", "num_hidden_layers": 5}
    config |= {"mamba_num_heads": 8, "mamba_head_dim": 4, "ssm_state_size": 16, "n_groups": 2}
    found = shape(tmp_path, config | {"conv_kernel": 4, "mamba_ssm_cache_dtype": "float32"}, "fp8")
    assert found.full_bytes == LAYER // 2
    assert found.state_bytes == 2 * ((32 + 2 * 2 * 16) * 3 * 2 + 32 * 16 * 4)
    assert found.stored_token_bytes(100) == LAYER // 2 + found.state_bytes / 100


@pytest.mark.parametrize(
    ("changes", "tp", "stored", "in_gpus", "shards"),
    [
        ({}, 4, 12 * LAYER, 12 * LAYER, 4),
        ({}, 16, 48 * LAYER, 48 * LAYER, 16),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 8, 12 * 1152, 8 * 12 * 1152, 1),
    ],
    ids=["split", "repeated heads", "latent"],
)
def test_tensor_parallel_ranks(tmp_path, changes, tp, stored, in_gpus, shards):
    found = shape(tmp_path, GQA | changes, tp=tp)
    assert (found.token_bytes, found.gpu_token_bytes) == (stored, in_gpus)
    assert found.stored_shards == shards
    assert ["4 ranks hold the same KV" in line for line in found.warnings] == [True] * (tp == 16)


@pytest.mark.parametrize(("tp", "message"), [(5, "24 attention heads"), (6, "4 KV heads")])
def test_ranks_that_cannot_share_the_heads_are_refused(tmp_path, tp, message):
    with pytest.raises(ctxmem.UsageError, match=f"--tp {tp} .* {message}"):
        shape(tmp_path, GQA | {"num_attention_heads": 24, "head_dim": 64}, tp=tp)


def test_a_key_that_may_change_the_cache_is_named(tmp_path):
    harmless = {"use_cache": True, "image_token_index": 7, "kv_sharing": None, "rope_theta": 1e6}
    assert not shape(tmp_path, GQA | harmless).warnings
    (warning,) = shape(tmp_path, GQA | harmless | {"kv_reuse": 2, "local_window": 64}).warnings
    assert "'kv_reuse', 'local_window' of the config" in warning


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "other.json"
    path.write_text("\n" + json.dumps(GQA, indent=4) + "\n\n", encoding, newline="\r\n")
    assert read_shape(str(path), None, 1) == shape(tmp_path, GQA)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": None}, "line 2: num_hidden_layers: missing"),
        ({"num_key_value_heads": "many"}, "line 5: num_key_value_heads: .*not 'many'"),
        ({"num_key_value_heads": 0}, "line 5: num_key_value_heads: "),
        ({"num_key_value_heads": True}, "line 5: num_key_value_heads: "),
        ({"hidden_size": 1000}, "head_dim: missing"),
        ({"layer_types": ["full_attention"]}, "line 6: layer_types: 1 entries for 12 layers"),
        ({"layer_types": ["novel"] * 12}, "line 6: layer_types: 'novel' is not modelled"),
        ({"layer_types": ["sliding_attention"] * 12}, "sliding_window: missing"),
        ({"layer_types": ["linear_attention"] * 12}, "recurrent layer is not modelled"),
        ({"compress_ratios": [4, 128]}, "line 6: compress_ratios: .*--token-bytes"),
        ({"index_head_dim": 128}, "line 6: index_head_dim: .*--token-bytes"),
        ({"model_type": "zamba"}, "line 6: model_type: .*--token-bytes"),
        ({"per_layer_config": {"3": {"sliding_window": 8}}}, "line 8: per_layer_config"),
        (V4 | {"compress_ratios": [4, 128]}, "compress_ratios: 2 entries for 12 layers"),
        (V4 | {"compress_ratios": [16] * 12}, "compress_ratios: .*--token-bytes"),
        (V4 | {"compress_ratios": [0] * 12}, "compress_ratios: .*--token-bytes"),
        (V4 | {"model_type": "deepseek_v41", "compress_ratios": [2] * 12}, "names no compressed"),
    ],
    ids=str,
)
def test_what_cannot_be_sized_is_refused(tmp_path, changes, message):
    with pytest.raises(ctxmem.UsageError, match=rf"config\.json, .*{message}"):
        shape(tmp_path, GQA | changes)
