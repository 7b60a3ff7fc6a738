"""What some requests need beyond the sampler: logit bias, penalties, masks, and the likeliest tokens.

R requests, V vocabulary. It runs eagerly and on one rank alone, and never waits for the device.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ep_moe.attention.metadata import upload
from ep_moe.engine.requests import Request, TopLogprobs
from ep_moe.kernels.dense.logprobs import exact_logprobs


class Scores(NamedTuple):
    """A token for each row, with log-probabilities under the model's own logits."""

    ids: Tensor  # [R]
    logprobs: Tensor
    top_ids: Tensor  # [R, the most that any row asks for], likeliest first
    top_logprobs: Tensor

    def to_host(self) -> "Scores":
        return Scores(*(tensor.to("cpu", non_blocking=True) for tensor in self))

    def rows(self, requests: Sequence[Request]) -> list[tuple[int, float, TopLogprobs | None]]:
        rows = []
        for request, token, logprob, ids, logprobs in zip(requests, *(part.tolist() for part in self), strict=True):
            count = request.params.top_logprobs
            rows.append((token, logprob, dict(zip(ids[:count], logprobs, strict=False)) if count else None))
        return rows


def score(logits: Tensor, ids: Tensor, requests: Sequence[Request], exact: bool) -> Scores:
    count = min(max(request.params.top_logprobs for request in requests), logits.shape[1])
    if exact:  # `topk` would settle ties by the batch's shape
        top_ids = logits.argsort(dim=1, descending=True, stable=True)[:, :count] if count else ids[:, None][:, :0]
        logprobs = exact_logprobs(logits, torch.cat([ids[:, None], top_ids], 1))
        return Scores(ids, logprobs[:, 0], top_ids, logprobs[:, 1:])
    logprobs = logits.log_softmax(1)
    top = logprobs.topk(count)
    return Scores(ids, logprobs.gather(1, ids.long()[:, None])[:, 0], top.indices, top.values)


class LogitsProcessor:
    """For requests whose tokens have all reached the host."""

    def __init__(self, num_slots: int) -> None:
        # [slots, V], made when first needed: twice a token's count among the new ones, plus 1 if the prompt has it.
        self._counts: Tensor | None = None
        self._counted: list[tuple[Request | None, int]] = [(None, 0)] * num_slots  # whose tokens, and how many

    def __call__(self, logits: Tensor, requests: Sequence[Request]) -> Tensor:
        """fp32 [R, V], which stay as they are."""
        logits, rows = logits.clone(), list(enumerate(requests))
        flat, vocab = logits.view(-1), logits.shape[1]
        if biased := [(row, *request.bias) for row, request in rows if request.params.logit_bias]:
            places = np.concatenate([row * vocab + tokens for row, tokens, _ in biased])
            index, bits = to_device(logits.device, places, np.concatenate([own for *_, own in biased]).view(np.int32))
            flat[index] += bits.view(torch.float32)
        if penalized := [(row, request) for row, request in rows if request.has_penalties]:
            self._penalize(logits, *zip(*penalized, strict=True))
        if early := [row * vocab + token for row, own in rows if not own.may_stop for token in own.stop_tokens]:
            flat.index_fill_(0, to_device(logits.device, early)[0].long(), -torch.inf)
        if masks := [(row, request.grammar.allowed()) for row, request in rows if request.grammar is not None]:
            index, words = to_device(logits.device, *zip(*masks, strict=True))
            bits = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=logits.device)
            logits[index] = logits[index].masked_fill_(bits.flatten(1)[:, :vocab] & 1 == 0, -torch.inf)
        return logits

    def _penalize(self, logits: Tensor, rows: Sequence[int], requests: Sequence[Request]) -> None:
        if self._counts is None:
            self._counts = logits.new_zeros(len(self._counted), logits.shape[1], dtype=torch.int32)
        updates: list[tuple[int, int, int]] = []
        for request in requests:
            owner, counted = self._counted[request.slot]
            if owner is not request:
                self._counts[request.slot].zero_()
                updates += [(request.slot, token, 1) for token in set(request.prompt)]
                counted = request.prompt_length
            updates += [(request.slot, token, 2) for token in request.tokens[counted:]]
            self._counted[request.slot] = request, len(request.tokens)
        params = [request.params for request in requests]
        penalties = [(own.repetition_penalty, own.presence_penalty, own.frequency_penalty) for own in params]
        index, slots, changes, bits = to_device(
            logits.device, rows, [request.slot for request in requests], np.array(updates).reshape(-1, 3),
            np.array(penalties, np.float32).view(np.int32),
        )  # fmt: skip
        self._counts.view(-1).index_add_(0, changes[:, 0].long() * logits.shape[1] + changes[:, 1], changes[:, 2])
        repetition, presence, frequency = bits.view(torch.float32).split(1, 1)
        counts, own = self._counts[slots], logits[index]
        own = own.where(counts == 0, torch.where(own < 0, own * repetition, own / repetition))
        counts >>= 1
        logits[index] = own.sub_(presence * (counts > 0)).sub_(frequency * counts)


def to_device(device: torch.device, *columns: Any) -> tuple[Tensor, ...]:
    """Each as int32, all in one copy."""
    tensors = tuple(torch.from_numpy(np.array(column, np.int32)) for column in columns)
    return upload(tensors, functools.partial(torch.empty, dtype=torch.int32, device=device))
