"""Names a live transformers model as an engine would name the checkpoint that it came from."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ctxmem.connectors.portable.model import Model, checkpoint_config, config_file, refuse
from ctxmem.connectors.weights import Source, model_id
from ctxmem.errors import UsageError

# Fields of a config that do not affect the KV, or that the namespace has in another place.
_IGNORED = {"_name_or_path", "dtype", "pad_token_id", "transformers_version", "use_cache"}


def describe(model: Any, weights_id: str | None) -> Model:
    """Raises UsageError if the model is no longer what its checkpoint says."""
    config = model.config
    if getattr(config, "kv_lora_rank", None):
        refuse("MLA in transformers")
    source = Source(model.name_or_path, getattr(config, "_commit_hash", None))
    folder = config_file(source).parent
    if weights_id is None:
        _compare_weights(model, folder)
    saved, live = type(config).from_pretrained(folder).to_dict(), config.to_dict()
    overrides = {k: v for k, v in live.items() if k not in _IGNORED and v != saved.get(k)}
    return Model(
        "transformers",
        weights_id or model_id(*source),
        str(model.dtype).removeprefix("torch."),
        checkpoint_config(source),
        layers=config.num_hidden_layers,
        kv_heads=getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
        settings={"overrides": overrides},
    )


def _compare_weights(model: Any, folder: Path) -> None:
    # A tied weight has several names, of which a checkpoint holds one.
    by_name = dict(model.named_parameters(remove_duplicate=False))
    unmatched = {id(weight): name for name, weight in by_name.items()}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as saved:
            for name in by_name.keys() & saved.keys():
                weight = by_name[name]
                if torch.equal(saved.get_tensor(name).to(weight), weight):
                    unmatched.pop(id(weight), None)
    if unmatched:
        raise UsageError(
            f"{next(iter(unmatched.values()))} is not as in the safetensors files of {folder}: "
            "name these weights with weights_id"
        )
