"""A step's tokens and sampling settings, as int32 tensors that reach the device in one copy."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ep_moe.engine.scheduler import Chunk


@dataclass(frozen=True)
class Inputs:
    tokens: Tensor  # [T]: an id, or ~seat for a token that the step before is still sampling
    states: Tensor  # each request's seat, and -1 for padding
    # One entry for each token to sample:
    rows: Tensor  # the input token whose logits it takes
    seats: Tensor
    positions: Tensor
    top_k: Tensor
    top_p: Tensor  # from here on, the bits of fp32 values
    min_p: Tensor
    temperature: Tensor
    seeds: Tensor  # and of int64 ones


def inputs_of(chunks: list[Chunk], padded_size: int | None, spare_seat: int) -> Inputs:
    """With `padded_size`, the tokens, requests and samples are that many."""
    tokens: list[int] = []
    states, samples = [chunk.request.seat for chunk in chunks], []
    for request, start, end, sampled, _, _ in chunks:
        tokens += request.tokens[start:end] or [~request.seat]
        if sampled:
            params = request.params
            floats = params.top_p, params.min_p, params.temperature
            samples.append((len(tokens) - 1, request.seat, end, min(params.top_k, 2**31 - 1), *floats, request.seed))
    if padded_size is not None:
        tokens += [0] * (padded_size - len(tokens))
        states += [-1] * (padded_size - len(states))
        samples += [(0, spare_seat, 0, 0, 1.0, 0.0, 0.0, 0)] * (padded_size - len(samples))
    dtypes = (*[np.int32] * 6, *[np.float32] * 3, np.uint64)
    columns = [tokens, states, *(zip(*samples, strict=True) if samples else [()] * 8)]
    arrays = (np.array(column, dtype).view(np.int32) for column, dtype in zip(columns, dtypes, strict=True))
    return Inputs(*map(torch.from_numpy, arrays))
