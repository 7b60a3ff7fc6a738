"""A tiny checkpoint of each family that the Engine runs, and what stock transformers makes of it."""

import copy
import functools
import random

import torch
import transformers

from ep_moe import Engine, SamplingParams
from tests.tiny_models import VOCAB, randomize, tiny_config

_YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 32}
_GROUPED = {"num_attention_heads": 6, "num_key_value_heads": 2}
_LATENT = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "moe_intermediate_size": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "routed_scaling_factor": 1.5,
    "rms_norm_eps": 1e-2,  # which the latents' norms must not take
    "rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.9},
}
_LINEAR, _SPARSE = "linear_attention", "deepseek_sparse_attention"
_HYBRID = {name: value for name, value in _LATENT.items() if name not in ("rope_parameters", "first_k_dense_replace")}
_HYBRID |= {
    "q_lora_rank": 24,
    "linear_num_heads": 2,
    "linear_head_dim": 16,
    "mlp_layer_types": ["dense", *["sparse"] * 2],
}
# With few heads, many scores would be exactly 0, and ties would decide the selection.
_INDEXER = {"q_lora_rank": 24, "index_n_heads": 16, "index_head_dim": 16, "index_topk": 6}
_DELTA = _GROUPED | {
    "head_dim": 16,
    "num_experts": 8,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 56,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "layer_types": [_LINEAR, "full_attention"],
    "rms_norm_eps": 1e-2,
}
_AXES = {"mrope_section": [1, 1, 0], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
# Every setting that changes the function is away from its default in one of them.
# A family that is listed here gets every test that runs over FAMILIES. It needs 8 experts.
_MODELS = {
    "granitemoe": _GROUPED
    | {
        "embedding_multiplier": 0.5,
        "attention_multiplier": 0.6,
        "residual_multiplier": 0.7,
        "logits_scaling": 0.5,
        "tie_word_embeddings": True,
    },
    "qwen3_moe": _GROUPED
    | {
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "norm_topk_prob": True,
        "attention_bias": True,
        "rope_parameters": _YARN,
    },
    "olmoe": _GROUPED | {"num_experts": 8, "clip_qkv": 1.2, "norm_topk_prob": False},
    "mixtral": _GROUPED | {"hidden_act": "gelu", "sliding_window": 11},
    "deepseek_v2": _LATENT
    | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2, "mlp_bias": True},
    "deepseek_v3": _LATENT | {"attention_bias": True, "rope_interleave": False},
    "deepseek_v32": _LATENT | _INDEXER | {"n_group": 4, "topk_group": 2},
    "kimi_linear": _HYBRID
    | {"q_lora_rank": None, "num_local_experts": 8, "layer_types": [_LINEAR, "full_attention", _LINEAR]},
    "glm5_next": _HYBRID
    | _INDEXER
    | {
        "qk_rope_head_dim": 0,
        "index_kpool": 2,
        "swiglu_limit": 1.0,
        "layer_types": [_LINEAR, _SPARSE, _SPARSE],
        "indexer_types": ["full", "full", "shared"],
    },
    "qwen2_moe": _GROUPED
    | {
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 8,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 56,
        "norm_topk_prob": True,
        "use_sliding_window": True,
        "sliding_window": 11,
        "max_window_layers": 2,  # so only layer 0 has the window
        "rope_parameters": _YARN,
    },
    "gpt_oss": _GROUPED | {"sliding_window": 6, "swiglu_limit": 7.0, "rope_parameters": _YARN | {"truncate": False}},
    "gemma4_text": _GROUPED
    | {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "sliding_window": 6,
        "head_dim": 8,
        "global_head_dim": 24,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 32,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 3.0,
    },
    "qwen3_next": _DELTA
    | {
        "num_hidden_layers": 3,
        "layer_types": [_LINEAR, "full_attention", _LINEAR],
        "mlp_only_layers": [1],
        "norm_topk_prob": False,
        "attention_bias": True,
        "linear_conv_kernel_dim": 3,
        "rope_parameters": _YARN | {"partial_rotary_factor": 0.75},
    },
    "qwen3_5_moe": _DELTA | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0} | _AXES},
    "qwen3_5_moe_text": _DELTA
    | {"rope_parameters": _YARN | _AXES, "linear_num_key_heads": 6, "tie_word_embeddings": True},
    "glm4_moe": _GROUPED
    | {
        "head_dim": 16,
        "n_routed_experts": 8,
        "moe_intermediate_size": 24,
        "n_shared_experts": 2,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 1.5,
        "use_qk_norm": True,
        "attention_bias": True,
    },
    "glm4_moe_lite": _LATENT | {"q_lora_rank": 24, "norm_topk_prob": False},
    "glm_moe_dsa": _LATENT | _INDEXER | {"indexer_types": ["full", "full", "shared"]},
    "minimax_m2": _GROUPED
    | {
        "num_local_experts": 8,
        "head_dim": 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    },
    "kimi_k25": _LATENT | {"num_hidden_layers": 2, "n_group": 1, "topk_group": 1},
}
_KIMI_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 8}
_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8, "out_hidden_size": 48}
# The families whose head is on a multimodal class: the text model's type, and the rest of the config.
MULTIMODAL = {
    "glm5_next": ("glm5_next_text", {"vision_config": _VISION | {"projection_intermediate_size": 8}}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": _VISION | {"num_position_embeddings": 4}}),
    "kimi_k25": (
        "deepseek_v3",
        {"vision_config": _KIMI_VISION, "projection_hidden_size": 16, "tie_word_embeddings": False},
    ),
}
FAMILIES = tuple(_MODELS)
# Their kinds of layer are all in other families too, so `make test` on a CPU runs them on one rank only.
SIMILAR = "qwen3_next", "qwen3_5_moe_text", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "kimi_k25"
# Prompts are cut into chunks, and the cache holds too little for a full batch.
CRAMPED = {"block_size": 4, "cache_tokens": 64, "max_step_tokens": 13, "max_batch_size": 4}
# The same, with few enough requests that a window pool is smaller than the cache.
WINDOWED = CRAMPED | {"cache_tokens": 80, "max_batch_size": 2}
GREEDY = SamplingParams(temperature=0, max_tokens=14, logprobs=True)


def model_of(family, **overrides):
    settings = {"max_position_embeddings": 128} | _MODELS[family] | overrides
    if family not in MULTIMODAL:
        return model_from(tiny_config(family, **settings))
    text, others = MULTIMODAL[family]
    others = copy.deepcopy(others) | {"text_config": tiny_config(text, **settings).to_dict()}
    return model_from(transformers.AutoConfig.for_model(family, **others))


def model_from(config):
    multimodal = config.model_type in MULTIMODAL
    auto = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    model = randomize(auto.from_config(config, dtype=torch.float32, experts_implementation="eager")).eval()
    zero_centred = config.model_type.startswith(("qwen3_next", "qwen3_5"))
    for name, tensor in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            tensor.copy_(torch.linspace(-0.2, 0.2, len(tensor)).roll(3))
        elif name.endswith("dt_bias"):
            tensor -= 3  # slow decay, so that old state still matters
        elif name.endswith("_hc.scale"):
            tensor += 1
        elif name.endswith("layer_scalar"):
            tensor *= 0.6
        elif name.endswith(("router.scale", "per_expert_scale", "sinks")):
            tensor.mul_(4).add_(2)
        elif name.endswith("gate_up_proj_bias"):
            tensor.view(-1)[::7] *= 40  # past gpt-oss's limit
        elif zero_centred and name.endswith("norm.weight") and ".linear_attn." not in name:
            tensor -= 1
    return model


shared_model = functools.cache(model_of)


def saved(folder, family):
    if not (folder / family).exists():
        shared_model(family).save_pretrained(folder / family)
    return folder / family


def prompts_of(count, seed=0):
    """Of 1 to 35 tokens. Every other one opens with the same 13, and the third repeats the second."""
    rng = random.Random(seed)
    opening = rng.choices(range(VOCAB), k=13)
    lengths = [1, *(rng.randint(1, 22) for _ in range(count))][:count]
    prompts = [opening * (index % 2) + rng.choices(range(VOCAB), k=length) for index, length in enumerate(lengths)]
    return [prompts[1 if index == 2 else index] for index in range(count)]


def engine_of(folder, device, **options):
    return Engine.from_pretrained(folder, device=device, **(CRAMPED | options))


@torch.no_grad()
def stock_logprobs(model, prompt, new_tokens):
    """[new tokens, V], each given the tokens before it, from one pass with no cache."""
    logits = model(torch.tensor([prompt + new_tokens[:-1]])).logits[0, len(prompt) - 1 :]
    return logits.float().log_softmax(1)


def assert_greedy(model, prompts, completions, length=GREEDY.max_tokens):
    for prompt, completion in zip(prompts, completions, strict=True):
        best = stock_logprobs(model, prompt, completion.token_ids).max(1)
        assert len(completion.token_ids) == length
        assert completion.token_ids == best.indices.tolist()
        torch.testing.assert_close(torch.tensor(completion.logprobs), best.values, atol=1e-4, rtol=0)


def assert_all_blocks_free(engine):
    blocks = engine._scheduler.blocks
    assert blocks.num_free == blocks.num_blocks
    assert blocks.windows is None or blocks.windows.num_free == blocks.windows.pool.num_blocks


def watch_steps(engine):
    """A list that gains each step's chunks, as (request index, start, end)."""
    steps, launch = [], engine._runner.launch

    def watched(chunks, decodes):
        steps.append([(chunk.request.index, chunk.start, chunk.end) for chunk in chunks])
        return launch(chunks, decodes)

    engine._runner.launch = watched
    return steps


def what_happened(steps):
    reached, events = {}, set()
    for step in steps:
        if {end - start == 1 for _, start, end in step} == {True, False}:
            events.add("mixed")
        for index, start, end in step:
            if index not in reached:
                events |= {"reused"} if start else set()
            elif start < reached[index]:
                events.add("preempted")
            elif end - start > 1:
                events.add("chunked")
            reached[index] = end
    return events


EVERYTHING = {"mixed", "reused", "preempted", "chunked"}
