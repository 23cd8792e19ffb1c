"""How many bytes of cache a model keeps, as vLLM allocates them on a Hopper GPU."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ctxmem.errors import UsageError
from ctxmem.workload.plan.config import ConfigFile
from ctxmem.workload.plan.model import common, deepseek_v4
from ctxmem.workload.plan.model.caches import DEFAULT_BLOCK_TOKENS, Caches, Kind

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Shape:
    """Bytes that ctxmem stores and loads, over all ranks."""

    description: str
    full_bytes: int  # per token, in the layers that attend to every token
    window_bytes: int = 0  # per token, in the layers that attend to the last `window_tokens`
    window_tokens: int = 0
    state_bytes: int = 0  # all recurrent layers' state, at one position
    kv_dtype: str = "bfloat16"
    warnings: tuple[str, ...] = ()
    block_tokens: int = DEFAULT_BLOCK_TOKENS  # vLLM's default block for this model
    stored_shards: int = 1  # how many of ctxmem's blocks one engine block of tokens becomes
    gpu_token_bytes: int = 0  # per token in the GPUs, replicas included; by default `token_bytes`

    def __post_init__(self) -> None:
        if not self.gpu_token_bytes:
            object.__setattr__(self, "gpu_token_bytes", self.token_bytes)

    @property
    def token_bytes(self) -> int:
        return self.full_bytes + self.window_bytes

    def stored_token_bytes(self, checkpoint_tokens: int) -> float:
        """Returns the bytes stored per token.

        Any prefix may be reused, so the sliding-window layers are stored for every token too.
        """
        return self.token_bytes + self.state_bytes / checkpoint_tokens

    def load_bytes(self, tokens: ArrayLike) -> Floats:
        """Returns the bytes that an engine loads to resume from prefixes of those lengths."""
        lengths = np.asarray(tokens, np.float64)
        window = self.window_bytes * np.minimum(lengths, self.window_tokens)
        loaded: Floats = self.full_bytes * lengths + window + self.state_bytes * (lengths > 0)
        return loaded

    def loaded_share(self, tokens: ArrayLike, checkpoint_tokens: int) -> Floats:
        """Returns the share of each prefix's stored bytes that a load needs."""
        stored = np.maximum(tokens, 1) * self.stored_token_bytes(checkpoint_tokens)
        share: Floats = self.load_bytes(tokens) / stored
        return share


def read_shape(model: str, kv_dtype: str | None, tp: int) -> Shape:
    """Sizes the cache of `model`: a config.json, its folder or a name on the Hugging Face hub.

    `kv_dtype`, for attention, defaults to the checkpoint's.
    """
    config = ConfigFile(model)
    if (heads := config.fields.num_attention_heads or tp) % tp:
        raise UsageError(f"--tp {tp} does not divide the model's {heads} attention heads")
    caches = _caches(config, kv_dtype, tp)

    def stored(kind: Kind) -> int:
        layers = [cache for cache in caches.layers if cache.kind is kind]
        return math.ceil(sum(cache.size * (1 if cache.stored_once else tp) for cache in layers))

    attending = [cache for cache in caches.layers if cache.kind is not Kind.STATE]
    stored_once = bool(attending) and all(cache.stored_once for cache in attending)
    return Shape(
        caches.description + (f"; {tp} ranks" if tp > 1 else ""),
        stored(Kind.FULL),
        stored(Kind.WINDOW),
        caches.window_tokens,
        stored(Kind.STATE),
        caches.kv_dtype,
        warnings=tuple(_warnings(config, caches, tp)),
        block_tokens=caches.block_tokens,
        stored_shards=caches.blocks * (1 if stored_once else tp),
        gpu_token_bytes=math.ceil(tp * sum(cache.size for cache in attending)),
    )


def _caches(config: ConfigFile, kv_dtype: str | None, tp: int) -> Caches:
    if config.is_of("deepseek_v4"):
        return deepseek_v4.v4_caches(config, kv_dtype or "fp8", tp)
    if config.is_of("deepseek_v41"):
        return deepseek_v4.v41_caches(config, kv_dtype or "fp8", tp)
    # Unless it is told otherwise, vLLM serves a float32 checkpoint in bfloat16.
    dtype = "float16" if config.dtype in ("float16", "torch.float16", "fp16") else "bfloat16"
    if config.family == "falcon":  # vLLM does not pass the cache's type on to its layers
        kv_dtype = dtype
    return common.layered(config, dtype, kv_dtype or config.declared_kv_dtype() or dtype, tp)


def _warnings(config: ConfigFile, caches: Caches, tp: int) -> Iterator[str]:
    if keys := ", ".join(f"{key!r:.60}" for key in config.unknown_keys):
        yield f"The sizes leave out {keys} of the config, which may change the cache."
    repeated = [cache for cache in caches.layers if not (cache.stored_once or cache.is_indexer)]
    copies = max((cache.copies for cache in repeated if cache.kind is not Kind.STATE), default=1)
    if copies > 1:
        yield f"With --tp {tp}, {copies} ranks hold the same KV, and each stores its own copy."
