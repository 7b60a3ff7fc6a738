"""gpt-oss and Gemma 4 as their config.json spells them, without token ids, and checkpoints of smaller sizes."""

import copy
import json

import torch
import transformers

from tests.tiny_models import randomize

_SLIDING, _FULL = "sliding_attention", "full_attention"
_NO_IDS = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
_GPT_OSS = _NO_IDS | {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "layer_types": [_SLIDING, _FULL] * 18,
    "sliding_window": 128,
    "experts_per_token": 4,
    "num_experts_per_tok": 4,
    "hidden_act": "silu",
    "swiglu_limit": 7.0,
    "rms_norm_eps": 1e-5,
    "initial_context_length": 4096,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    "tie_word_embeddings": False,
}
_GEMMA = _NO_IDS | {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_hidden_layers": 30,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "head_dim": 256,
    "global_head_dim": 512,
    "attention_bias": False,
    "attention_k_eq_v": True,
    "layer_types": [*[_SLIDING] * 5, _FULL] * 5,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "hidden_activation": "gelu_pytorch_tanh",
    "final_logit_softcapping": 30.0,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    },
    "tie_word_embeddings": True,
    "pad_token_id": 0,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "position_embedding_size": 4}
_TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "standardize": True}
_MODELS = {
    "gpt-oss-20b": _GPT_OSS | {"num_hidden_layers": 24, "num_local_experts": 32},
    "gpt-oss-120b": _GPT_OSS | {"num_hidden_layers": 36, "num_local_experts": 128},
    "gemma-4-26B-A4B": _GEMMA,
}
NAMES = tuple(_MODELS)
# The first keeps attention's sizes, and the numbers of experts.
NARROW = {"num_hidden_layers": 2, "layer_types": [_SLIDING, _FULL], "vocab_size": 257, "hidden_size": 64}
NARROW |= {"intermediate_size": 64, "moe_intermediate_size": 32}
TINY = NARROW | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 6}


def settings_of(name, sizes=None):
    """The contents of config.json, with those of `sizes` that it has."""
    settings = copy.deepcopy(_MODELS[name])
    settings |= {key: size for key, size in (sizes or {}).items() if key in settings}
    settings["layer_types"] = settings["layer_types"][: settings["num_hidden_layers"]]
    if name.startswith("gemma"):
        wrapper = {"model_type": "gemma4", "audio_config": None, "tie_word_embeddings": True, "dtype": "bfloat16"}
        return wrapper | {"text_config": settings, "vision_config": dict(_TOWER)}
    return settings


@torch.no_grad()
def save_shrunk(name, sizes, folder):
    """Returns transformers' model, in fp32."""
    settings = settings_of(name, sizes)
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(copy.deepcopy(settings))
    is_gemma = name.startswith("gemma")
    auto = transformers.AutoModelForImageTextToText if is_gemma else transformers.AutoModelForCausalLM
    model = randomize(auto.from_config(config, dtype=torch.float32, experts_implementation="eager")).eval()
    for key, weight in model.named_parameters():
        if weight.ndim == 2 and key.endswith("weight"):
            weight *= weight.shape[-1] ** -0.5 / 0.15
        elif key.endswith("q_norm.weight"):
            weight *= len(weight) ** -0.5  # Gemma's scores have no other scale
        elif key.endswith(("router.scale", "per_expert_scale")):
            weight += 2
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(settings))
    return model
