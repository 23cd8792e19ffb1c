"""The fields of a model's config.json that shape its cache, under all their usual names."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from ctxmem.errors import UsageError
from ctxmem.workload.records import NUMBER, Location, Record, read_records

Count = Annotated[int, Field(ge=1, le=2**30), NUMBER]
Index = Annotated[int, Field(ge=0, le=2**30), NUMBER]

MAX_CONFIG_BYTES = 16 << 20  # a quantized model's config may list all its tensors

_TEXT_MODEL_KEYS = ("thinker_config", "text_config", "llm_config", "language_config")
# These make some layers' caches differ in ways that are not modelled.
_UNMODELLED_KEYS = (
    "attention_layers",
    "block_configs",
    "compress_rates",
    "compress_ratios",
    "cross_attention_layers",
    "global_head_dim",
    "hybrid_layer_ids",
    "hybrid_layer_pattern",
    "index_topk_freq",
    "is_encoder_decoder",
    "num_key_value_heads_per_layer",
    "per_layer_config",
)
_UNMODELLED_FAMILIES = ("deepseek_v4", "gemma4", "mimo_v2", "zamba")
# Defaults for the fields that a model family's configs omit. The states' types are vLLM's.
_GEMMA = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
_FAMILY_DEFAULTS: dict[object, dict[str, Any]] = {
    "cohere2": {"sliding_window_pattern": 4},
    "gemma2": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 6},
    "kimi_linear": {"mamba_ssm_cache_dtype": "float32"},
    "nemotron_h": {"mamba_ssm_cache_dtype": "float32"},
    "llama4_text": {"sliding_window_pattern": 4},
    "qwen3_next": {"full_attention_interval": 4},
}


def _named(*names: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class LinearAttention(BaseModel):
    num_heads: Count
    head_dim: Count
    short_conv_kernel_size: Count
    full_attn_layers: list[Count]  # counted from 1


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
        "num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv", "multi_query_group_num"
    )
    multi_query: bool = False
    new_decoder_architecture: bool = False
    head_dim: Index | None = _named("head_dim", "attention_head_dim", "kv_channels")
    v_head_dim: Count | None = None
    num_kv_shared_layers: Index = 0

    kv_lora_rank: Count | None = None
    qk_rope_head_dim: Index | None = None
    index_head_dim: Count | None = None

    sliding_window: int | None = _named("sliding_window", "attention_chunk_size")
    use_sliding_window: bool = True
    max_window_layers: Index = 0
    sliding_window_pattern: Any = _named("sliding_window_pattern", "_sliding_window_pattern")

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
    mamba_n_groups: Index = _named("mamba_n_groups", "n_groups", default=0)
    linear_num_key_heads: Count | None = _named("linear_num_key_heads", "linear_num_heads")
    linear_num_value_heads: Count | None = _named("linear_num_value_heads", "linear_num_heads")
    linear_key_head_dim: Count | None = _named("linear_key_head_dim", "linear_head_dim")
    linear_value_head_dim: Count | None = _named("linear_value_head_dim", "linear_head_dim")
    linear_attn_config: LinearAttention | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        defaults = _FAMILY_DEFAULTS.get(str(given.get("model_type")), {})
        return defaults | {key: value for key, value in given.items() if value is not None}


class ConfigFile:
    """The language model's part of a config.json."""

    def __init__(self, path: Path) -> None:
        path = path / "config.json" if path.is_dir() else path
        records = read_records(path, limit=MAX_CONFIG_BYTES)
        if (record := next(records, None)) is None:
            raise UsageError(f"{path} is empty")
        if second := next(records, None):
            raise second.error("a config.json holds one JSON object, and this is a second")
        self._record, self._at = record, _text_model(record)
        self.fields = record.parse(Config, self._at)
        self.dtype = self.fields.dtype or (_outer_dtype(record.value) if self._at else None)
        unmodelled = [key for key in _UNMODELLED_KEYS if record.part(self._at).get(key)]
        if self.fields.model_type.startswith(_UNMODELLED_FAMILIES):
            unmodelled.append("model_type")
        if unmodelled:
            raise self.error(unmodelled[0], "such a cache is not modelled; give --token-bytes")

    def declared_kv_dtype(self) -> str | None:
        """The cache's type that a quantized checkpoint asks for, which vLLM then uses."""
        for at in (self._at, []):
            outer = self._record.part(at).get("quantization_config")
            inner = outer.get("quantization") if isinstance(outer, dict) else None
            tables = [table for table in (inner, outer) if isinstance(table, dict)]
            names = "kv_cache_scheme", "kv_cache_quant_algo"
            scheme = next((table[n] for n in names for table in tables if table.get(n)), None)
            if isinstance(scheme, dict):
                scheme = f"{scheme.get('type')}{scheme.get('num_bits')}"
            if scheme and str(scheme).lower() not in ("float8", "fp8"):
                cause = "its type of KV cache is not modelled; give --kv-dtype or --token-bytes"
                raise self._record.error(cause, [*at, "quantization_config"])
            if scheme:
                return "fp8"
        return None

    def need(self, name: str) -> int:
        value: int | None = getattr(self.fields, name)
        if value is None:
            raise self.error(name, "missing")
        return value

    def error(self, name: str, cause: str) -> UsageError:
        return self._record.error(cause, [*self._at, name])


def _text_model(record: Record) -> Location:
    at: list[str] = []
    for key in _TEXT_MODEL_KEYS:
        if isinstance(part := record.part(at), dict) and isinstance(part.get(key), dict):
            at.append(key)
    return at


def _outer_dtype(outer: dict[str, Any]) -> str | None:
    dtype = outer.get("dtype") or outer.get("torch_dtype")
    return dtype if isinstance(dtype, str) else None
