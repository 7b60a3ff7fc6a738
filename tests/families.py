"""A tiny model of every family in the installed transformers that uses the experts interface.

The families are discovered. Each starts from its default config, whose sizes are replaced by name, and keeps one layer
of every kind. `tiny_family(name)(**inputs_for(name, ids)).logits` works for all of them, with ids below `VOCAB`.
"""

import copy
import functools
import importlib
from pathlib import Path

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

from tests.tiny_models import randomize

VOCAB, HIDDEN, LAYERS, EXPERTS, TOP_K = 96, 32, 4, 8, 2

_NAMES = [
    (VOCAB, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (
        HIDDEN,
        "hidden_size out_hidden_size text_hidden_size d_model output_dim adapter_in_dim adapter_out_dim "
        "adapter_input_size ple_embed_dim",
    ),
    (LAYERS, "num_hidden_layers"),
    (EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (TOP_K, "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts"),
    (
        1,
        "n_group topk_group num_expert_group first_k_dense_replace num_dense_layers num_dense_blocks depth "
        "encoder_layers mamba_n_groups n_groups n_shared_experts attn_layer_offset index_num_sink_tokens",
    ),
    (
        2,
        "num_attention_heads num_key_value_heads num_heads swa_num_attention_heads swa_num_key_value_heads "
        "num_sliding_attention_heads linear_num_heads linear_num_key_heads linear_num_value_heads o_groups hc_mult "
        "hc_count hc_sinkhorn_iters encoder_attention_heads num_layers attn_layer_period index_kpool index_block_size "
        "index_compression index_num_local_tokens indexer_compress_ratio n_layers_per_attn_res_block",
    ),
    # Short enough to act on a few tokens.
    (
        4,
        "sliding_window sliding_window_size index_topk indexer_budget chunk_size mamba_chunk_size block_size "
        "mamba_n_heads mamba_num_heads mamba_dt_rank",
    ),
    # With few indexer heads, ReLU makes many scores exactly 0, and ties would decide.
    (
        16,
        "index_n_heads index_num_heads indexer_n_heads head_dim global_head_dim swa_head_dim v_head_dim "
        "linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim indexer_head_dim kv_lora_rank "
        "q_lora_rank o_lora_rank mamba_d_head mamba_head_dim hidden_size_per_layer_input router_hidden_size",
    ),
    (
        8,
        "qk_nope_head_dim qk_rope_head_dim rotary_dim mamba_d_state ssm_state_size hc_lowrank loop_gate_rank "
        "index_pool_size",
    ),
    (
        24,
        "moe_intermediate_size moe_hidden_size expert_ffn_hidden_size ffn_hidden_size share_expert_dim mlp_dim "
        "encoder_ffn_dim projector_hidden_size projection_hidden_dim merged_hidden_size downsample_hidden_size",
    ),
]
_SIZES = {name: size for size, names in _NAMES for name in names.split()}
_SET_IF_NONE = ("num_experts", "n_routed_experts", "n_shared_experts", "num_experts_per_tok", "top_k_experts")
_SET_IF_NONE += ("moe_intermediate_size", "head_dim", "indexer_")
_MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 2, 4]}
_LATENT = "num_attention_heads num_key_value_heads q_lora_rank kv_lora_rank qk_nope_head_dim v_head_dim"
_GEMMA = {"global_head_dim": 16, "enable_moe_block": True}

# What the defaults leave out, or what cannot be told from a name. These go to the config of the text model.
_SETTINGS = {
    "cohere2_moe": {"expert_selection_fn": "sigmoid"},
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8}},
    "diffusion_gemma": _GEMMA,
    "dots3_note": {f"swa_{name}": _SIZES[name] for name in _LATENT.split()} | {"swa_head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "minimax_m3_vl": {
        "sparse_attention_config": {"sparse_attention_freq": [0, 1] * 2},
        "index_topk_blocks": 2,
        "index_n_heads": 2,
    },
    "step3p7": {"sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"] * 2},
    "ernie4_5_moe": {"moe_layer_end_index": LAYERS - 1},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [24, 16], "rope_parameters": _MROPE},
    "gemma4": _GEMMA,
    "glm4v_moe": {"rope_parameters": _MROPE | {"mrope_section": [1, 1, 2], "partial_rotary_factor": 0.5}},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "inkling2_loop": {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": [2]},
    "hy_v4_vl": {"rope_parameters": _MROPE | {"mrope_section": [2, 1, 1]}},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"zero_expert_num": 4},
    "mistral4": {"head_dim": 16},
    "qwen3_omni_moe": {"rope_parameters": _MROPE},
    "qwen3_vl_moe": {"rope_parameters": _MROPE},
    "qwen4_exp": {"indexer_kv_heads": 1},
    "zaya": {"num_experts_per_tok": 1},
}
# For those that no Auto class builds as a model of text.
_CLASSES = {
    "diffusion_gemma": "DiffusionGemmaForBlockDiffusion",
    "openai_privacy_filter": "OpenAIPrivacyFilterForTokenClassification",
    "qwen3_omni_moe": "Qwen3OmniMoeThinkerForConditionalGeneration",
}


@functools.cache
def families():
    """The names of their folders in `transformers.models`."""
    files = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    return [file.parent.name for file in files if "\n@use_experts_implementation" in file.read_text()]


def model_class(family):
    if family in _CLASSES:
        return getattr(importlib.import_module(f"transformers.models.{family}"), _CLASSES[family])
    kinds = sorted((kind for kind in CONFIG_MAPPING_NAMES if model_type_to_module_name(kind) == family), key=len)
    for kind in kinds:
        for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
            if (config := transformers.CONFIG_MAPPING[kind]) in mapping:
                return mapping[config]
    raise LookupError(f"no Auto class builds {family}: name its class in _CLASSES")


def tiny_family_config(family, **overrides):
    """`overrides` go to the config of the text model."""
    default = model_class(family).config_class()
    return _shrunk(default, default.get_text_config(), copy.deepcopy(_SETTINGS.get(family, {})) | overrides)


def tiny_family(family, attn_implementation=None, **overrides):
    """In fp32 and evaluation mode, with the same weights on every call and every rank."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = model_class(family)._from_config(
            tiny_family_config(family, **overrides),
            dtype=torch.float32,
            experts_implementation="eager",
            attn_implementation=attn_implementation,
        )
        for name, buffer in model.named_buffers():
            if name.endswith("tid2eid"):  # DeepSeek-V4's table of each token's experts starts as zeros
                buffer.copy_(torch.rand(len(buffer), EXPERTS).topk(buffer.shape[1]).indices)
            elif name.endswith("balancing_biases"):  # Zaya's keep it from ever choosing no expert
                buffer.zero_()[-1] = 0.01
    return randomize(model).eval()


def tiny_multimodal(family, **overrides):
    """As it is published: the language model inside the class that also has a vision tower."""
    settings = copy.deepcopy(_SETTINGS.get(family, {})) | overrides
    default = transformers.CONFIG_MAPPING[family](vision_config={})
    if family == "gemma4":
        settings["hidden_size_per_layer_input"] = 0
    config = _shrunk(default, default.get_text_config(), settings)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
    return randomize(model).eval()


def inputs_for(family, ids):
    # A diffusion model would draw its canvas at random.
    return {"input_ids": ids, "decoder_input_ids": ids} if family == "diffusion_gemma" else {"input_ids": ids}


def _shrunk(config, text, text_settings):
    settings, layers = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if name == "layer_types" and "sparse_attention_config" in text_settings:  # from which they are derived
            continue
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrunk(value, text, text_settings)
        elif name.endswith("layer_types") and value and len(value) == layers:
            kinds = list(dict.fromkeys(value))
            settings[name] = kinds[:1] * (LAYERS - len(kinds) - 1) + kinds + kinds[-1:]
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            settings[name] = 0
        elif name in _SIZES and (
            (type(value) is int and value > 0) or (value is None and name.startswith(_SET_IF_NONE))
        ):
            settings[name] = _SIZES[name]
        elif name.endswith("intermediate_size") and type(value) is int:
            settings[name] = 24
        elif name in ("hidden_sizes", "downsample_channels"):
            settings[name] = [HIDDEN] * len(value)
    if {"head_dim", "qk_rope_head_dim"} <= settings.keys():
        settings["head_dim"] = settings["qk_rope_head_dim"]
    if config.model_type == "diffusion_gemma" and config.vision_config is None:
        vision = transformers.Gemma4VisionConfig()
        settings["vision_config"] = _shrunk(vision, text, text_settings)
        settings["text_config"] = _shrunk(text := transformers.DiffusionGemmaTextConfig(), text, text_settings)
    return type(config)(**settings | (text_settings if config is text else {}))
