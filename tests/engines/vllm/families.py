"""Tiny members of each model family, as amendments to the harness's TINY."""

_EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}

LLAMA_4 = {
    "model_type": "llama4_text",
    "attention_chunk_size": 64,
    "no_rope_layers": [1, 0],
    "moe_layers": [],
    "interleave_moe_layer_step": 4,
    "intermediate_size_mlp": 256,
}
QWEN_2 = {"model_type": "qwen2", "head_dim": None}
QWEN_3 = {"model_type": "qwen3"}
QWEN_3_MOE = {"model_type": "qwen3_moe", "num_experts": 4, **_EXPERTS}
QWEN_3_NEXT = {
    "model_type": "qwen3_next",
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "num_experts": 4,
    "shared_expert_intermediate_size": 64,
    **_EXPERTS,
}
# vLLM's CPU kernels have only this latent size, and get its positions right only under YaRN.
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "head_dim": None,
    "num_key_value_heads": 4,
    "kv_lora_rank": 512,
    "q_lora_rank": 64,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "first_k_dense_replace": 2,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 4.0,
        "original_max_position_embeddings": 1024,
    },
}
GLM_4_MOE_LITE = {
    **DEEPSEEK_V3,
    "model_type": "glm4_moe_lite",
    "first_k_dense_replace": 1,
    "mlp_layer_types": ["dense", "sparse"],
    "n_routed_experts": 4,
    **_EXPERTS,
}
GLM_4_MOE = {
    "model_type": "glm4_moe",
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    **_EXPERTS,
}
MINIMAX_M2 = {
    "model_type": "minimax_m2",
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "rotary_dim": 32,
    "scoring_func": "softmax",  # the CPU's router has no other
    "use_routing_bias": True,
}
GEMMA_3 = {
    "model_type": "gemma3_text",
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 64,
    "query_pre_attn_scalar": 64,
}
MISTRAL = {"model_type": "mistral", "sliding_window": 64}
GRANITE_4 = {
    "model_type": "granitemoehybrid",
    "layer_types": ["mamba", "attention"],
    "head_dim": None,
    "num_attention_heads": 2,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 256,
    "position_embedding_type": "nope",
    "mamba_n_heads": 4,
    "mamba_d_head": 64,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
}
