"""A tiny checkpoint of each family that the Engine runs, and what stock transformers makes of it."""

import functools
import random

import torch

from ep_moe import Engine, SamplingParams
from tests.tiny_models import VOCAB, tiny_model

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
# Every setting that changes the function is away from its default in one of them.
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
}
FAMILIES = tuple(_MODELS)
# Prompts are cut into chunks, and the cache holds too little for a full batch.
CRAMPED = {"block_size": 4, "cache_tokens": 64, "max_step_tokens": 13, "max_batch_size": 4}
GREEDY = SamplingParams(temperature=0, max_tokens=14, logprobs=True)


def model_of(family, **overrides):
    model = tiny_model(family, **({"max_position_embeddings": 128} | _MODELS[family] | overrides))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(torch.linspace(-0.2, 0.2, len(buffer)).roll(3))
    return model


shared_model = functools.cache(model_of)


def saved(folder, family):
    if not (folder / family).exists():
        shared_model(family).save_pretrained(folder / family)
    return folder / family


def prompts_of(count, seed=0):
    """Of 1 to 35 tokens. Every other one opens with the same 13."""
    rng = random.Random(seed)
    opening = rng.choices(range(VOCAB), k=13)
    lengths = [1, *(rng.randint(1, 22) for _ in range(count))][:count]
    return [opening * (index % 2) + rng.choices(range(VOCAB), k=length) for index, length in enumerate(lengths)]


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


def watch_steps(engine):
    """A list that gains each step's chunks, as (request index, start, end)."""
    steps, launch = [], engine._runner.launch

    def watched(chunks):
        steps.append([(chunk.request.index, chunk.start, chunk.end) for chunk in chunks])
        return launch(chunks)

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
                events.add("pre-empted")
            elif end - start > 1:
                events.add("chunked")
            reached[index] = end
    return events


EVERYTHING = {"mixed", "reused", "pre-empted", "chunked"}
