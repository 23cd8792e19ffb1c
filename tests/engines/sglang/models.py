"""Tiny models with random weights, one for each kind of cache."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 512

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
}
CONFIGS = {
    "mha": {"model_type": "llama"},
    "mla": {
        "model_type": "deepseek_v3",
        "first_k_dense_replace": 3,
        "moe_layer_freq": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 16,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 2.0,
            "original_max_position_embeddings": 512,
        },
    },
    "window": {
        "model_type": "cohere2",
        "sliding_window": 64,
        "layer_types": ["sliding_attention", "full_attention"],
        # Asks SGLang for a pool of its own for the sliding layers.
        "is_hybrid_swa": True,
        "hybrid_layer_pattern": [1, 0],
    },
    "recurrent": {
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention"],
        "block_auto_adjust_ff_dim": False,
    },
}
# Without a GPU's kernels, SGLang keeps recurrent states only with pages of one token.
FLAGS = {
    "mha": [],
    "mla": [],
    "window": [],
    "recurrent": ["--page-size", 1, "--max-mamba-cache-size", 32],
}


def save_model(folder, kind, seed=0):
    """Weights this large make attention sharp, so the greedy tokens depend on the whole prompt."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(**_COMMON | CONFIGS[kind])
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "embed" not in name:
            torch.nn.init.normal_(weight, std=2 / weight[0].numel() ** 0.5)
    model.save_pretrained(folder)
    return folder


def save_adapter(folder, seed):
    """A LoRA for the model "mha" that changes its keys and values."""
    torch.manual_seed(seed)
    hidden, rank, widths = _COMMON["hidden_size"], 4, {"q_proj": 128, "k_proj": 64, "v_proj": 64}
    weights = {}
    for layer in range(_COMMON["num_hidden_layers"]):
        for module, width in widths.items():
            name = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            weights[f"{name}.lora_A.weight"] = torch.randn(rank, hidden) / 4
            weights[f"{name}.lora_B.weight"] = torch.randn(width, rank) / 4
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(widths)}
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
