"""Runs transformers' `generate` on all ranks in step, each with its share of the prompts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from ep_moe.cli._job import Job

# Prompts that a rank runs at once. It bounds the KV cache, however long the prompt file is.
_BATCH = 16


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]
    finish_reason: str  # "stop" or "length"


def answer_all(
    model: Any, tokenizer: Any, prompts: list[list[int]], job: Job, *, max_new_tokens: int, temperature: float
) -> Iterator[Answer]:
    """Yield every prompt's answer, in order, on every rank."""
    stops = model.generation_config.eos_token_id
    stops = tokenizer.eos_token_id if stops is None else stops
    stops = [stops] if isinstance(stops, int) else list(stops or [])
    # Only the end tokens come from the checkpoint: its other settings change the answers, or put ranks out of step.
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature > 0 else {}
    # Padding is masked before a prompt, and cut off after an answer.
    model.generation_config = GenerationConfig(eos_token_id=stops or None, pad_token_id=0, **sampling)
    for start in range(0, len(prompts), _BATCH * job.world):
        batch = prompts[start : start + _BATCH * job.world]
        if mine := batch[job.rank :: job.world]:
            rows = _continue(model, mine, max_new_tokens, job)
        else:  # Finish at once on a one-token prompt, and then serve the others.
            rows = _continue(model, [batch[0][:1]], 1, job)
        shares = job.gather(rows)
        for index in range(len(batch)):
            yield _answer(tokenizer, shares[index % job.world][index // job.world], stops)


def _continue(model: Any, prompts: list[list[int]], max_new_tokens: int, job: Job) -> list[list[int]]:
    """The new tokens of each prompt, padded at the end."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    # With synced_gpus, a rank that has finished goes on running forward passes: the others still need its experts.
    out = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=max_new_tokens, synced_gpus=job.world > 1)
    return out[:, width:].tolist()


def _answer(tokenizer: Any, row: list[int], stops: list[int]) -> Answer:
    end = next((index for index, token in enumerate(row) if token in stops), len(row))
    text = tokenizer.decode(row[:end], skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return Answer(text, row[: end + 1], "stop" if end < len(row) else "length")
