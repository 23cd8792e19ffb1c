"""The fields of a model's config.json that shape its cache, under all their usual names."""

from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from ctxmem.workload.records import NUMBER

Count = Annotated[int, Field(ge=1, le=2**30), NUMBER]
Index = Annotated[int, Field(ge=0, le=2**30), NUMBER]

# Defaults for the fields that a model family's configs omit. The states' types are vLLM's.
_GEMMA = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
_GEMMA_4 = _GEMMA | {"sliding_window_pattern": 6, "global_head_dim": 512}
_FAMILY_DEFAULTS: dict[object, dict[str, Any]] = {
    "cohere2": {"sliding_window_pattern": 4},
    "gemma2": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 6},
    "gemma3n_text": {"sliding_window_pattern": 5},
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": _GEMMA_4,
    "glm5_next_text": {
        "full_attention_interval": 4,
        "index_kpool": 16,
        "mamba_ssm_cache_dtype": "float32",
    },
    "gpt_oss": {"sliding_window_pattern": 2},
    "kimi_linear": {"mamba_ssm_cache_dtype": "float32"},
    "llama4_text": {"sliding_window_pattern": 4},
    "nemotron_h": {"mamba_ssm_cache_dtype": "float32"},
    "qwen3_5_moe_text": {"full_attention_interval": 4},
    "qwen3_5_text": {"full_attention_interval": 4},
    "qwen3_next": {"full_attention_interval": 4},
    "qwen4_exp_text": {"full_attention_interval": 4},
}


def _named(*names: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class LinearAttention(BaseModel):
    num_heads: Count
    head_dim: Count
    short_conv_kernel_size: Count
    full_attn_layers: list[Count] = []  # counted from 1


class SparseAttention(BaseModel):
    sparse_index_dim: Count
    sparse_attention_freq: list[Index] = []  # not 0 for a layer with an indexer


class LayerOverrides(BaseModel, extra="forbid"):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Config(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    model_type: str = ""
    dtype: str | None = _named("dtype", "torch_dtype")
    num_hidden_layers: Annotated[int, Field(ge=1, le=10_000), NUMBER] | None = _named(
        "num_hidden_layers", "n_layer", "n_layers", "num_layers"
    )
    hidden_size: Count | None = _named("hidden_size", "n_embd", "d_model", "dim")

    num_attention_heads: Count | None = _named("num_attention_heads", "n_head", "n_heads")
    num_key_value_heads: Count | None = _named(
        *("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv"),
        *("multi_query_group_num", "num_attention_groups"),
    )
    multi_query: bool = False
    new_decoder_architecture: bool = False
    head_dim: Index | None = _named("head_dim", "attention_head_dim", "kv_channels")
    v_head_dim: Count | None = None
    num_kv_shared_layers: Index = 0

    per_layer_config: dict[int, LayerOverrides] | None = None
    global_head_dim: Count | None = None
    num_global_key_value_heads: Count | None = None
    attention_k_eq_v: bool = False
    swa_num_key_value_heads: Count | None = None
    swa_head_dim: Count | None = None
    swa_v_head_dim: Count | None = None

    kv_lora_rank: Count | None = None
    qk_rope_head_dim: Index | None = None
    qk_nope_head_dim: Count | None = None
    compress_ratios: list[Index] | None = None
    compress_rates: dict[str, Index] = {}
    kv_source_layer_ids: list[Index] = []
    index_source_layer_ids: list[Index] = []

    index_head_dim: Count | None = None
    index_kpool: Count = 1
    index_topk_freq: Count = 1
    index_skip_topk_offset: Index = 2
    index_topk_pattern: str | list[str] | None = None
    indexer_types: list[str] | None = None
    indexer_head_dim: Count | None = None
    indexer_compress_ratio: Count = 1
    sparse_attention_config: SparseAttention | None = None

    sliding_window: int | None = _named(
        "sliding_window", "attention_chunk_size", "sliding_window_size"
    )
    use_sliding_window: bool = True
    max_window_layers: Index = 0
    sliding_window_pattern: Any = _named("sliding_window_pattern", "_sliding_window_pattern")
    hybrid_layer_pattern: list[Index] | None = None  # 1 for a layer that slides

    layer_types: list[str] | None = _named("layer_types", "layers_block_type")
    hybrid_override_pattern: str | None = None
    attn_layer_period: Count | None = None
    attn_layer_offset: Index = 0
    attn_layer_indices: list[Index] | None = _named("attn_layer_indices", "full_attn_idxs")
    attn_type_list: list[Index] | None = None
    full_attention_interval: Count | None = None

    state_dtype: str | None = _named("mamba_ssm_cache_dtype", "mamba_ssm_dtype")
    conv_kernel: Count | None = _named(
        "conv_kernel", "mamba_d_conv", "linear_conv_kernel_dim", "conv_L_cache"
    )
    mamba_d_state: Count | None = _named("mamba_d_state", "ssm_state_size", "state_size")
    mamba_d_ssm: Count | None = None
    mamba_num_heads: Count | None = None
    mamba_head_dim: Count | None = None
    mamba_expand: Count | None = _named("mamba_expand", "expand")
    mamba_n_groups: Index = _named("mamba_n_groups", "n_groups", "mamba_ngroups", default=0)
    linear_num_key_heads: Count | None = _named("linear_num_key_heads", "linear_num_heads")
    linear_num_value_heads: Count | None = _named("linear_num_value_heads", "linear_num_heads")
    linear_key_head_dim: Count | None = _named("linear_key_head_dim", "linear_head_dim")
    linear_value_head_dim: Count | None = _named("linear_value_head_dim", "linear_head_dim")
    linear_attn_config: LinearAttention | None = None
    ple_layer_ids: list[Count] = []
    ple_conv_kernel_size: Count = 4
    ngram_size: Count = 3
    hc_count: Count = 4

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        defaults = _FAMILY_DEFAULTS.get(str(given.get("model_type")), {})
        return defaults | {key: value for key, value in given.items() if value is not None}


def known_keys() -> set[str]:
    keys = set()
    for name, field in Config.model_fields.items():
        aliases = field.validation_alias
        keys |= set(map(str, aliases.choices)) if isinstance(aliases, AliasChoices) else {name}
    return keys
