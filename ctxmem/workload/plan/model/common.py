"""Models of attention and recurrent layers, which are all but DeepSeek V4 and V4.1."""

from ctxmem.workload.plan.config import ConfigFile
from ctxmem.workload.plan.model import recurrent
from ctxmem.workload.plan.model.attention import attention, indexer
from ctxmem.workload.plan.model.blocks import blocks
from ctxmem.workload.plan.model.caches import Cache, Caches, Kind
from ctxmem.workload.plan.model.layers import caching_layers


def layered(config: ConfigFile, dtype: str, kv_dtype: str, tp: int) -> Caches:
    for name in ("compress_ratios", "compress_rates", "kv_source_layer_ids"):
        if getattr(config.fields, name):
            raise config.unmodelled(name)
    layers = caching_layers(config)
    attending = [(number, kind) for number, kind in layers if kind is not Kind.STATE]
    caches: list[Cache] = []
    parts, window = [], 0
    if attending:
        found, heads = zip(
            *(attention(config, *one, kv_dtype, tp) for one in attending), strict=True
        )
        caches += found
        parts.append(
            f"{len(found)} attention layers, {' or '.join(dict.fromkeys(heads))}, {kv_dtype}"
        )
    if sliding := sum(kind is Kind.WINDOW for _, kind in attending):
        window = _window(config)
        parts.append(f"{sliding} of them see {window:,} tokens")
    full = [number for number, kind in attending if kind is Kind.FULL]
    if indexers := [keys for number in full if (keys := indexer(config, number, tp))]:
        caches += indexers
        parts.append(f"{len(indexers)} sparse indexers")
    if count := len(layers) - len(attending):
        state, state_dtype = recurrent.state(config, dtype, tp)
        caches += [state] * count + recurrent.embedding_states(config, dtype, tp)
        parts.append(f"{count} recurrent layers, {state_dtype}")
    return Caches("; ".join(parts), caches, window, kv_dtype, *blocks(config, caches))


def _window(config: ConfigFile) -> int:
    if (window := config.need("sliding_window")) < 1:
        raise config.error("sliding_window", "some layers slide, so it must be positive")
    return window + config.is_of("cohere2")  # whose figure leaves out the token itself
