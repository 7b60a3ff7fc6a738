"""How a vocabulary is cut up, and the buffers that the kernels hand to one another."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe._utils.tensors import next_power_of_2

MAX_VOCAB = 2**22  # beyond it, one chunk no longer fits in a program's registers


@dataclass(frozen=True)
class Plan:
    """Compile-time sizes, chosen on an H100. None of them follows the batch."""

    logits: bool  # the scores are logits, not probabilities
    nothing: float  # the score of a token that cannot be drawn
    pdl: bool  # programmatic dependent launch
    width: int  # tokens in a chunk
    chunks: int  # in a row, padded to a power of two
    summarize_tile: int  # chunks that a program of each kernel reads at a time
    propose_tile: int
    finish_tile: int
    proposals: int = 4  # at p = 0.9, all fail in one row of 10000
    shortlist: int = 1024  # the most tokens that are ever sorted


@functools.cache
def plan_for(vocab: int, logits: bool, pdl: bool) -> Plan:
    span = max(next_power_of_2(vocab), 8192)
    width = max(128, span // 2048)  # a program holds one value per chunk in registers
    tiles = [tokens // width for tokens in (2048, 4096, 8192)]
    return Plan(logits, -torch.inf if logits else 0.0, pdl, width, span // width, *tiles)


class Scratch(NamedTuple):
    k: Tensor  # [B] 0 without top-k, 1 for the argmax, -1 if a setting is out of range
    p: Tensor  # [B] inf without top-p
    scale: Tensor  # [B] log2(e) / temperature
    reach: Tensor  # [B] how far below the top logit min-p keeps tokens
    stream: Tensor  # [B] seed and position, hashed
    maxima: Tensor  # [B, chunks] inf where a score is not allowed
    masses: Tensor  # [B, chunks] for logits, relative to the chunk's maximum
    plain_masses: Tensor  # [B, chunks] the same at temperature 1
    proposals: Tensor  # [B, proposals] keys
    before: Tensor  # [B, tiles, proposals] the mass that ranks before each
    limit: Tensor  # [B] the most mass that may rank before a kept token
    candidates: Tensor  # [B, chunks] the chunks that can still hold the token
    shortlist: Tensor  # [B, 2, shortlist] keys as found, and sorted


def new_scratch(scores: Tensor, plan: Plan) -> Scratch:
    def new(dtype: torch.dtype, size: int = 1) -> Tensor:
        return scores.new_empty(scores.shape[0] * size, dtype=dtype)

    return Scratch(
        k=new(torch.int32),
        p=new(torch.float32),
        scale=new(torch.float32),
        reach=new(torch.float32),
        stream=new(torch.int64),
        maxima=new(torch.float32, plan.chunks),
        masses=new(torch.float64, plan.chunks),
        plain_masses=new(torch.float32, plan.chunks if plan.logits else 1),
        proposals=new(torch.int64, plan.proposals),
        before=new(torch.float32, plan.chunks // plan.propose_tile * plan.proposals),
        limit=new(torch.float64),
        candidates=new(torch.int32, plan.chunks),
        shortlist=new(torch.int64, 2 * plan.shortlist),
    )
