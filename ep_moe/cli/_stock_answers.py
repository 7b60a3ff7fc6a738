"""For families that the Engine lacks: transformers' `generate` on all ranks in step, each with its own prompts."""

from collections.abc import Generator
from typing import Any

import torch
from transformers import GenerationConfig

from ep_moe.cli._answers import News
from ep_moe.cli._errors import CommandError
from ep_moe.cli._job import Job
from ep_moe.cli._prompts import Prompt
from ep_moe.engine import SamplingParams
from ep_moe.models.vocabulary import Vocabulary, end_tokens

_LARGEST_BATCH = 16  # transformers pads the cache to the longest prompt, and does not size it from free memory


def check_stock_can(prompts: list[Prompt], params: SamplingParams, why_no_engine: str) -> None:
    if params.logprobs:
        raise CommandError(f"--logprobs needs the Engine: {why_no_engine}")
    for prompt in prompts:
        if prompt.settings:
            raise CommandError(f'"{min(prompt.settings)}" in {prompt.place} needs the Engine: {why_no_engine}')


def stock_answers(
    model: Any, tokenizer: Any, prompts: list[list[int]], params: SamplingParams, max_batch_size: int, job: Job
) -> Generator[News, None, None]:
    """On every rank, a batch at a time."""
    stops = list(end_tokens(model.generation_config, model.config, tokenizer))
    vocabulary = Vocabulary(len(tokenizer), tuple(stops), tokenizer)
    # Only the end tokens come from the checkpoint: its other settings change the answers, or put ranks out of step.
    sampling = {"do_sample": True, "temperature": params.temperature, "top_k": params.top_k, "top_p": params.top_p}
    # Padding is masked before a prompt, and cut off after an answer.
    settings = {"eos_token_id": stops or None, "pad_token_id": 0} | (sampling if params.temperature else {})
    model.generation_config = GenerationConfig(**settings)
    if params.seed is not None:
        torch.manual_seed((params.seed + job.rank) % 2**64)
    size = min(max_batch_size, _LARGEST_BATCH) * job.world
    for start in range(0, len(prompts), size):
        batch = prompts[start : start + size]
        if mine := batch[job.rank :: job.world]:
            rows = _continue(model, mine, params.max_tokens, job)
        else:  # Finish at once on a one-token prompt, and then serve the others.
            rows = _continue(model, [batch[0][:1]], 1, job)
        if None in (shares := job.gather(rows)):
            raise FloatingPointError
        answers = {
            start + index: _answer(vocabulary, prompt, shares[index % job.world][index // job.world])
            for index, prompt in enumerate(batch)
        }
        yield News(sum(len(answer["token_ids"]) for answer in answers.values()), answers)


def _continue(model: Any, prompts: list[list[int]], max_new_tokens: int, job: Job) -> Any:
    """The new tokens of each prompt, padded at the end. None if some logits were not finite."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    peaks = []

    def watch(tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        peaks.append(logits.amax(1))
        return logits.where(peaks[-1].isfinite()[:, None], 0)  # sampling would raise, and on this rank alone

    # With synced_gpus, a rank that has finished goes on running forward passes: the others still need its experts.
    out = model.generate(
        input_ids=ids, attention_mask=mask, max_new_tokens=max_new_tokens, synced_gpus=job.world > 1,
        logits_processor=[watch],
    )  # fmt: skip
    return out[:, width:].tolist() if torch.cat(peaks).isfinite().all() else None


def _answer(vocabulary: Vocabulary, prompt: list[int], row: list[int]) -> dict[str, Any]:
    end = next((index for index, token in enumerate(row) if token in vocabulary.end_tokens), len(row))
    text = vocabulary.decode(row[:end], vocabulary.context_of(prompt))
    return {"text": text, "token_ids": row[: end + 1], "finish_reason": "stop" if end < len(row) else "length"}
