"""The cache of one attention layer, and of its sparse indexer."""

from ctxmem.workload.plan.config import ConfigFile
from ctxmem.workload.plan.model.caches import KV_DTYPES, Cache, Kind, heads_of_a_rank
from ctxmem.workload.plan.model.fields import LayerOverrides

_SCALE_BYTES, _VALUES_A_SCALE = 4, 128
_BFLOAT16 = KV_DTYPES["bfloat16"]


def scaled_fp8_bytes(values: int) -> int:
    return values + values // _VALUES_A_SCALE * _SCALE_BYTES


def head_dim(config: ConfigFile) -> int:
    if config.fields.head_dim:
        return config.fields.head_dim
    # Zamba attends to the hidden state and the embedding side by side.
    inputs = config.need("hidden_size") * (2 if config.is_of("zamba2") else 1)
    width, rest = divmod(inputs, config.need("num_attention_heads"))
    if rest:
        raise config.error("head_dim", "missing, and the heads do not divide hidden_size")
    return width


def attention(
    config: ConfigFile, number: int, kind: Kind, kv_dtype: str, tp: int
) -> tuple[Cache, str]:
    """Returns the layer's cache, and a description of its heads."""
    fields, value_bytes = config.fields, KV_DTYPES[kv_dtype]
    if (rank := fields.kv_lora_rank) and not config.is_of("minicpm3"):
        rope = config.need("qk_rope_head_dim")
        size = (rank + rope) * value_bytes
        if fields.index_head_dim and rope and value_bytes == 1:  # FlashMLA's sparse layout
            size = scaled_fp8_bytes(rank) + rope * _BFLOAT16
        return Cache(kind, size, tp, stored_once=True), f"an MLA latent of {rank + rope}"
    heads, key, value = _heads(config, number, kind)
    own = heads_of_a_rank(heads, tp, "KV heads")
    cache = Cache(kind, own * (key + value) * value_bytes, own * tp // heads)
    return cache, f"{heads} KV heads of {key}"


def _heads(config: ConfigFile, number: int, kind: Kind) -> tuple[int, int, int]:
    """Returns the layer's KV heads, and the sizes of their keys and values."""
    fields = config.fields
    if config.is_of("minicpm3"):  # vLLM expands its latent, and pads the values to the keys' size
        key = config.need("qk_nope_head_dim") + config.need("qk_rope_head_dim")
        return config.need("num_attention_heads"), key, key
    if fields.multi_query and not fields.new_decoder_architecture:
        heads = 1
    else:
        heads = fields.num_key_value_heads or config.need("num_attention_heads")
    key, value = head_dim(config), fields.v_head_dim
    if fields.per_layer_config is not None:
        own = fields.per_layer_config.get(number, LayerOverrides())
        heads, key = own.num_key_value_heads or heads, own.head_dim or key
    elif kind is Kind.WINDOW:
        heads, key = fields.swa_num_key_value_heads or heads, fields.swa_head_dim or key
        value = fields.swa_v_head_dim or value
    else:
        key = fields.global_head_dim or key
        if fields.attention_k_eq_v:  # vLLM still keeps both
            heads = fields.num_global_key_value_heads or heads
    return heads, key, value or key


def indexer(config: ConfigFile, number: int, tp: int) -> Cache | None:
    """Returns the keys by which a sparse layer chooses its tokens. Every rank has them all."""
    fields, size, stored_once = config.fields, 0.0, False
    if sparse := fields.sparse_attention_config:  # MiniMax M3
        if any(sparse.sparse_attention_freq[number : number + 1]):
            size = sparse.sparse_index_dim * _BFLOAT16
    elif fields.indexer_head_dim:  # Qwen
        size = fields.indexer_head_dim * _BFLOAT16 / fields.indexer_compress_ratio
    elif fields.index_head_dim and not _reuses_a_choice(config, number):  # DeepSeek and GLM
        if not fields.kv_lora_rank:
            raise config.unmodelled("index_head_dim", "such an indexer without MLA")
        size, stored_once = scaled_fp8_bytes(fields.index_head_dim) / fields.index_kpool, True
    return Cache(Kind.FULL, size, tp, stored_once, is_indexer=True) if size else None


def _reuses_a_choice(config: ConfigFile, number: int) -> bool:
    fields = config.fields
    if config.is_of("glm5_next"):
        return False
    if config.is_of("hy_v4") and fields.indexer_types:
        return "shared" in fields.indexer_types[number : number + 1]
    if fields.index_topk_pattern is not None:
        return "S" in fields.index_topk_pattern[number : number + 1]
    return max(number - fields.index_skip_topk_offset + 1, 0) % fields.index_topk_freq != 0
