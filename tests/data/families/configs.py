"""Each family's published config.json, shrunk, with every feature on."""

VOCABULARY = 96
SLIDING, FULL, SPARSE, LINEAR = "sliding_attention", "full_attention", "sparse_attention", "linear_attention"
INDEXED = "indexed_attention"


def tiny(model_type, **keys):
    return {
        "model_type": model_type,
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "max_position_embeddings": 512,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    } | keys


def group(target, layout, **weights):
    return {"targets": [f"re:.*{target}_proj$"], "format": layout, "weights": weights}


ORIGINAL_CONTEXT = {"original_max_position_embeddings": 128}
YARN = {"rope_type": "yarn", "factor": 4.0} | ORIGINAL_CONTEXT
BLOCK_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [32, 32],
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = {"hidden_size": 32, "sliding_window": 16, "hidden_activation": "gelu_pytorch_tanh"}

GEMMA3 = tiny(
    "gemma3_text",
    **GEMMA,
    num_hidden_layers=4,
    sliding_window_pattern=3,
    query_pre_attn_scalar=48,
    rope_theta=1e6,
    rope_local_base_freq=1e3,
    rope_scaling={"rope_type": "linear", "factor": 8.0},
)

MIMO = tiny(
    "mimo_v2_flash",
    **EXPERTS,
    hidden_size=32,
    num_hidden_layers=3,
    head_dim=192,
    v_head_dim=128,
    swa_num_attention_heads=2,
    swa_num_key_value_heads=2,
    swa_head_dim=192,
    swa_v_head_dim=128,
    partial_rotary_factor=0.334,
    rope_theta=5e6,
    swa_rope_theta=1e4,
    sliding_window=16,
    sliding_window_size=16,
    hybrid_layer_pattern=[0, 1, 1],
    moe_layer_freq=[0, 1, 1],
    add_swa_attention_sink_bias=True,
    add_full_attention_sink_bias=False,
    n_routed_experts=4,
    n_shared_experts=None,
    routed_scaling_factor=None,
    scoring_func="sigmoid",
    n_group=1,
    topk_group=1,
    norm_topk_prob=True,
    layernorm_epsilon=1e-5,
    attention_value_scale=0.707,
)

GPT_OSS = tiny(
    "gpt_oss",
    num_local_experts=4,
    num_experts_per_tok=2,
    sliding_window=16,
    swiglu_limit=7.0,
    rope_theta=150000,
    rope_scaling=YARN | {"truncate": False},
)

GEMMA4 = tiny(
    "gemma4_text",
    **GEMMA,
    num_hidden_layers=6,
    layer_types=[SLIDING, FULL, SLIDING, FULL, SLIDING, FULL],
    num_kv_shared_layers=2,
    global_head_dim=128,
    use_double_wide_mlp=True,
    hidden_size_per_layer_input=16,
    vocab_size_per_layer_input=VOCABULARY,
    pad_token_id=0,
    final_logit_softcapping=5.0,
    attention_k_eq_v=False,
    enable_moe_block=False,
    rope_parameters={
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    },
)

LARGE_GEMMA4 = GEMMA4 | {
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "num_kv_shared_layers": 0,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
}

HYBRID = {
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 4,
}
HYBRID_EXPERTS = HYBRID | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
MROPE = {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
QWEN3_5 = {"rope_parameters": {"rope_type": "default", **MROPE}, "attn_output_gate": True, "mtp_num_hidden_layers": 1}
TINY_ENCODER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}

EMBLA = tiny(
    "embla",
    **EXPERTS,
    hidden_size=32,
    num_hidden_layers=7,
    num_prefill_layers=3,
    layer_types=[SLIDING, FULL, SLIDING, FULL, SPARSE, FULL, SPARSE],
    mlp_layer_types=["dense"] + ["sparse"] * 6,
    kv_sources={"1": 1, "3": 3, "5": 1},
    rms_norm_eps=2**-7,
    use_qk_norm=True,
    sliding_num_attention_heads=2,
    sliding_num_key_value_heads=2,
    sliding_window=16,
    sparse_topk=12,
    sparse_recent=8,
    rope_parameters={"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    num_experts=4,
    shared_expert_intermediate_size=32,
    attn_res_block=2,
    engram_layer=0,
    engram_orders=[2, 3],
    engram_heads=4,
    engram_page_heads=2,
    engram_head_dim=64,
    engram_conv=4,
    engram_pages=11,
    engram_page_bytes=400,
    engram_table="sparse",
    final_logit_softcapping=5.0,
    tie_word_embeddings=False,
)

CONFIGS = {
    "smollm3": tiny(
        "smollm3",
        num_hidden_layers=4,
        no_rope_layers=[1, 0, 1, 0],
        layer_types=[FULL, SLIDING, FULL, FULL],
        use_sliding_window=True,
        sliding_window=16,
        attention_bias=True,
        rope_theta=5e6,
        rope_scaling=YARN,
    ),
    "llama": tiny(
        "llama",
        attention_bias=True,
        rms_norm_eps=1e-5,
        rope_theta=5e5,
        rope_scaling={"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | ORIGINAL_CONTEXT,
    ),
    "llama-compressed": tiny(
        "llama",
        tie_word_embeddings=True,
        rope_theta=1e5,
        quantization_config={
            "quant_method": "compressed-tensors",
            "config_groups": {
                "q": group("q", "pack-quantized", num_bits=4, strategy="group", group_size=32),
                "k": group("k", "pack-quantized", num_bits=8, strategy="channel"),
                "v": group("v", "int-quantized", num_bits=8, strategy="channel"),
                "o": group("o", "float-quantized", type="float", strategy="block", block_structure=[32, 64]),
                "gate": group("gate", "float-quantized", type="float", strategy="tensor"),
                "up": group("up", "float-quantized", type="float", strategy="channel"),
                "down": group("down", "pack-quantized", num_bits=4, strategy="channel"),
            },
        },
    ),
    "mistral": tiny("mistral", sliding_window=16, rope_theta=1e6, rms_norm_eps=1e-5),
    "qwen2": tiny(
        "qwen2",
        use_sliding_window=True,
        sliding_window=16,
        max_window_layers=1,
        rope_theta=1e6,
        rope_scaling={"type": "yarn", "factor": 4.0} | ORIGINAL_CONTEXT,
    ),
    "qwen3": tiny(
        "qwen3",
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        use_sliding_window=False,
        sliding_window=16,
        max_window_layers=0,
        rope_parameters=YARN | {"rope_theta": 1e4, "beta_fast": 8, "truncate": False},
    ),
    "qwen3-moe": tiny(
        "qwen3_moe",
        **EXPERTS,
        num_hidden_layers=3,
        num_experts=4,
        norm_topk_prob=True,
        mlp_only_layers=[1],
        rope_theta=1e6,
        quantization_config=BLOCK_FP8,
    ),
    "gemma3": GEMMA3,
    "gemma3-multimodal": {
        "model_type": "gemma3",
        "mm_tokens_per_image": 1,
        "text_config": GEMMA3 | {"num_hidden_layers": 3},
        "vision_config": {
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "image_size": 4,
            "patch_size": 2,
        },
    },
    "gemma4": GEMMA4,
    "gemma4-resaved": {
        "model_type": "gemma4",
        "text_config": GEMMA4 | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2},
    },
    "gemma4-large": LARGE_GEMMA4,
    "gemma4-moe": LARGE_GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "mistral3": {
        "model_type": "mistral3",
        "tie_word_embeddings": True,
        "text_config": tiny(
            "ministral3",
            hidden_size=32,
            sliding_window=None,
            rms_norm_eps=1e-5,
            rope_parameters=YARN
            | {"rope_theta": 1e4, "original_max_position_embeddings": 16, "factor": 32.0, "llama_4_scaling_beta": 0.3}
            | {"mscale": 1.0, "mscale_all_dim": 1.0},
        ),
        "vision_config": TINY_ENCODER
        | {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8, "image_size": 4},
    },
    "qwen3.5": {
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": tiny("qwen3_5_text", **HYBRID, **QWEN3_5, layer_types=[LINEAR, FULL, LINEAR, FULL]),
        "vision_config": TINY_ENCODER
        | {"depth": 1, "num_heads": 1, "out_hidden_size": 32, "num_position_embeddings": 4},
    },
    # Saved without its drafter, as fine-tunes are. Its last layer is recurrent.
    "qwen3.5-moe": tiny("qwen3_5_moe_text", **HYBRID_EXPERTS | {"num_hidden_layers": 3}, **QWEN3_5)
    | {"full_attention_interval": 2},
    "qwen3-next": tiny("qwen3_next", **HYBRID_EXPERTS, rope_theta=1e4, partial_rotary_factor=0.25, mlp_only_layers=[1]),
    "gpt-oss": GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}},
    "gpt-oss-floats": GPT_OSS | {"hidden_size": 24, "rope_scaling": None},
    "kolibri": tiny(
        "kolibri1_1",
        **EXPERTS,
        hidden_size=32,
        head_dim=32,
        num_attention_heads=6,
        num_key_value_heads=2,
        num_hidden_layers=7,
        layer_types=[SLIDING, INDEXED, INDEXED, SLIDING, INDEXED, INDEXED, INDEXED],
        kv_source_layers=[0, 1, 1, 3, 4, 4, 1],
        index_layers=[1, 5],
        index_topk=8,
        index_pool_size=24,
        index_compression=4,
        index_num_heads=2,
        index_num_local_tokens=3,
        index_num_sink_tokens=2,
        sliding_window=9,
        num_experts=4,
        shared_expert_intermediate_size=16,
        mlp_only_layers=[0, 2, 3, 4, 5],
        mlp_only_intermediate_size=32,
    ),
    "embla": EMBLA,
    "mimo": MIMO | {"quantization_config": BLOCK_FP8},
    "mimo-resaved": tiny(
        "mimo_v2_flash",
        **EXPERTS,
        hidden_size=32,
        head_dim=192,
        v_head_dim=128,
        sliding_window=16,
        n_routed_experts=4,
        norm_topk_prob=False,
        routed_scaling_factor=2.5,
    ),
}

# These keep the config.json that Transformers writes today, which spells many keys differently.
RESAVED = {"gemma3-multimodal", "gemma4-resaved", "mimo-resaved"}
