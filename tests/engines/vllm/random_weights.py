"""Writes tiny models and adapters. Runs in the engine's environment."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

# Large weights make attention sharp, so that the greedy tokens depend on every block of context.
GAIN = 2.0


def save_model(_, folder, config, seed):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.float32)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "embed" in name:
                weight.normal_()
            elif weight.ndim > 1:
                weight.normal_(std=GAIN / weight.shape[-1] ** 0.5)
    model.save_pretrained(folder)


def save_lora(_, folder, model, seed, rank=8):
    """Changes the values that attention caches."""
    torch.manual_seed(seed)
    config = AutoConfig.from_pretrained(model)
    shapes = {
        "A": (rank, config.hidden_size),
        "B": (config.num_key_value_heads * config.head_dim, rank),
    }
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{half}.weight": (
            torch.randn(shape) * GAIN / shape[-1] ** 0.5
        )
        for layer in range(config.num_hidden_layers)
        for half, shape in shapes.items()
    }
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["v_proj"]}
    save_file(weights, Path(folder, "adapter_model.safetensors"))
    Path(folder, "adapter_config.json").write_text(json.dumps(settings))
