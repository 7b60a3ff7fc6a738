"""Turns a call's prompts and parameters into requests, or says what is wrong with them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ep_moe.engine.requests import Request, SamplingParams, token_ids
from ep_moe.models.loading.vocabulary import Vocabulary

Prompts = Iterable[str | Sequence[int]]
Params = SamplingParams | Sequence[SamplingParams] | None

_RANK_STRIDE = 0x9E3779B97F4A7C15


def requests_of(prompts: Prompts, params: Params, vocabulary: Vocabulary, max_seq_len: int) -> list[Request]:
    if isinstance(prompts, (str, bytes, Mapping)) or not isinstance(prompts, Iterable):
        raise TypeError(f"prompts is a {type(prompts).__name__}, expected a list of prompts")
    prompts = list(prompts)
    # Ranks often share torch's seed, and would otherwise answer one prompt alike.
    offset = _RANK_STRIDE * dist.get_rank() if dist.is_initialized() else 0
    draws = torch.randint(2**62, (len(prompts),), device="cpu").tolist()
    requests = []
    for index, (prompt, own) in enumerate(zip(prompts, _for_each(params, len(prompts)), strict=True)):
        name = f"prompts[{index}]"
        tokens = vocabulary.encode(name, prompt, max_seq_len) if isinstance(prompt, str) else token_ids(name, prompt)
        if not tokens:
            raise ValueError(f"{name} is empty")
        if len(tokens) >= max_seq_len:
            raise ValueError(f"{name} has {len(tokens)} tokens, which leave no room below max_seq_len, {max_seq_len}")
        vocabulary.check(name, tokens)
        vocabulary.check("stop_token_ids", list(own.stop_token_ids))
        stops = frozenset([*own.stop_token_ids, *(() if own.ignore_eos else vocabulary.end_tokens)])
        seed = (draws[index] + offset if own.seed is None else own.seed) % 2**64
        longest = min(len(tokens) + own.max_tokens, max_seq_len)
        requests.append(Request(index, own, seed, stops, tokens, len(tokens), longest))
    return requests


def _for_each(params: Any, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not isinstance(params, (list, tuple)) or not all(isinstance(own, SamplingParams) for own in params):
        raise TypeError(f"params is {params!r:.80}, expected a SamplingParams, or a list with one for each prompt")
    if len(params) != count:
        raise ValueError(f"params has {len(params)} entries, expected one for each of the {count} prompts")
    return params
