"""A config.json of each family that `ctxmem plan` sizes, with heads of the usual sizes."""

BASE = {
    "dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 256,
    "max_position_embeddings": 4096,
    "num_attention_heads": 16,
    "num_hidden_layers": 12,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def _model(architecture, model_type, **fields):
    fields = BASE | {"architectures": [architecture], "model_type": model_type} | fields
    return {name: value for name, value in fields.items() if value is not None}


def _within(architecture, outer_type, model_type, **fields):
    text = _model(architecture, model_type, **fields)
    return {"architectures": [architecture], "model_type": outer_type, "text_config": text}


_EXPERTS = {"moe_intermediate_size": 256, "num_experts_per_tok": 2}
_MLA = {
    "num_key_value_heads": 16,
    "kv_lora_rank": 512,
    "q_lora_rank": 256,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "first_k_dense_replace": 12,
}
_INDEXER = {"index_head_dim": 128, "index_n_heads": 32, "index_topk": 512}
_DELTA_NET = {
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "num_experts": 8,
    **_EXPERTS,
}
_KDA = {
    "num_heads": 16,
    "head_dim": 128,
    "short_conv_kernel_size": 4,
    "full_attn_layers": [4, 8, 12],
    "kda_layers": [1, 2, 3, 5, 6, 7, 9, 10, 11],
}
_MAMBA_2 = {"mamba_d_state": 128, "mamba_d_conv": 4, "mamba_expand": 2, "mamba_n_groups": 1}
_MAMBA_2 |= {"mamba_n_heads": 64, "mamba_d_head": 64}
_MAMBA = {"num_attention_heads": None, "num_key_value_heads": None, "conv_kernel": 4, "expand": 2}
_V4 = {
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "sliding_window": 128,
    "n_routed_experts": 8,
    **_INDEXER,
    **_EXPERTS,
}
_FP8_KV = {
    "num_bits": 8,
    "type": "float",
    "strategy": "tensor",
    "dynamic": False,
    "symmetric": True,
}
_MODELOPT = {
    "quant_method": "modelopt",
    "quant_algo": "FP8",
    "kv_cache_quant_algo": "FP8",
    "ignore": ["*"],
}
_COMPRESSOR = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {},
    "kv_cache_scheme": _FP8_KV,
}
_GEMMA_4 = {
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "num_key_value_heads": 4,
}
_GEMMA_4 |= {"vocab_size_per_layer_input": 512}

CONFIGS = {
    "llama": _model("LlamaForCausalLM", "llama"),
    "llama in float32": _model("LlamaForCausalLM", "llama", dtype="float32"),
    "llama with fp8 KV by ModelOpt": _model(
        "LlamaForCausalLM", "llama", quantization_config=_MODELOPT
    ),
    "llama with fp8 KV by LLM Compressor": _model(
        "LlamaForCausalLM", "llama", quantization_config=_COMPRESSOR
    ),
    "llama4": _model(
        "Llama4ForCausalLM",
        "llama4_text",
        head_dim=128,
        attention_chunk_size=512,
        interleave_moe_layer_step=24,
        intermediate_size_mlp=256,
    ),
    "qwen2": _model("Qwen2ForCausalLM", "qwen2", sliding_window=512, use_sliding_window=False),
    "qwen3": _model("Qwen3ForCausalLM", "qwen3", head_dim=64),
    "qwen3_moe": _model("Qwen3MoeForCausalLM", "qwen3_moe", head_dim=64, num_experts=8, **_EXPERTS),
    "glm4_moe": _model(
        "Glm4MoeForCausalLM", "glm4_moe", head_dim=64, n_routed_experts=8, **_EXPERTS
    ),
    "minimax_m2": _model(
        "MiniMaxM2ForCausalLM",
        "minimax_m2",
        head_dim=128,
        num_local_experts=8,
        rotary_dim=64,
        scoring_func="softmax",
        use_routing_bias=True,
        num_experts_per_tok=2,
        attn_type_list=[1] * 12,
    ),
    "falcon": _model("FalconForCausalLM", "falcon", num_key_value_heads=None, multi_query=True),
    "mistral": _model("MistralForCausalLM", "mistral", sliding_window=512),
    "gemma2": _model("Gemma2ForCausalLM", "gemma2", sliding_window=512),
    "gemma3": _model("Gemma3ForCausalLM", "gemma3_text", sliding_window=512, num_hidden_layers=26),
    "gemma3n": _model(
        "Gemma3nForCausalLM",
        "gemma3n_text",
        head_dim=256,
        sliding_window=512,
        num_hidden_layers=15,
        num_kv_shared_layers=5,
        vocab_size_per_layer_input=512,
        activation_sparsity_pattern=[0.0] * 15,
    ),
    "gemma4": _model(
        "Gemma4ForCausalLM",
        "gemma4_text",
        **_GEMMA_4,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
    ),
    "gemma4 with shared layers": _model(
        "Gemma4ForCausalLM",
        "gemma4_text",
        **_GEMMA_4,
        num_global_key_value_heads=1,
        num_kv_shared_layers=6,
    ),
    "gemma4 by layer": _model(
        "Gemma4ForCausalLM",
        "gemma4_text",
        **_GEMMA_4,
        per_layer_config={"05": {"head_dim": 512}, "11": {"head_dim": 512}},
    ),
    "cohere2": _model("Cohere2ForCausalLM", "cohere2", sliding_window=512),
    "gpt_oss": _model(
        "GptOssForCausalLM",
        "gpt_oss",
        head_dim=64,
        num_key_value_heads=8,
        sliding_window=128,
        num_local_experts=8,
    ),
    "mimo_v2": _model(
        "MiMoV2FlashForCausalLM",
        "mimo_v2_flash",
        head_dim=192,
        v_head_dim=128,
        swa_head_dim=192,
        swa_v_head_dim=128,
        swa_num_attention_heads=16,
        swa_num_key_value_heads=4,
        sliding_window_size=128,
        hybrid_layer_pattern=[0, 1, 1, 1, 1, 0, 1, 1, 1, 1, 1, 0],
        layernorm_epsilon=1e-5,
    ),
    "deepseek_v3": _model("DeepseekV3ForCausalLM", "deepseek_v3", **_MLA),
    "deepseek_v3 with fp8 KV by ModelOpt": _model(
        "DeepseekV3ForCausalLM", "deepseek_v3", **_MLA, quantization_config=_MODELOPT
    ),
    "deepseek_v3 with fp8 KV by LLM Compressor": _model(
        "DeepseekV3ForCausalLM", "deepseek_v3", **_MLA, quantization_config=_COMPRESSOR
    ),
    "kimi_k2": _model("DeepseekV3ForCausalLM", "kimi_k2", **_MLA),
    "glm4_moe_lite": _model(
        "Glm4MoeLiteForCausalLM",
        "glm4_moe_lite",
        **_MLA | {"first_k_dense_replace": 1},
        n_routed_experts=8,
        **_EXPERTS,
    ),
    "longcat_flash": _model(
        "LongcatFlashForCausalLM",
        "longcat_flash",
        **_MLA,
        num_hidden_layers=None,
        num_layers=6,
        mla_scale_q_lora=True,
        mla_scale_kv_lora=True,
        router_bias=False,
        zero_expert_type="identity",
        n_routed_experts=8,
        zero_expert_num=8,
        moe_topk=2,
    ),
    "minicpm3": _model(
        "MiniCPM3ForCausalLM",
        "minicpm3",
        **_MLA | {"qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64},
    ),
    "hy_v4": _model(
        "HYV4ForCausalLM",
        "hy_v4",
        **_MLA,
        **_INDEXER,
        layer_types=["deepseek_sparse_attention"] * 12,
        indexer_types=["full", "shared", "shared"] * 4,
        n_routed_experts=8,
        **_EXPERTS,
    ),
    "deepseek_v32": _model("DeepseekV32ForCausalLM", "deepseek_v32", **_MLA, **_INDEXER),
    "glm_moe_dsa": _model(
        "GlmMoeDsaForCausalLM",
        "glm_moe_dsa",
        **_MLA,
        **_INDEXER,
        index_topk_freq=4,
        index_skip_topk_offset=3,
    ),
    "glm_moe_dsa by pattern": _model(
        "GlmMoeDsaForCausalLM", "glm_moe_dsa", **_MLA, **_INDEXER, index_topk_pattern="FFSFSSFSSSFS"
    ),
    "deepseek_v4": _model(
        "DeepseekV4ForCausalLM", "deepseek_v4", **_V4, compress_ratios=[0, 0] + [4, 128] * 5 + [0]
    ),
    "deepseek_v4 by layer": _model(
        "DeepseekV4ForCausalLM",
        "deepseek_v4",
        **_V4,
        num_hidden_layers=43,
        layer_types=["heavily_compressed_attention"]
        + ["heavily_compressed_attention", "compressed_sparse_attention"] * 21,
    ),
    "deepseek_v41": _model(
        "DeepseekV41ForCausalLM",
        "deepseek_v41",
        **_V4,
        compress_ratios=[0, 0] + [2] * 6 + [1] * 4,
        kv_source_layer_ids=[2, 5, 8],
        index_source_layer_ids=[2, 5, 8, 10],
        q_lora_rank=256,
        o_lora_rank=256,
        o_groups=8,
        rms_norm_eps=1e-6,
        hc_mult=4,
        hc_eps=1e-6,
        hc_sinkhorn_iters=20,
        n_shared_experts=1,
        swiglu_limit=10.0,
        norm_topk_prob=True,
        hidden_act="silu",
        rope_theta=10000.0,
        compress_rope_theta=160000.0,
    ),
    "minimax_m3": _within(
        "MiniMaxM3SparseForCausalLM",
        "minimax_m3_vl",
        "minimax_m3_text",
        head_dim=128,
        num_key_value_heads=4,
        moe_layer_freq=[0] * 12,
        sparse_attention_config={
            "sparse_index_dim": 128,
            "sparse_num_index_heads": 4,
            "sparse_topk_blocks": 16,
            "sparse_block_size": 128,
            "sparse_attention_freq": [0] * 3 + [1] * 9,
        },
    ),
    "qwen3_next": _model("Qwen3NextForCausalLM", "qwen3_next", **_DELTA_NET),
    "qwen3_5": _model(
        "Qwen3_5ForCausalLM",
        "qwen3_5_text",
        **_DELTA_NET,
        full_attention_interval=4,
        mamba_ssm_dtype="float32",
    ),
    "qwen4_exp": _model(
        "Qwen4ExpForCausalLM",
        "qwen4_exp_text",
        **_DELTA_NET,
        mamba_ssm_dtype="float32",
        indexer_n_heads=4,
        indexer_kv_heads=1,
        indexer_head_dim=128,
        indexer_budget=512,
        indexer_compress_ratio=4,
        ple_layer_ids=[2],
        partial_rotary_factor=0.25,
        output_gate_type="sigmoid",
        hc_count=4,
        ple_conv_kernel_size=4,
        ngram_size=3,
        ngram_vocab_size_base=1000,
    ),
    "kimi_linear": _model(
        "KimiLinearForCausalLM", "kimi_linear", **_MLA, mla_use_nope=True, linear_attn_config=_KDA
    ),
    "glm5_next": _model(
        "Glm5NextForCausalLM",
        "glm5_next_text",
        **_MLA | {"qk_rope_head_dim": 0},
        **_INDEXER,
        index_kpool=4,
        mhc=False,
        indexer_rope_interleave=True,
        mla_use_nope=True,
        num_nextn_predict_layers=0,
        linear_attn_config=_KDA,
        mlp_layer_types=["dense"] * 12,
    ),
    "mamba": _model("MambaForCausalLM", "mamba", **_MAMBA, state_size=16, intermediate_size=4096),
    "mamba2": _model(
        "Mamba2ForCausalLM",
        "mamba2",
        **_MAMBA,
        state_size=128,
        n_groups=8,
        num_heads=64,
        intermediate_size=None,
        head_dim=64,
    ),
    "jamba": _model(
        "JambaForCausalLM",
        "jamba",
        attn_layer_period=4,
        attn_layer_offset=2,
        num_experts=1,
        mamba_d_state=16,
        mamba_d_conv=4,
        mamba_expand=2,
    ),
    "granite": _model(
        "GraniteMoeHybridForCausalLM",
        "granitemoehybrid",
        **_MAMBA_2,
        layer_types=["mamba", "mamba", "attention"] * 4,
        num_local_experts=0,
    ),
    "falcon_h1": _model(
        "FalconH1ForCausalLM",
        "falcon_h1",
        **_MAMBA_2 | {"mamba_n_heads": 16},
        mamba_d_ssm=1024,
        head_dim=128,
    ),
    "nemotron_h": _model(
        "NemotronHForCausalLM",
        "nemotron_h",
        hybrid_override_pattern="M-M*-M-M*-M-",
        head_dim=128,
        mamba_num_heads=64,
        mamba_head_dim=64,
        ssm_state_size=128,
        n_groups=8,
        conv_kernel=4,
    ),
    "zamba2": _model(
        "Zamba2ForCausalLM",
        "zamba2",
        num_key_value_heads=16,
        layers_block_type=["mamba", "mamba", "hybrid"] * 4,
        hybrid_layer_ids=[2, 5, 8, 11],
        mamba_d_state=64,
        mamba_d_conv=4,
        mamba_expand=2,
        mamba_ngroups=1,
        n_mamba_heads=64,
        num_mem_blocks=2,
    ),
    "lfm2": _model(
        "Lfm2ForCausalLM",
        "lfm2",
        full_attn_idxs=[2, 5, 8],
        conv_L_cache=3,
        block_dim=2048,
        conv_dim=2048,
        block_ff_dim=256,
        block_multiple_of=256,
        block_auto_adjust_ff_dim=False,
        block_ffn_dim_multiplier=1.0,
    ),
}
