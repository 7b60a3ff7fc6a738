"""The entropy of a language model's predictions, in chunks, so that the logits of all tokens never exist."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ep_moe._utils.tensors import widen
from ep_moe.hf.fusion.logits import HeadOperands

_CHUNK_LOGITS = 2**26


def entropy(logits: Tensor) -> Tensor:
    """[..., V] -> [...]."""
    logprobs = widen(logits).log_softmax(-1)
    return -(logprobs.exp() * logprobs.clamp(min=-1e30)).sum(-1)  # a masked token's -inf would give NaN


def head_entropy(operands: HeadOperands, rows: Tensor, scale: float, softcap: float | None) -> Tensor:
    """Of the logits that `linear_cross_entropy` would take for the tokens `rows`. Backward computes them again."""

    def of_chunk(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):  # the head has cast its operands
            logits = scale * widen(F.linear(hidden, weight, bias))
        return entropy(logits if softcap is None else softcap * torch.tanh(logits / softcap))

    chunks = operands.hidden.flatten(0, -2)[rows].split(max(_CHUNK_LOGITS // len(operands.weight), 1))
    return torch.cat(
        [checkpoint(of_chunk, chunk, operands.weight, operands.bias, use_reentrant=False) for chunk in chunks]
    )
