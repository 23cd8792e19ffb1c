"""Which kinds of cache each layer keeps."""

from ctxmem.workload.plan.config import ConfigFile
from ctxmem.workload.plan.model.caches import Kind

_KINDS_OF_LAYER = {
    "full_attention": [Kind.FULL],
    "attention": [Kind.FULL],
    "indexed_attention": [Kind.FULL],
    "deepseek_sparse_attention": [Kind.FULL],
    "qwen_sparse_attention": [Kind.FULL],
    "sliding_attention": [Kind.WINDOW],
    "chunked_attention": [Kind.WINDOW],
    "linear_attention": [Kind.STATE],
    "mamba": [Kind.STATE],
    "conv": [Kind.STATE],
    "hybrid": [Kind.FULL, Kind.STATE],
    "mlp": [],
    "moe": [],
}
_LAYER_OF_LETTER = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


def caching_layers(config: ConfigFile) -> list[tuple[int, Kind]]:
    """Returns each cache's layer and kind. Layers that read an earlier layer's KV have none."""
    types = _layer_types(config)
    if unknown := sorted(set(types) - set(_KINDS_OF_LAYER)):
        raise config.unmodelled("layer_types", repr(unknown[0]))
    own = types[: max(len(types) - config.fields.num_kv_shared_layers, 0)]
    if not (found := [(n, kind) for n, name in enumerate(own) for kind in _KINDS_OF_LAYER[name]]):
        raise config.error("layer_types", "no layer keeps a cache")
    return found


def _layer_types(config: ConfigFile) -> list[str]:
    fields = config.fields
    if fields.layer_types:
        if fields.num_hidden_layers not in (None, len(fields.layer_types)):
            cause = f"{len(fields.layer_types)} entries for {fields.num_hidden_layers} layers"
            raise config.error("layer_types", cause)
        return fields.layer_types
    if fields.hybrid_override_pattern:
        return [_LAYER_OF_LETTER.get(letter, letter) for letter in fields.hybrid_override_pattern]
    # Each of LongCat's layers attends twice.
    numbers = range(config.need("num_hidden_layers") * (2 if config.is_of("longcat_flash") else 1))
    if (attending := _attending_layers(config, numbers)) is not None:
        return ["attention" if number in attending else "linear_attention" for number in numbers]
    if fields.mamba_d_state:
        return ["hybrid" if fields.num_attention_heads else "mamba"] * len(numbers)
    sliding = _sliding_layers(config, numbers)
    return ["sliding_attention" if number in sliding else "attention" for number in numbers]


def _attending_layers(config: ConfigFile, numbers: range) -> set[int] | None:
    """Returns a hybrid model's attention layers, or None if its config does not list them."""
    fields = config.fields
    if period := fields.attn_layer_period:
        return set(numbers[fields.attn_layer_offset :: period])
    if interval := fields.full_attention_interval:
        return set(numbers[interval - 1 :: interval])
    if fields.attn_type_list is not None:
        return {number for number, full in enumerate(fields.attn_type_list) if full}
    if fields.linear_attn_config and fields.linear_attn_config.full_attn_layers:
        return {number - 1 for number in fields.linear_attn_config.full_attn_layers}
    # Falcon-H1 attends in every layer, and some of its files have an empty list.
    return set(fields.attn_layer_indices) if fields.attn_layer_indices else None


def _sliding_layers(config: ConfigFile, numbers: range) -> set[int]:
    fields = config.fields
    if not fields.use_sliding_window or (fields.sliding_window or 0) < 1:
        return set()
    if fields.hybrid_layer_pattern:
        return {number for number, slides in enumerate(fields.hybrid_layer_pattern) if slides}
    pattern = fields.sliding_window_pattern
    if isinstance(pattern, str) and pattern and set(pattern) <= set("LG"):
        return {number for number in numbers if pattern[number % len(pattern)] == "L"}
    if isinstance(pattern, int) and pattern > 0:
        return {number for number in numbers if (number + 1) % pattern}
    if pattern is not None:
        raise config.error("sliding_window_pattern", "expected a period, or letters as in LLLG")
    return set(numbers[fields.max_window_layers :])
