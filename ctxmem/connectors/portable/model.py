"""What a portable block's bytes depend on, in terms that all engines share."""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from ctxmem.connectors.layouts import described
from ctxmem.connectors.weights import Source
from ctxmem.errors import UsageError
from ctxmem.types.identity import Identity

# For these, the tests show that the engines cache the same values. With another model an engine may
# order a head's elements in its own way, so it shares blocks only with its own kind.
ALIKE_IN_ALL_ENGINES = {"cohere2", "deepseek_v3", "llama", "qwen2", "qwen3"}
# Blocks are cut so that each tensor-parallel size up to this one holds whole blocks.
_HEAD_GROUPS = 8
_HEAD_COUNTS = re.compile(r'(?:key_value_heads|kv_heads|attention_groups)\w*": (\d+|\[.*?\])')


@dataclass(frozen=True)
class Model:
    engine: str
    weights: str
    dtype: str
    config: Mapping[str, Any]  # the checkpoint's config.json
    layers: int
    kv_heads: int  # over all ranks; 1 for MLA
    # What the engine was told that changes the KV. Empty values stand for the defaults.
    settings: Mapping[str, object]

    def first_head(self, heads: int, rank: int, ranks: int) -> int:
        """Returns the first of the `heads` KV heads that a tensor-parallel rank holds."""
        if heads * ranks == self.kv_heads:
            return rank * heads
        # If the layers differ in their heads, one head a rank does not show that ranks share it.
        if heads == 1 and ranks % self.kv_heads == 0 and self._has_one_head_count():
            return rank // (ranks // self.kv_heads)
        raise UsageError(
            f"ctxmem's portable setting cannot place {heads} of {self.kv_heads} KV heads "
            f"on each of {ranks} ranks"
        )

    def _has_one_head_count(self) -> bool:
        configs = self.config, self.settings.get("overrides") or {}
        return len(set(_HEAD_COUNTS.findall(_text(configs)))) <= 1

    def head_group(self, head: int) -> int:
        return head * math.gcd(self.kv_heads, _HEAD_GROUPS) // self.kv_heads

    def layer_group(self, layer: int) -> int:
        """The layers are cut where vLLM cuts them for two pipeline stages."""
        return int(2 * layer >= self.layers)

    def identity(
        self,
        layers: Sequence[int],
        heads: Sequence[int],
        block_tokens: int,
        block_bytes: int,
        scales: Sequence[object],
    ) -> Identity:
        alike = self.config.get("model_type") in ALIKE_IN_ALL_ENGINES
        facts = {"engine": None if alike else self.engine, "config": self.config, **self.settings}
        facts["kv_scales"] = scales if any(scales) else None
        texts = {name: _text(value) for name, value in sorted(facts.items()) if value}
        listed = _digest(list(layers))[:8]
        return Identity(
            self.weights,
            self.dtype,
            block_tokens,
            block_bytes,
            layout=described(f"portable/1/{_digest(texts)}", texts),
            shard=f"heads={heads[0]}-{heads[-1]}/{self.kv_heads}",
            group=f"layers={layers[0]}-{layers[-1]}/{listed}",
        )


def refuse(what: str) -> NoReturn:
    raise UsageError(f"ctxmem's portable setting does not cover {what}")


def config_file(source: Source) -> Path:
    path = Path(source.model)
    if not path.exists():
        from huggingface_hub import try_to_load_from_cache

        revision = source.pinned_commit or source.revision
        for cache in {source.cache_dir, None}:
            found = try_to_load_from_cache(source.model, "config.json", cache, revision)
            if isinstance(found, str):
                return Path(found)
    if not (path / "config.json").is_file():
        raise UsageError(f"ctxmem's portable setting needs the config.json of {source.model}")
    return path / "config.json"


def checkpoint_config(source: Source) -> dict[str, Any]:
    """Reads the file itself, since each engine and release amends the config in its own way."""
    return dict(json.loads(config_file(source).read_bytes()))


def _text(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str).strip('"')


def _digest(value: object) -> str:
    return hashlib.sha256(_text(value).encode()).hexdigest()[:32]
