"""Real KV blocks, since random bytes say nothing about compression ratio or speed."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Layout = Literal["transformers", "vllm"]
Dtype = Literal["bfloat16", "float16"]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 2048
BLOCK_TOKENS = 64
BLOCK_BYTES = 1_474_560

_ROOT = Path(__file__).resolve().parent.parent
# From (block, layer, kv, head, token, dim). vLLM keeps a token's key beside its value.
_AXES = {"transformers": (0, 1, 2, 3, 4, 5), "vllm": (0, 1, 3, 4, 2, 5)}


def real_kv(layout: Layout = "transformers", dtype: Dtype = "bfloat16") -> NDArray[np.uint8]:
    """The model's KV over this project's source, of shape (32, BLOCK_BYTES).

    The first call runs the model; later ones read build/ and do not import torch.
    """
    cached = _ROOT / "build" / f"kv-{dtype}.npy"
    if not cached.exists():
        cached.parent.mkdir(exist_ok=True)
        partial = cached.with_suffix(f".{os.getpid()}.npy")
        np.save(partial, _prefill(dtype))
        partial.replace(cached)
    values: NDArray[np.int16] = np.load(cached)
    ordered = np.ascontiguousarray(values.transpose(_AXES[layout]))
    return ordered.view(np.uint8).reshape(TOKENS // BLOCK_TOKENS, BLOCK_BYTES)


def _prefill(dtype: Dtype) -> NDArray[np.int16]:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import torch
    from transformers import AutoModel, AutoTokenizer

    text = "".join(path.read_text() for path in sorted(_ROOT.glob("ctxmem/client/*.py")))
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(text, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    model: Any = AutoModel.from_pretrained(MODEL, dtype=dtype)
    with torch.no_grad():
        output = model(input_ids=tokens, use_cache=True)
    cache = next(field for field in output.values() if hasattr(field, "layers"))
    kv = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])
    return torch.unflatten(kv, 3, (-1, BLOCK_TOKENS)).movedim(3, 0).view(torch.int16).numpy()
