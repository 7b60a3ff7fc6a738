"""Turns TRL's arguments into ours, and refuses by name those that cannot work."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ep_moe.engine import SamplingParams
from ep_moe.training.pretrained import from_pretrained

_ON_THE_ENGINE = "rollouts run on ep_moe's Engine"
_REFUSED = {
    "use_vllm": _ON_THE_ENGINE,
    "use_transformers_continuous_batching": _ON_THE_ENGINE,
    "transformers_continuous_batching_config": _ON_THE_ENGINE,
    "cache_implementation": _ON_THE_ENGINE,
    "cast_lm_head_to_fp32": "the Engine's head would still be in 16 bits",
}
# Of `generation_kwargs`, by transformers' names and by those of SamplingParams.
_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    "eos_token_id": "stop_token_ids",
}
_PASSED = {*_RENAMED.values(), "top_k", "top_p", "min_p", "logit_bias", "json_schema"}
_PASSED |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}
NO_LIMIT = 2**30  # as `max_tokens`
_NEVER = -1e4  # the lowest `logit_bias`


def check_arguments(args: Any, given: Mapping[str, Any]) -> None:
    """`given` are the trainer's own, by name."""
    if given.get("rollout_func") is not None:
        raise ValueError(f"rollout_func cannot be used: {_ON_THE_ENGINE}")
    if given.get("quantization_config") is not None:
        raise ValueError("quantization_config cannot be used: pass quantize to ep_moe.from_pretrained")
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            raise ValueError(f"{name} cannot be used: {reason}")
    for field in dataclasses.fields(args):
        is_set = field.name.startswith("vllm_") and getattr(args, field.name) != field.default
        if is_set and field.name != "vllm_importance_sampling_correction":  # which is off without vLLM in any case
            raise ValueError(f"{field.name} would have no effect: {_ON_THE_ENGINE}, which takes engine_options")
    if not args.temperature > 0:
        raise ValueError(f"temperature is {args.temperature}, expected a positive number: the loss divides by it")
    sampling_params(args, [])


def check_only_text(examples: Iterable[Mapping[str, Any]]) -> None:
    for example in examples:
        for column in ("image", "images"):
            if example.get(column):
                raise ValueError(f"the data's column '{column}' holds images, but the Engine takes only text")
        messages = example["prompt"] if isinstance(example.get("prompt"), list) else []
        for parts in (message["content"] for message in messages if isinstance(message.get("content"), list)):
            if kinds := {part["type"] for part in parts} - {"text"}:
                raise ValueError(f"a prompt has a part of type '{min(kinds)}', but the Engine takes only text")


def sampling_params(args: Any, end_tokens: list[int]) -> SamplingParams:
    """A completion ends at TRL's `end_tokens`, which include the model's own."""
    settings = {name: getattr(args, name) for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
    settings |= {"max_tokens": args.max_completion_length, "stop_token_ids": end_tokens}
    extra = dict(args.generation_kwargs or {})
    suppressed = dict.fromkeys(extra.pop("suppress_tokens", None) or (), _NEVER)
    for name, value in extra.items():
        if _RENAMED.get(name, name) in _PASSED:
            settings[_RENAMED.get(name, name)] = value
        elif (name, value) not in (("do_sample", True), ("temperature", args.temperature)):
            known = ", ".join(sorted({*_RENAMED, *_PASSED, "suppress_tokens"}))
            raise ValueError(f"generation_kwargs has {name}={value!r}, expected only {known}")
    if suppressed:
        settings["logit_bias"] = {**(settings.get("logit_bias") or {}), **suppressed}
    if isinstance(settings["stop_token_ids"], int):
        settings["stop_token_ids"] = [settings["stop_token_ids"]]
    settings = {"max_tokens": NO_LIMIT} | {name: value for name, value in settings.items() if value is not None}
    return SamplingParams(**settings, ignore_eos=True, logprobs=True)


def load_model(name: str, options: Mapping[str, Any]) -> Any:
    """`options` are TRL's `model_init_kwargs`, whose dtype is fp32 by default, and may be a name."""
    dtype = options.get("dtype", torch.float32)
    if isinstance(dtype, str):
        dtype = None if dtype == "auto" else getattr(torch, dtype, dtype)
    return from_pretrained(name, **{**options, "dtype": dtype})
