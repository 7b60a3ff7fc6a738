"""A step's inputs: its tokens, and how to sample from their logits."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ep_moe.engine.scheduler import Chunk
from ep_moe.kernels import sample_logits


@dataclass(frozen=True)
class Inputs:
    """A step's tokens and sampling parameters, all as int32, so that they reach the device in one copy."""

    tokens: Tensor  # [T]: an id, or ~slot for a token that the step before is still sampling
    state_slots: Tensor  # each request's slot, and -1 for padding
    # One entry for each token to sample:
    rows: Tensor  # the input token whose logits it takes
    slots: Tensor
    positions: Tensor
    top_k: Tensor
    top_p: Tensor  # from here on, the bits of fp32 values
    min_p: Tensor
    temperature: Tensor
    seeds: Tensor  # the bits of int64 values

    def sample(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The ids and their log-probabilities."""
        return sample_logits(
            logits, self.top_k, self.top_p.view(torch.float32), temperature=self.temperature.view(torch.float32),
            min_p=self.min_p.view(torch.float32), seeds=self.seeds.view(torch.int64), positions=self.positions,
        )  # fmt: skip


def inputs_of(chunks: list[Chunk], padded_size: int | None = None, padding_slot: int = 0) -> Inputs:
    """With `padded_size`, the tokens, requests and samples are each padded to that many."""
    tokens: list[int] = []
    state_slots, samples = [chunk.request.slot for chunk in chunks], []
    for request, start, end, sampled, _, _, _ in chunks:
        tokens += request.tokens[start:end] or [~request.slot]
        if sampled:
            params = request.params
            floats = params.top_p, params.min_p, params.temperature
            samples.append((len(tokens) - 1, request.slot, end, min(params.top_k, 2**31 - 1), *floats, request.seed))
    if padded_size is not None:
        tokens += [0] * (padded_size - len(tokens))
        state_slots += [-1] * (padded_size - len(state_slots))
        samples += [(0, padding_slot, 0, 0, 1.0, 0.0, 0.0, 0)] * (padded_size - len(samples))
    dtypes = (*[np.int32] * 6, *[np.float32] * 3, np.uint64)
    columns = [tokens, state_slots, *(zip(*samples, strict=True) if samples else [()] * 8)]
    arrays = (np.array(column, dtype).view(np.int32) for column, dtype in zip(columns, dtypes, strict=True))
    return Inputs(*map(torch.from_numpy, arrays))
