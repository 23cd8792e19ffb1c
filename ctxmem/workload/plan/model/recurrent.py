"""The state of a recurrent layer."""

from ctxmem.workload.plan.config import ConfigFile
from ctxmem.workload.plan.model.attention import head_dim
from ctxmem.workload.plan.model.caches import VALUE_BYTES, Cache, Kind, heads_of_a_rank


def state(config: ConfigFile, dtype: str, tp: int) -> tuple[Cache, str]:
    """Returns a layer's state in a model of that dtype, and the dtype of the recurrence."""
    convolution, recurrence = _values(config, tp)
    declared = config.fields.state_dtype
    state_dtype = declared if declared in VALUE_BYTES else dtype
    size = convolution * VALUE_BYTES[dtype] + recurrence * VALUE_BYTES[state_dtype]
    return Cache(Kind.STATE, size / tp), state_dtype


def embedding_states(config: ConfigFile, dtype: str, tp: int) -> list[Cache]:
    """Returns the convolutions of Qwen's n-gram embeddings, which each rank has whole."""
    fields = config.fields
    if not fields.ple_layer_ids:
        return []
    inputs = (fields.ple_conv_kernel_size - 1) * fields.ngram_size
    size = inputs * config.need("hidden_size") * fields.hc_count * VALUE_BYTES[dtype]
    return [Cache(Kind.STATE, size, tp)] * len(set(fields.ple_layer_ids))


def _values(config: ConfigFile, tp: int) -> tuple[int, int]:
    """Returns how many values all ranks keep: (past convolution inputs, state)."""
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
        groups = fields.mamba_n_groups and tp * heads_of_a_rank(fields.mamba_n_groups, tp, "groups")
        convolved = inner + 2 * groups * fields.mamba_d_state
        return convolved * (need("conv_kernel") - 1), inner * fields.mamba_d_state
    if config.is_of("lfm2"):  # a convolution alone
        return need("hidden_size") * (need("conv_kernel") - 1), 0
    if config.is_of("minimax"):  # lightning attention
        return 0, need("num_attention_heads") * head_dim(config) ** 2
    raise config.unmodelled("layer_types", "this kind of recurrent layer")
