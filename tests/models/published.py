"""The settings of published models, spelled as their config.json spells them, without token ids and vision towers."""

import copy

from tests.models.tiny import MULTIMODAL

_QWEN = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "mlp_only_layers": [],
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
}
_ROUTED = {"n_shared_experts": 1, "norm_topk_prob": True, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5}
_LATENT = _ROUTED | {"kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256}
_SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
_SETTINGS = {
    # Qwen3-Next-80B-A3B
    "qwen3_next": _QWEN
    | {"num_hidden_layers": 48, "vocab_size": 151936, "num_experts": 512, "num_experts_per_tok": 10}
    | {"rope_theta": 10000000, "rope_scaling": None, "partial_rotary_factor": 0.25, "use_sliding_window": False}
    | {"decoder_sparse_step": 1, "intermediate_size": 5120, "norm_topk_prob": True},
    # Qwen3.5-35B-A3B and Qwen3.6-35B-A3B
    "qwen3_5_moe": _QWEN
    | {"num_hidden_layers": 40, "vocab_size": 248320, "num_experts": 256, "num_experts_per_tok": 8}
    | {"model_type": "qwen3_5_moe_text", "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10}
    | {"attn_output_gate": True, "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1}
    | {
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}
        | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    },
    # GLM-4.7
    "glm4_moe": _ROUTED
    | {"num_hidden_layers": 92, "vocab_size": 151552, "n_routed_experts": 160, "num_experts_per_tok": 8}
    | {"hidden_size": 5120, "intermediate_size": 12288, "moe_intermediate_size": 1536, "first_k_dense_replace": 3}
    | {"num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128, "attention_bias": True}
    | {"use_qk_norm": True, "rope_theta": 1000000, "partial_rotary_factor": 0.5, "max_position_embeddings": 202752}
    | {"routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1},
    # GLM-4.7-Flash
    "glm4_moe_lite": _LATENT
    | {"num_hidden_layers": 47, "vocab_size": 154880, "n_routed_experts": 64, "num_experts_per_tok": 4}
    | {"hidden_size": 2048, "intermediate_size": 10240, "moe_intermediate_size": 1536, "first_k_dense_replace": 1}
    | {"num_attention_heads": 20, "num_key_value_heads": 20, "q_lora_rank": 768}
    | {"rope_theta": 1000000, "partial_rotary_factor": 1.0, "max_position_embeddings": 202752}
    | {"routed_scaling_factor": 1.8, "num_nextn_predict_layers": 1},
    # GLM-5.2
    "glm_moe_dsa": _LATENT
    | _SIGMOID
    | {"num_hidden_layers": 78, "vocab_size": 154880, "n_routed_experts": 256, "num_experts_per_tok": 8}
    | {"hidden_size": 6144, "intermediate_size": 12288, "moe_intermediate_size": 2048, "first_k_dense_replace": 3}
    | {"num_attention_heads": 64, "num_key_value_heads": 64, "q_lora_rank": 2048, "head_dim": 192, "qk_head_dim": 256}
    | {"index_head_dim": 128, "index_n_heads": 32, "index_topk": 2048, "indexer_rope_interleave": True}
    | {"index_topk_freq": 4, "index_skip_topk_offset": 3, "index_topk_pattern": None}
    | {"indexer_types": ["full", "full", *["full", "shared", "shared", "shared"] * 19]}
    | {"mlp_layer_types": ["dense"] * 3 + ["sparse"] * 75, "moe_router_dtype": "float32"}
    | {"rope_parameters": {"rope_theta": 8000000, "rope_type": "default"}, "rope_interleave": True}
    | {"max_position_embeddings": 1048576, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1},
    # MiniMax-M2.7
    "minimax_m2": {"num_hidden_layers": 62, "vocab_size": 200064, "num_local_experts": 256, "num_experts_per_tok": 8}
    | {"hidden_size": 3072, "intermediate_size": 1536, "shared_intermediate_size": 0, "rms_norm_eps": 1e-6}
    | {"num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128, "attn_type_list": [1] * 62}
    | {"use_qk_norm": True, "qk_norm_type": "per_layer", "rope_theta": 5000000, "rotary_dim": 64}
    | {"scoring_func": "sigmoid", "use_routing_bias": True, "use_mtp": True, "num_mtp_modules": 3}
    | {"max_position_embeddings": 204800, "auto_map": {"AutoConfig": "configuration_minimax_m2.MiniMaxM2Config"}},
    # Kimi-K2.5
    "kimi_k25": _LATENT
    | _SIGMOID
    | {"num_hidden_layers": 61, "vocab_size": 163840, "n_routed_experts": 384, "num_experts_per_tok": 8}
    | {"hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048, "first_k_dense_replace": 1}
    | {"num_attention_heads": 64, "num_key_value_heads": 64, "q_lora_rank": 1536}
    | {"qk_nope_head_dim": 128, "v_head_dim": 128, "model_type": "kimi_k2", "num_nextn_predict_layers": 0}
    | {"rope_theta": 50000.0, "max_position_embeddings": 262144, "routed_scaling_factor": 2.827}
    | {
        "rope_scaling": {"type": "yarn", "factor": 64.0, "original_max_position_embeddings": 4096}
        | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    },
}
PUBLISHED = tuple(_SETTINGS)
# These leave the attention's widths and the number of experts as they are.
NARROW = {"num_hidden_layers": 4, "vocab_size": 257, "hidden_size": 128, "intermediate_size": 128}
NARROW |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "q_lora_rank": 128, "index_topk": 64}
TINY = NARROW | dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 12)
TINY |= dict.fromkeys(["num_attention_heads", "num_key_value_heads", "linear_num_value_heads"], 2)
TINY |= dict.fromkeys(["head_dim", "qk_nope_head_dim", "v_head_dim", "kv_lora_rank", "index_head_dim"], 16)
TINY |= {"linear_num_key_heads": 1, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
TINY |= {"rotary_dim": 8, "qk_rope_head_dim": 8, "index_topk": 6}


def published_settings(family, sizes=None):
    """The contents of config.json, with those of `sizes` that it has."""
    settings = copy.deepcopy(_SETTINGS[family])
    settings |= {name: size for name, size in (sizes or {}).items() if name in settings}
    for name in ("layer_types", "indexer_types", "mlp_layer_types", "attn_type_list"):
        if name in settings:
            del settings[name][settings["num_hidden_layers"] :]
    settings |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    if family in MULTIMODAL:
        settings = copy.deepcopy(MULTIMODAL[family][1]) | {"text_config": settings}
    return settings | {"model_type": family, "dtype": "bfloat16", "tie_word_embeddings": False}
