"""Exact mode's log-probabilities: logits [R, V] and ids [R, n] -> fp32 [R, n]. No backward.

Softmax's sum is taken in fixed point. Integers add alike in any order, so the result does not depend on how the logits
are laid out, or on whether they come in 16 bits or already widened.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import next_power_of_2
from ep_moe.kernels.common.runtime import launch, use_kernel

_ONE = tl.constexpr(2.0**40)  # the sum for the sampler's largest vocabulary, 2²², fits in 63 bits


def exact_logprobs(logits: Tensor, ids: Tensor, scale: float = 1.0) -> Tensor:
    """Under the logits times `scale`, whose rows are contiguous. A row with NaN or +inf gives NaN."""
    chosen = logits.gather(1, ids.long()).float() * scale
    return (chosen - _log_sum_exp(logits, scale)[:, None]).float()


def _log_sum_exp(logits: Tensor, scale: float) -> Tensor:
    """fp64 [R]."""
    if not use_kernel(logits):
        values = (logits.float() * scale).double()
        top = values.amax(1)
        total = values.sub_(top[:, None]).exp_().mul_(_ONE.value).round_().long().sum(1)
        return (top + (total.double() / _ONE.value).log()).where(top.isfinite(), torch.nan)
    out, block = logits.new_empty(len(logits), dtype=torch.float64), min(next_power_of_2(logits.shape[1]), 8192)
    launch(
        _log_sum_exp_kernel, len(logits), logits, out, logits, logits.stride(0), scale,
        VOCABULARY=logits.shape[1], BLOCK=block, num_warps=max(block // 512, 1), enable_fp_fusion=False,
    )  # fmt: skip
    return out


@triton.jit
def _log_sum_exp_kernel(out, logits, stride, scale, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    logits += tl.program_id(0).to(tl.int64) * stride
    lane, tops = tl.arange(0, BLOCK), tl.full((BLOCK,), -float("inf"), tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        values = tl.load(logits + first + lane, first + lane < VOCABULARY, -float("inf")).to(tl.float32) * scale
        tops = tl.maximum(tops, tl.where(values == values, values, float("inf")))
    top, totals = tl.max(tops), tl.zeros((BLOCK,), tl.int64)
    if tl.abs(top) < float("inf"):
        for step in range(tl.cdiv(VOCABULARY, BLOCK)):  # from the end, which is still in L2
            column = (tl.cdiv(VOCABULARY, BLOCK) - 1 - step) * BLOCK + lane
            values = tl.load(logits + column, column < VOCABULARY, -float("inf")).to(tl.float32) * scale
            totals += (tl.exp(values - top) * _ONE + 0.5).to(tl.int64)
        tl.store(out + tl.program_id(0), top.to(tl.float64) + tl.log(tl.sum(totals).to(tl.float64) / _ONE))
    else:
        tl.store(out + tl.program_id(0), float("nan"))
