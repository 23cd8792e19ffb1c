"""Finds the keys of a config that may change the cache, and that the sizes leave out."""

import re
from collections.abc import Mapping
from typing import Any

from ctxmem.workload.plan.model.fields import known_keys

# These make some layers' caches differ in ways that are not modelled.
_REFUSED = (
    "attention_layers",
    "block_configs",
    "cross_attention_layers",
    "is_encoder_decoder",
    "num_key_value_heads_per_layer",
)
_OF_THE_CACHE = re.compile(
    r"cache|kv|key_value|head_dim|head_size|att(entio)?n_(config|other)|latent|mla"
    r"|window|swa|sliding|local_att|global_att|sparse_att|^index|_indexer|compress"
    r"|mamba|ssm|conv|state|recurren|linear_|kda|lru|hybrid"
    r"|(layer|block|attention|attn)s?_(type|pattern)|shar(ed?|ing)_(layer|att)|loop|ut_steps"
)
# These sound as if they did, but are of the weights, the queries or the arithmetic.
_HARMLESS = re.compile(
    r"bias|rope|norm|eps|dropout|clip|scal(e|ing)|multiplier|_init|_act\b|moe|mlp|expert|vision|audio|image"
    r"|^use_cache$|^cache_implementation$|^output_|^qk_head_dim$"
    r"|^index(er)?_(topk|n_heads|kv_heads|budget|kpool_.*|share_for_mtp.*)$"
    r"|^mamba_(chunk_size|dt_rank|n_heads|d_head|headdim)$|^n_mamba_heads$|kernels?$"
    r"|^(swa_num_attention_heads|hybrid_layer_ids|conv_dim|linear_lower_bound|mla_use_.*)$"
    r"|^(compression_config|number_of_conv_states|mtp_.*|linear_(a_log|dt|allow)_.*)$"
)


def refused(config: Mapping[str, Any]) -> list[str]:
    return [key for key in _REFUSED if config.get(key)]


def not_understood(config: Mapping[str, Any]) -> list[str]:
    known = known_keys()
    return [
        key
        for key, value in config.items()
        if value and key not in known and _OF_THE_CACHE.search(key) and not _HARMLESS.search(key)
    ]
