"""How many bytes of cache a model keeps, over all its shards."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ctxmem.workload.plan.config import ConfigFile

_VALUE_BYTES = {"float32": 4, "fp32": 4, "bfloat16": 2, "bf16": 2, "float16": 2, "fp16": 2}
KV_DTYPES = _VALUE_BYTES | {"fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1, "int8": 1}

FULL, WINDOW, STATE = "full", "window", "recurrent"
_CACHES_OF_LAYER = {
    "full_attention": [FULL],
    "attention": [FULL],
    "indexed_attention": [FULL],
    "deepseek_sparse_attention": [FULL],
    "sliding_attention": [WINDOW],
    "chunked_attention": [WINDOW],
    "linear_attention": [STATE],
    "mamba": [STATE],
    "conv": [STATE],
    "hybrid": [FULL, STATE],
    "mlp": [],
    "moe": [],
}
_LAYER_OF_LETTER = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_INDEXER_SCALE_BYTES = 4  # a sparse-attention indexer keeps an fp8 key and its scale


@dataclass(frozen=True)
class Shape:
    description: str
    full_bytes: int  # per token, in the layers that attend to every token
    window_bytes: int = 0  # per token, in the layers that attend to the last `window_tokens`
    window_tokens: int = 0
    state_bytes: int = 0  # all recurrent layers' state, at one position
    kv_dtype: str = "bfloat16"
    warnings: tuple[str, ...] = ()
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

    def load_bytes(self, tokens: int) -> int:
        """Returns the bytes that an engine loads to resume from a prefix of that length."""
        window = self.window_bytes * min(tokens, self.window_tokens)
        return self.full_bytes * tokens + window + self.state_bytes


def read_shape(model: str, kv_dtype: str | None, tp: int) -> Shape:
    """Sizes the cache of `model`: a config.json, its folder or a name on the Hugging Face hub."""
    return shape_of(ConfigFile(Path(model)), kv_dtype)


def shape_of(config: ConfigFile, kv_dtype: str | None) -> Shape:
    """Works out a model's cache sizes. `kv_dtype`, for attention, defaults to the checkpoint's."""
    fields = config.fields
    model_dtype = (config.dtype or "bfloat16").removeprefix("torch.")
    model_dtype = model_dtype if model_dtype in _VALUE_BYTES else "bfloat16"
    kv_dtype = kv_dtype or config.declared_kv_dtype() or model_dtype
    types = _layer_types(config)
    if unknown := sorted(set(types) - set(_CACHES_OF_LAYER)):
        raise config.error("layer_types", f"{unknown[0]!r} is not modelled; give --token-bytes")
    caching = types[: max(len(types) - fields.num_kv_shared_layers, 0)]
    layers = Counter(cache for name in caching for cache in _CACHES_OF_LAYER[name])
    if not layers:
        raise config.error("layer_types", "no layer keeps a cache")

    layer_bytes, parts = 0, []
    if layers[FULL] or layers[WINDOW]:
        layer_bytes, heads = _attention(config, KV_DTYPES[kv_dtype])
        parts.append(f"{layers[FULL] + layers[WINDOW]} attention layers, {heads}, {kv_dtype}")
    window = 0
    if layers[WINDOW]:
        if (window := config.need("sliding_window")) < 1:
            raise config.error("sliding_window", "some layers slide, so it must be positive")
        parts.append(f"{layers[WINDOW]} of them see {window:,} tokens")
    state = 0
    if layers[STATE]:
        convolution, recurrence = _state_values(config)
        state_dtype = fields.state_dtype if fields.state_dtype in _VALUE_BYTES else model_dtype
        state = convolution * _VALUE_BYTES[model_dtype] + recurrence * _VALUE_BYTES[state_dtype]
        parts.append(f"{layers[STATE]} recurrent layers, {state_dtype}")
    return Shape(
        "; ".join(parts),
        layers[FULL] * layer_bytes,
        layers[WINDOW] * layer_bytes,
        window,
        layers[STATE] * state,
        kv_dtype,
    )


def _layer_types(config: ConfigFile) -> list[str]:
    fields = config.fields
    if fields.layer_types:
        if fields.num_hidden_layers not in (None, len(fields.layer_types)):
            cause = f"{len(fields.layer_types)} entries for {fields.num_hidden_layers} layers"
            raise config.error("layer_types", cause)
        return fields.layer_types
    if fields.hybrid_override_pattern:
        return [_LAYER_OF_LETTER.get(letter, letter) for letter in fields.hybrid_override_pattern]
    numbers = range(config.need("num_hidden_layers"))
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
    if fields.linear_attn_config:
        return {number - 1 for number in fields.linear_attn_config.full_attn_layers}
    # Falcon-H1 attends in every layer, and some of its files have an empty list.
    return set(fields.attn_layer_indices) if fields.attn_layer_indices else None


def _sliding_layers(config: ConfigFile, numbers: range) -> set[int]:
    fields = config.fields
    if not fields.use_sliding_window or (fields.sliding_window or 0) < 1:
        return set()
    pattern = fields.sliding_window_pattern
    if isinstance(pattern, str) and pattern and set(pattern) <= set("LG"):
        return {number for number in numbers if pattern[number % len(pattern)] == "L"}
    if isinstance(pattern, int) and pattern > 0:
        return {number for number in numbers if (number + 1) % pattern}
    if pattern is not None:
        raise config.error("sliding_window_pattern", "expected a period, or letters as in LLLG")
    return set(numbers[fields.max_window_layers :])


def _head_dim(config: ConfigFile) -> int:
    if config.fields.head_dim:
        return config.fields.head_dim
    width, rest = divmod(config.need("hidden_size"), config.need("num_attention_heads"))
    if rest:
        raise config.error("head_dim", "missing, and the heads do not divide hidden_size")
    return width


def _attention(config: ConfigFile, value_bytes: int) -> tuple[int, str]:
    """Returns one attention layer's bytes per token, and a description of its heads."""
    fields = config.fields
    indexer = fields.index_head_dim + _INDEXER_SCALE_BYTES if fields.index_head_dim else 0
    if fields.kv_lora_rank:
        latent = fields.kv_lora_rank + config.need("qk_rope_head_dim")
        return latent * value_bytes + indexer, f"an MLA latent of {latent}"
    if fields.multi_query and not fields.new_decoder_architecture:
        heads = 1
    else:
        heads = fields.num_key_value_heads or config.need("num_attention_heads")
    key = _head_dim(config)
    values = heads * (key + (fields.v_head_dim or key))
    return values * value_bytes + indexer, f"{heads} KV heads of {key}"


def _state_values(config: ConfigFile) -> tuple[int, int]:
    """Returns how many values a recurrent layer keeps: (past convolution inputs, state)."""
    fields, need = config.fields, config.need
    if linear := fields.linear_attn_config:  # Kimi's delta attention
        width = linear.num_heads * linear.head_dim
        return 3 * width * (linear.short_conv_kernel_size - 1), width * linear.head_dim
    if fields.linear_num_value_heads:  # gated DeltaNet
        keys = need("linear_num_key_heads") * need("linear_key_head_dim")
        values = fields.linear_num_value_heads * need("linear_value_head_dim")
        return (2 * keys + values) * (need("conv_kernel") - 1), values * need("linear_key_head_dim")
    if fields.mamba_d_state:  # Mamba, which has no groups, and Mamba-2
        if fields.mamba_num_heads and fields.mamba_head_dim:
            inner = fields.mamba_num_heads * fields.mamba_head_dim
        else:
            inner = fields.mamba_d_ssm or need("mamba_expand") * need("hidden_size")
        convolved = inner + 2 * fields.mamba_n_groups * fields.mamba_d_state
        return convolved * (need("conv_kernel") - 1), inner * fields.mamba_d_state
    if fields.model_type.startswith("lfm2"):  # a convolution alone
        return need("hidden_size") * (need("conv_kernel") - 1), 0
    if fields.model_type.startswith("minimax"):  # lightning attention
        return 0, need("num_attention_heads") * _head_dim(config) ** 2
    raise config.error("layer_types", "these recurrent layers are not modelled; give --token-bytes")
