"""A request's block keys, which do not depend on vLLM's block hashes, hash function or seed."""

import hashlib
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ctxmem
from ctxmem.connectors.loading import Versions, verified_id, versions_of
from ctxmem.connectors.weights import Source, content_digest, model_id
from ctxmem.types.arguments import KEY_BYTES, Keys
from ctxmem.types.portable_keys import PortableChain


def adapter_source(lora_request: Any) -> Source:
    return Source(os.path.expanduser(lora_request.lora_path))  # noqa: PTH111  it may be a hub name


def adapter_id(lora_request: Any, before: Versions | None = None) -> str:
    """Identifies a LoRA adapter by the contents of its files, not by its name or path.

    Raises ChangedError if the files have changed since `before` was taken.
    """
    source = adapter_source(lora_request)
    contents = verified_id(source, versions_of(source) if before is None else before, _contents)
    return f"{contents}/3d" if lora_request.is_3d_lora_weight else contents


def _contents(source: Source) -> str:
    path = Path(source.model)
    return content_digest(path) if path.exists() else model_id(source.model)


def media_is_hashed(config: Any) -> bool:
    """Returns whether vLLM identifies media items by their contents.

    With both of its caches off it numbers them instead, and different engines' numbers collide.
    """
    media = config.model_config.multimodal_config
    return bool(
        media is None or media.mm_processor_cache_gb or config.cache_config.enable_prefix_caching
    )


class Chain:
    """The keys of one request at one block size. Each block is hashed once.

    `variant` stands for whatever else shapes all of the request's KV, such as its adapter.
    A draft model's KV also depends on the `lookahead` tokens that follow a block.
    """

    def __init__(
        self,
        cache: ctxmem.Namespace,
        request: Any,
        variant: str = "",
        lookahead: int = 0,
        portable: bool = False,
    ) -> None:
        self._salt = request.cache_salt or ""
        self._portable = PortableChain(cache.block_tokens, self._salt) if portable else None
        self._cache, self._request = cache, request
        self._variant, self._lookahead = variant, lookahead
        self._keys: Keys = np.empty((0, KEY_BYTES), np.uint8)

    def keys(self, blocks: int) -> Keys:
        """Returns the first `blocks` keys. Those blocks' tokens and lookahead must be known."""
        known, size = len(self._keys), self._cache.block_tokens
        if blocks > known:
            tokens = self._request.all_token_ids[known * size : blocks * size]
            parent, extra = self._keys[-1] if known else None, self._extra(known, blocks)
            if self._portable:
                more = self._portable.extend(tokens, extra)
            else:
                more = self._cache.keys(tokens, self._salt, parent, extra)
            self._keys = np.concatenate([self._keys, more])
        return self._keys[:blocks]

    def _extra(self, first: int, stop: int) -> dict[int, str]:
        request, size, ahead = self._request, self._cache.block_tokens, self._lookahead
        facts: dict[int, list[object]] = defaultdict(list)
        if self._variant and first == 0:
            facts[0].append(("variant", self._variant))
        for item in request.mm_features:
            # Later blocks inherit the item through the chain.
            place = item.mm_position
            if first <= (block := max(0, place.offset - ahead) // size) < stop:
                facts[block].append(("media", item.identifier, place.offset, place.length))
        if request.prompt_embeds is not None:
            for block in range(first, min(stop, -(-len(request.prompt_embeds) // size))):
                rows = slice(block * size, (block + 1) * size + ahead)
                facts[block].append(("embeds", _embeds_digest(request, rows)))
        if ahead:
            for block in range(first, stop):
                end = (block + 1) * size
                facts[block].append(("next", request.all_token_ids[end : end + ahead]))
        return {block - first: repr(fact) for block, fact in facts.items()}


def _embeds_digest(request: Any, rows: slice) -> str:
    embeds = request.prompt_embeds[rows].detach().cpu().contiguous()
    digest = hashlib.sha256(f"{embeds.dtype}{tuple(embeds.shape)}".encode())
    digest.update(embeds.view(torch.uint8).numpy().data)
    if request.prompt_is_token_ids is not None:
        digest.update(bytes(request.prompt_is_token_ids[rows]))
    return digest.hexdigest()
