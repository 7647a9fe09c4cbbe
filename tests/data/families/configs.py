"""Each family's published config.json, shrunk, with every feature on."""

VOCABULARY = 96
SLIDING, FULL, SPARSE = "sliding_attention", "full_attention", "sparse_attention"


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
