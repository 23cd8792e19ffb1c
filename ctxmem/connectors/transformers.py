"""Save a Hugging Face model's KV cache on a node, and restore it in any process."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import Cache, DynamicCache, DynamicLayer, PreTrainedModel

import ctxmem
from ctxmem.addresses import DEFAULT_ADDRESS
from ctxmem.client.memory import MAX_PARTS
from ctxmem.connectors.meter import export
from ctxmem.connectors.portable.checkpoint import describe
from ctxmem.connectors.portable.model import Model, refuse
from ctxmem.connectors.portable.pieces import Layer, Pieces
from ctxmem.types.arguments import Keys
from ctxmem.types.keys import salt_digest
from ctxmem.types.portable_keys import PortableChain

__all__ = ["PrefixCache"]

TokenIds = torch.Tensor | NDArray[np.integer[Any]] | Sequence[int]

_PROBE_TOKENS = 2
_WEIGHT_SAMPLES = 16
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")


class PrefixCache:
    """The KV cache of one model's prompts, kept on a node.

    `node` is either an address, where the node need not be up yet, or a client, which the caller
    remains responsible for closing. Every call inspects the model afresh, so weights and adapters
    may change between calls. With `portable`, blocks are shared with other engines for as long as
    the model stays as it is now. `weights_id` then stands for its weights. `packed` is for a
    client that this object makes; one that is given has its own setting.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        node: str | ctxmem.Client = DEFAULT_ADDRESS,
        *,
        block_tokens: int = 64,
        portable: bool = False,
        weights_id: str | None = None,
        packed: bool = False,
    ) -> None:
        if block_tokens < 1:
            raise ctxmem.UsageError(f"block_tokens must be positive, not {block_tokens}")
        self._model = model
        self._block_tokens = block_tokens
        self._weights = _WeightDigest()
        self._layout: tuple[str, list[_Spec]] | None = None
        # Hash the weights and check the model now, so that the first request neither waits for the
        # hash nor fails on an unsupported model.
        state = self._weights.of(model), self._describe()[0]
        if weights_id is not None and not portable:
            raise ctxmem.UsageError("weights_id names the weights of portable blocks only")
        if portable and torch.is_autocast_enabled(model.device.type):
            refuse("autocast")
        self._portable = {state: describe(model, weights_id)} if portable else {}
        self._owns_client = isinstance(node, str)
        if isinstance(node, str):
            node = export(ctxmem.connect(node, required=False, packed=packed))
        elif packed and not node._packed:
            raise ctxmem.UsageError("give packed=True to ctxmem.connect, which made that client")
        self.client = node

    def restore(self, token_ids: TokenIds, *, salt: str = "") -> DynamicCache:
        """Returns a cache that holds the longest stored prefix, and is empty after a miss."""
        store, specs = self._store()
        # The model needs at least one token to compute, or it has no logits to sample from.
        keys = store.keys(_one_sequence(token_ids)[:-1], salt)
        cache = DynamicCache(config=self._model.config)
        found = store.lookup(keys)
        if not found:
            return cache
        direct = _can_address_heads(specs)
        blocks = [spec.empty_blocks(found, self._block_tokens, direct) for spec in specs]
        good = _leading(store.get(keys[:found], blocks))
        if not good:
            return cache
        tensors = [
            tensor[:, :good].to(spec.device).flatten(1, 2).unsqueeze(0)
            for tensor, spec in zip(blocks, specs, strict=True)
        ]
        for layer, key, value in zip(_layers(cache), tensors[::2], tensors[1::2], strict=True):
            # Layer.update() would copy the tensors.
            layer.lazy_initialization(key, value)
            layer.keys, layer.values = key, value
        return cache

    def save(
        self,
        token_ids: TokenIds,
        cache: Cache,
        *,
        salt: str = "",
        session: str | None = None,
        ttl: float | None = None,
    ) -> int:
        """Stores the whole blocks that the tokens and the cache both cover.

        Returns how many leading tokens are now stored.
        """
        store, specs = self._store()
        tokens, tensors = _one_sequence(token_ids), _tensors(cache)
        if not tensors:
            return 0
        if [_Spec.of(tensor).shape for tensor in tensors] != [spec.shape for spec in specs]:
            raise ctxmem.UsageError("this cache's shapes or dtypes are not this model's")
        size = self._block_tokens
        keys = store.keys(tokens[: min(tensor.shape[2] for tensor in tensors)], salt)
        # With a session or a ttl, put every block, so that those already stored get them too.
        start = store.lookup(keys) if session is None and ttl is None else 0
        if start == len(keys):
            return start * size
        span = slice(start * size, len(keys) * size)
        blocks = [torch.unflatten(tensor[0, :, span], 1, (-1, size)) for tensor in tensors]
        result = store.put(
            keys[start:],
            blocks,
            parent=keys[start - 1] if start else None,
            salt=salt,
            session=session,
            ttl=ttl,
        )
        return (start + _leading(result)) * size

    def close(self) -> None:
        if self._owns_client:
            self.client.close()

    def __enter__(self) -> PrefixCache:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _describe(self) -> tuple[str, list[_Spec]]:
        """Returns a digest of the model's settings, and the cache layout that they lead to."""
        _check_model(self._model)
        settings = _digest(_settings(self._model))
        layout = self._layout
        if layout is None or layout[0] != settings:
            layout = self._layout = settings, _probe(self._model)
        return layout

    def _store(self) -> tuple[_OwnBlocks | _PortableBlocks, list[_Spec]]:
        (settings, specs), weights = self._describe(), self._weights.of(self._model)
        if model := self._portable.get((weights, settings)):
            return _PortableBlocks(self.client, model, specs, self._block_tokens), specs
        name = self._model.name_or_path or self._model.config.model_type
        if Path(name).is_dir():
            name = Path(name).resolve().name  # Hosts mount one folder in different places.
        namespace = self.client.namespace(
            model=f"{name}@{weights}",
            dtype=str(specs[0].dtype).removeprefix("torch."),
            block_tokens=self._block_tokens,
            block_bytes=self._block_tokens * sum(spec.token_bytes for spec in specs),
            layout=f"transformers/layer,kv,head,token,dim/{settings}",
        )
        return _OwnBlocks(namespace, _can_address_heads(specs)), specs


class _OwnBlocks:
    """Its calls take each layer's keys and values in turn, as (head, block, token, dim)."""

    def __init__(self, namespace: ctxmem.Namespace, direct: bool) -> None:
        self._namespace, self._direct = namespace, direct
        self.keys, self.lookup = namespace.keys, namespace.lookup

    def get(self, keys: Keys, blocks: list[torch.Tensor]) -> ctxmem.Result:
        return self._namespace.get(keys, _pages(blocks, self._direct))

    def put(self, keys: Keys, blocks: list[torch.Tensor], **options: Any) -> ctxmem.Result:
        direct = self._direct and all(t.is_cpu and t[0, 0].is_contiguous() for t in blocks)
        return self._namespace.put(keys, _pages(blocks, direct), **options)


class _PortableBlocks:
    """The same calls, for portable blocks."""

    def __init__(
        self, client: ctxmem.Client, model: Model, specs: list[_Spec], tokens: int
    ) -> None:
        self._client, self._model, self._specs, self._tokens = client, model, specs, tokens

    def keys(self, token_ids: TokenIds, salt: str) -> Keys:
        salt_digest(salt)  # this refuses a salt that is not text
        return PortableChain(self._tokens, salt).extend(token_ids)

    def lookup(self, keys: Keys) -> int:
        blocks = [spec.empty_blocks(1, self._tokens, True) for spec in self._specs]
        return self._pieces(blocks).lookup(keys)

    def get(self, keys: Keys, blocks: list[torch.Tensor]) -> ctxmem.Result:
        return self._pieces(blocks).submit_get(keys, np.arange(len(keys))).result()

    def put(self, keys: Keys, blocks: list[torch.Tensor], **options: Any) -> ctxmem.Result:
        on_host = [t if t.is_cpu and t.stride(3) == 1 else t.contiguous().cpu() for t in blocks]
        return self._pieces(on_host).submit_put(keys, np.arange(len(keys)), **options).result()

    def _pieces(self, blocks: list[torch.Tensor]) -> Pieces:
        views = [tensor.transpose(0, 1) for tensor in blocks]
        layers = [
            Layer(n, pair) for n, pair in enumerate(zip(views[::2], views[1::2], strict=True))
        ]
        first_head = self._model.first_head(self._specs[0].heads, rank=0, ranks=1)
        return Pieces(self._client, self._model, layers, first_head)


@dataclass(frozen=True)
class _Spec:
    """One layer's keys or values."""

    heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Spec:
        return cls(tensor.shape[1], tensor.shape[3], tensor.dtype, tensor.device)

    @property
    def shape(self) -> tuple[int, int, torch.dtype]:
        return self.heads, self.head_dim, self.dtype

    @property
    def token_bytes(self) -> int:
        return self.heads * self.head_dim * self.dtype.itemsize

    def empty_blocks(self, count: int, tokens: int, direct: bool) -> torch.Tensor:
        """Returns a (head, block, token, dim) tensor that `_pages` takes without a copy."""
        outer = (self.heads, count) if direct else (count, self.heads)
        tensor = torch.empty(*outer, tokens, self.head_dim, dtype=self.dtype, device="cpu")
        return tensor if direct else tensor.transpose(0, 1)


def _can_address_heads(specs: list[_Spec]) -> bool:
    return sum(spec.heads for spec in specs) <= MAX_PARTS


def _pages(blocks: list[torch.Tensor], direct: bool) -> ctxmem.Pages:
    """Maps (head, block, token, dim) tensors to stored blocks. Both ways give the same bytes.

    The direct way makes each head a part, and copies nothing. Tensors on a GPU, and models with
    more heads than a block may have parts, take one copy in host memory instead.
    """
    if direct:
        return ctxmem.Pages([head for tensor in blocks for head in tensor])
    return ctxmem.Pages([tensor.transpose(0, 1).contiguous().cpu() for tensor in blocks])


def _leading(result: ctxmem.Result) -> int:
    return int(np.logical_and.accumulate(result.ok).sum())


def _one_sequence(token_ids: TokenIds) -> NDArray[np.integer[Any]]:
    tokens = np.asarray(token_ids.cpu() if isinstance(token_ids, torch.Tensor) else token_ids)
    if tokens.ndim != 1 and tokens.shape[:-1] != (1,):
        raise ctxmem.UsageError(f"expected a batch of one sequence, not shape {tokens.shape}")
    return tokens.reshape(-1) if tokens.size else np.empty(0, np.int64)


def _layers(cache: object) -> list[DynamicLayer]:
    # Exact types, since subclasses keep state beside the keys and values, or drop old tokens.
    if type(cache) is not DynamicCache:
        raise ctxmem.UsageError(f"cannot restore a {type(cache).__name__}, only a DynamicCache")
    layers = [layer for layer in cache.layers if type(layer) is DynamicLayer]
    if len(layers) != len(cache.layers):
        kinds = {type(layer).__name__ for layer in cache.layers} - {"DynamicLayer"}
        raise ctxmem.UsageError(
            f"cannot restore {', '.join(sorted(kinds))} exactly, only full-attention layers"
        )
    return layers


def _tensors(cache: object) -> list[torch.Tensor]:
    """Returns each layer's keys and values in turn, as (1, head, token, dim)."""
    held = chain.from_iterable((layer.keys, layer.values) for layer in _layers(cache))
    tensors = [tensor.detach() for tensor in held if tensor is not None and tensor.numel()]
    for tensor in tensors:
        if tensor.ndim != 4 or len(tensor) != 1:
            raise ctxmem.UsageError(
                f"expected the cache of a batch of one sequence, not shape {tuple(tensor.shape)}"
            )
    return tensors


def _probe(model: PreTrainedModel) -> list[_Spec]:
    """Runs the model to see what it caches, which its config does not reliably tell."""
    layers = _layers(DynamicCache(config=model.config))
    tokens = torch.zeros(1, _PROBE_TOKENS, dtype=torch.long, device=model.device)
    with torch.no_grad():
        output = model(input_ids=tokens, use_cache=True, return_dict=True)
    # The field's name depends on the release of transformers.
    cache = next((field for field in output.values() if isinstance(field, Cache)), None)
    tensors = [] if cache is None else _tensors(cache)
    if len(tensors) != 2 * len(layers) or any(t.shape[2] != _PROBE_TOKENS for t in tensors):
        raise ctxmem.UsageError("this model does not cache one key and value per token and layer")
    return [_Spec.of(tensor) for tensor in tensors]


def _check_model(model: PreTrainedModel) -> None:
    """Refuses models whose KV for a prefix depends on more than that prefix's token ids."""
    config = model.config
    if model.training:
        raise ctxmem.UsageError("dropout makes the KV random: call model.eval() first")
    if (
        config.is_encoder_decoder
        or config.get_text_config(decoder=True) is not config
        or not getattr(config, "is_causal", True)
    ):
        raise ctxmem.UsageError("only causal, decoder-only text models are supported")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):  # They may be given per layer type.
        kind = parameters.get("rope_type", "") if isinstance(parameters, dict) else ""
        if "dynamic" in kind or kind == "longrope":
            raise ctxmem.UsageError(
                f"{kind} RoPE makes a prefix's KV depend on the prompt's length"
            )
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            raise ctxmem.UsageError("prompt-learning adapters and activated LoRA are not supported")


def _settings(model: PreTrainedModel) -> dict[str, object]:
    """Returns what changes the KV bytes, apart from the weights."""
    config = json.loads(model.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    device = model.device.type
    return {
        "config": config,
        "attention": model.config._attn_implementation,
        "dtype": str(model.dtype),
        "device": device,
        "autocast": torch.is_autocast_enabled(device) and str(torch.get_autocast_dtype(device)),
        "adapters": {
            name: [getattr(module, field, None) for field in _ADAPTER_STATE]
            for name, module in model.named_modules()
            if hasattr(type(module), "adapter_layer_names")
        },
    }


class _WeightDigest:
    """Identifies weights by their contents, since a loaded model does not know its revision."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], str] = {}

    def of(self, model: PreTrainedModel) -> str:
        """Hashes only the tensors that have changed since the last call."""
        named = chain(model.named_parameters(), model.named_buffers())
        tensors = {self._stamp(name, tensor): tensor for name, tensor in named}
        known = {stamp: digest for stamp, digest in self._known.items() if stamp in tensors}
        if changed := [stamp for stamp in tensors if stamp not in known]:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                digests = pool.map(self._hash, (tensors[stamp] for stamp in changed))
                known.update(zip(changed, digests, strict=True))
        self._known = known
        return _digest({str(stamp[0]): digest for stamp, digest in known.items()})

    @staticmethod
    def _stamp(name: str, tensor: torch.Tensor) -> tuple[object, ...]:
        if tensor.is_meta or type(tensor.data) is not torch.Tensor:
            raise ctxmem.UsageError(f"cannot read {name}: it is offloaded, sharded or packed")
        version = 0 if tensor.is_inference() else tensor._version
        # Sample the values too: writes through .data, such as a LoRA merge, do not bump the
        # version.
        sample = tensor.detach().reshape(-1)[:: tensor.numel() // _WEIGHT_SAMPLES + 1]
        return name, tensor.data_ptr(), tensor.dtype, version, _bytes(sample).tobytes()

    @staticmethod
    def _hash(tensor: torch.Tensor) -> str:
        contents = hashlib.sha256(_bytes(tensor).data).hexdigest()
        return f"{tensor.dtype}{tuple(tensor.shape)}{contents}"


def _bytes(tensor: torch.Tensor) -> NDArray[np.uint8]:
    flat = tensor.detach().reshape(-1).contiguous().cpu()
    # A tensor of one element counts as contiguous whatever its stride, which view() rejects.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()


def _digest(record: object) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True, default=str).encode()).hexdigest()[:32]
