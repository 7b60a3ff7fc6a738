"""For families that the Engine lacks: transformers' `generate` on all ranks in step, each with its own prompts.

transformers only computes the logits. The Engine's sampler draws from them and its requests say when they end, so
every setting means the same on both paths.
"""

import math
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ep_moe.cli.errors import CommandError, describe
from ep_moe.cli.generate.answers import Collector
from ep_moe.cli.job import Job
from ep_moe.engine import SamplingParams
from ep_moe.engine.logits import LogitsProcessor
from ep_moe.engine.requests import NOT_FINITE, Progress, Request, requests_of
from ep_moe.engine.samples import draw
from ep_moe.models.loading.vocabulary import Vocabulary

_LARGEST_BATCH = 16  # transformers pads the KV cache to the longest prompt, and does not size it from free memory


class _BatchEndedError(Exception):
    """Leaves `generate` after the same forward pass on all ranks. Its own check may come a step late on some."""


def run_transformers(
    model: Any,
    vocabulary: Vocabulary,
    max_batch_size: int,
    job: Job,
    prompts: list[list[int]],
    params: list[SamplingParams],
    collector: Collector,
) -> None:
    """On every rank, a batch at a time."""
    model.generation_config = GenerationConfig()  # the checkpoint's would change the answers, or put ranks out of step
    requests, size = requests_of(prompts, params, vocabulary, sys.maxsize), min(max_batch_size, _LARGEST_BATCH)
    for number in range(max(job.gather(math.ceil(len(requests) / size)))):
        if not _run_batch(model, requests[number * size : (number + 1) * size], collector, job):
            break


def _run_batch(model: Any, batch: list[Request], collector: Collector, job: Job) -> bool:
    """Return whether to go on. A rank that has finished runs forward passes too: the others need its experts."""
    goes_on, processor = True, LogitsProcessor(len(batch))
    for slot, request in enumerate(batch):
        request.slot = slot

    def choose(_ids: Tensor, logits: Tensor) -> Tensor:
        nonlocal goes_on
        ids, progress = logits.argmax(1), Progress()
        if running := [request for request in batch if request.finish_reason is None]:
            rows = [request.slot for request in running]
            scores = draw(logits[rows].float(), running, processor)
            ids[rows] = scores.ids
            for request, row in zip(running, scores.rows(running), strict=True):
                request.add(*row)
                if request.error != NOT_FINITE:
                    progress.append((request, request.completion() if request.finish_reason else None))
        failed = any(request.error == NOT_FINITE for request in batch)
        goes_on, is_running = collector.add(progress), any(request.finish_reason is None for request in batch)
        failures, busy = zip(*job.gather((failed, is_running)), strict=True)
        if any(failures):
            raise FloatingPointError
        if not (goes_on and any(busy)):
            raise _BatchEndedError
        return torch.zeros_like(logits).scatter_(1, ids[:, None], 1)

    prompts = [request.tokens for request in batch] or [[0]]
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    steps = max(job.gather(max((request.params.max_tokens for request in batch), default=1)))
    try:
        model.generate(
            input_ids=ids, attention_mask=mask, max_new_tokens=steps, synced_gpus=False, logits_processor=[choose]
        )
    except _BatchEndedError:
        pass
    except (AttributeError, LookupError, TypeError, ValueError) as error:  # such as a setting that its config lacks
        raise CommandError(f"transformers cannot run this {model.config.model_type}: {describe(error)}") from error
    return goes_on
