"""A step's samples: the tokens on their way to the host, and the second draw for requests with further options."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ep_moe.attention.metadata import upload
from ep_moe.engine.inputs import inputs_of
from ep_moe.engine.logits import LogitsProcessor, Scores, score
from ep_moe.engine.requests import Request, TopLogprobs
from ep_moe.engine.scheduler import Chunk


@dataclass
class Samples:
    """A step's sampled tokens, on their way to the host."""

    requests: list[Request]
    ids: Tensor
    logprobs: Tensor
    arrived: Any  # a CUDA event, or None
    hidden: Tensor  # [T, H] on the device, until the next step overwrites it
    resampled: list[tuple[list[Request], Scores]] = field(default_factory=list)
    scored: list[tuple[list[Request], list[int], Scores]] = field(default_factory=list)  # with each row's position

    def wait(self) -> list[tuple[Request, int, float, TopLogprobs | None]]:
        """It also fills in the prompts' log-probabilities."""
        if self.arrived is not None:
            self.arrived.synchronize()
        for requests, positions, scores in self.scored:
            for request, position, (_, logprob, top) in zip(requests, positions, scores.rows(requests), strict=True):
                prompt: Any = request.prompt_scores
                prompt.logprobs[position] = logprob
                if top is not None:
                    prompt.top_logprobs[position] = top
        rows: dict[Request, tuple[int, float, TopLogprobs | None]] = {
            request: (token, logprob, None)
            for request, token, logprob in zip(self.requests, self.ids.tolist(), self.logprobs.tolist(), strict=False)
        }
        for requests, scores in self.resampled:
            rows.update(zip(requests, scores.rows(requests), strict=True))
        return [(request, *row) for request, row in rows.items()]


def draw(logits: Tensor, requests: list[Request], processor: LogitsProcessor, exact: bool = False) -> Scores:
    """The next token of each request, with all its options. Their earlier tokens must have reached the host."""
    inputs = inputs_of([Chunk(request, len(request.tokens) - 1, len(request.tokens), True) for request in requests])
    inputs = upload(inputs, functools.partial(torch.empty, dtype=torch.int32, device=logits.device))
    ids, drawn = inputs.sample(processor(logits, requests))
    scores = score(logits, ids, requests, exact)
    scores.logprobs.masked_fill_(drawn.isnan(), torch.nan)
    return scores
