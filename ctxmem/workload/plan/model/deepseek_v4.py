"""DeepSeek V4 and V4.1, whose layers keep a short window and a compressed latent."""

from ctxmem.workload.plan.config import ConfigFile
from ctxmem.workload.plan.model.attention import scaled_fp8_bytes
from ctxmem.workload.plan.model.caches import KV_DTYPES, Cache, Caches, Kind

_V4_BLOCK_TOKENS, _V41_BLOCK_TOKENS = 256, 128
_WINDOW_BLOCK_TOKENS = 64
_FP8_LATENT_BYTES = 584  # 448 values in fp8, their scales, and 64 rotary ones in bfloat16
_SPARSE, _HEAVY = 4, 128
_RATIO_OF_LAYER = {
    "sliding_attention": 0,
    "compressed_sparse_attention": _SPARSE,
    "heavily_compressed_attention": _HEAVY,
}
# By the ratio: the tokens that a compressor looks back on, and those in one of its blocks.
_COMPRESSORS = {_SPARSE: (8, 4), _HEAVY: (128, 8)}


def v4_caches(config: ConfigFile, kv_dtype: str, tp: int) -> Caches:
    """The windows are stored only before each block's end, so they are spread over its tokens."""
    ratios, latent = _ratios(config, (0, _SPARSE, _HEAVY)), _latent_bytes(config, kv_dtype)
    if not 0 < (window := config.need("sliding_window")) <= _V4_BLOCK_TOKENS:
        raise config.unmodelled("sliding_window", "such a window")
    full: list[float] = []
    windows = [window * latent] * len(ratios)
    for ratio in filter(None, ratios):
        full.append(latent / ratio)
        width = config.need("head_dim")
        if ratio == _SPARSE:
            full.append(scaled_fp8_bytes(config.need("index_head_dim")) / ratio)
            width += config.need("index_head_dim")
        # A compressor keeps values and scores in float32, twice if its spans overlap.
        tokens, _ = _COMPRESSORS[ratio]
        windows.append(tokens * 2 * (tokens // ratio) * width * KV_DTYPES["float32"])
    layers = [Cache(Kind.FULL, size, tp, stored_once=True) for size in full]
    layers += [Cache(Kind.WINDOW, size / _V4_BLOCK_TOKENS, tp, True) for size in windows]
    if not full:
        raise config.unmodelled("compress_ratios", "a model with no compressed layer")
    # vLLM splits the windows into groups of about as many layers as one ratio has.
    groups = max(round(len(ratios) / max(map(ratios.count, _COMPRESSORS))), 1)
    blocks = 1 + groups * -(-window // _WINDOW_BLOCK_TOKENS)
    blocks += sum(back // block for ratio, (back, block) in _COMPRESSORS.items() if ratio in ratios)
    description = (
        f"{len(ratios)} attention layers, {len(ratios) - ratios.count(0)} with a compressed latent,"
        f" {kv_dtype}; windows and compressor states every {_V4_BLOCK_TOKENS} tokens"
    )
    return Caches(description, layers, _V4_BLOCK_TOKENS, kv_dtype, _V4_BLOCK_TOKENS, blocks)


def v41_caches(config: ConfigFile, kv_dtype: str, tp: int) -> Caches:
    """Most layers read an earlier one's latent, and vLLM computes the windows again after a hit."""
    fields, ratios, latent = (
        config.fields,
        _ratios(config, (0, 1, 2)),
        _latent_bytes(config, kv_dtype),
    )
    sources = [n for n, ratio in enumerate(ratios) if ratio and n in fields.kv_source_layer_ids]
    if not sources:
        raise config.error("kv_source_layer_ids", "it names no compressed layer")
    layers = [Cache(Kind.FULL, latent / ratios[number], tp) for number in sources]
    key = scaled_fp8_bytes(config.need("index_head_dim"))
    indexed = [number for number in sources if number in fields.index_source_layer_ids]
    layers += [Cache(Kind.FULL, key / ratios[number], tp, is_indexer=True) for number in indexed]
    description = f"{len(ratios)} attention layers that share {len(sources)} latents, {kv_dtype}"
    return Caches(description, layers, 0, kv_dtype, _V41_BLOCK_TOKENS, 1)


def _ratios(config: ConfigFile, allowed: tuple[int, ...]) -> list[int]:
    """Returns how many tokens share a latent in each layer, or 0 if it has only the window."""
    fields, count = config.fields, config.need("num_hidden_layers")
    if fields.compress_ratios is not None:
        name, ratios = "compress_ratios", fields.compress_ratios
    elif fields.layer_types:
        rates = _RATIO_OF_LAYER | fields.compress_rates
        name, ratios = "layer_types", [rates.get(layer, -1) for layer in fields.layer_types]
    else:
        raise config.error("compress_ratios", "missing")
    if len(ratios) < count:  # those beyond are a draft model's
        raise config.error(name, f"{len(ratios)} entries for {count} layers")
    if not set(ratios[:count]) <= set(allowed):
        raise config.unmodelled(name, "such a compression")
    return ratios[:count]


def _latent_bytes(config: ConfigFile, kv_dtype: str) -> int:
    value_bytes = KV_DTYPES[kv_dtype]
    return _FP8_LATENT_BYTES if value_bytes == 1 else config.need("head_dim") * value_bytes
