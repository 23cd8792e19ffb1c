"""How vLLM puts a model's layers into groups with pages of one size. Each group has its blocks."""

import math
from collections import Counter

from ctxmem.workload.plan.config import ConfigFile
from ctxmem.workload.plan.model.caches import DEFAULT_BLOCK_TOKENS, Cache, Kind


def blocks(config: ConfigFile, layers: list[Cache]) -> tuple[int, int]:
    """Returns the tokens between two places where a hit can end, and a rank's blocks for them.

    Recurrent states are stored far less often, so they count only if there is nothing else.
    """
    counts = Counter(cache.kind for cache in layers if not cache.is_indexer)
    sizes = {
        kind: max(cache.size for cache in layers if cache.kind is kind and not cache.is_indexer)
        for kind in counts
    }
    tokens, state = _kernel_tokens(config, hybrid=Kind.STATE in counts), sizes.pop(Kind.STATE, 0)
    if not sizes:
        return tokens, 1
    widest = max(sizes.values())
    tokens *= max(math.ceil(state / (tokens * widest)), 1)  # a page must hold a state
    # A narrower layer fills the page with more tokens if it can, and is padded otherwise.
    spans = {kind: 1 if widest % size else int(widest / size) for kind, size in sizes.items()}
    span = math.lcm(*spans.values())
    fewest, most = min(counts.values()), max(counts.values())
    group = most if most < 1.5 * fewest else fewest
    return tokens * span, sum(math.ceil(counts[k] / group) * span // spans[k] for k in sizes)


def _kernel_tokens(config: ConfigFile, hybrid: bool) -> int:
    fields = config.fields
    if fields.sparse_attention_config or (hybrid and fields.kv_lora_rank):
        return 128
    return 64 if fields.index_head_dim else DEFAULT_BLOCK_TOKENS
