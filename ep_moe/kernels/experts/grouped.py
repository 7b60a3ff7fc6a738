"""`grouped_gemm`: one differentiable linear layer per expert, over rows sorted by expert."""

from typing import Any

import torch
from torch import Tensor

from ep_moe._utils import checks
from ep_moe._utils.tensors import autocast
from ep_moe.kernels.common.ops import custom_op
from ep_moe.kernels.gemm.linear import linear
from ep_moe.kernels.gemm.mainloop import GroupedGemm
from ep_moe.kernels.gemm.weight_grad import bias_grad, empty_weight_grad, weight_grad_into
from ep_moe.kernels.routing.rows import zero_outside


def grouped_gemm(x: Tensor, weight: Tensor, offsets: Tensor, *, bias: Tensor | None = None) -> Tensor:
    """x [R, K], weight [E, N, K], offsets [E + 1], bias [E, N] -> [R, N].

    Rows `offsets[e]` to `offsets[e + 1]` go through expert e. Other rows are never read, and give zeros.
    """
    x, weight, bias = autocast(x), autocast(weight), autocast(bias)
    checks.check_shape("x", x, "rows", "K")
    checks.check_float("x", x)
    checks.check_range("the number of rows in x", x.shape[0], 0, checks.MAX_PAIRS)
    checks.check_shape("weight", weight, "experts", "N", x.shape[1])
    checks.check_expert_count("the number of experts in weight", weight.shape[0])
    checks.check_shape("offsets", offsets, weight.shape[0] + 1)
    checks.check_dtype("offsets", offsets, checks.INDEX_DTYPES)
    if bias is not None:
        checks.check_shape("bias", bias, *weight.shape[:2])
    checks.check_same_dtype(x=x, weight=weight, bias=bias)
    checks.check_operands(x=x, weight=weight, offsets=offsets, bias=bias)
    # A copy, because a scratch overwrites its offsets before backward reads them.
    return _grouped_gemm(x, weight, offsets.clone(memory_format=torch.contiguous_format), bias)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.has_bias = inputs[3] is not None and inputs[3].requires_grad
    ctx.save_for_backward(*inputs[:3])


def _backward(ctx: Any, d_out: Tensor) -> tuple:
    x, weight, offsets = ctx.saved_tensors
    d_out, offsets = d_out.contiguous(), offsets.contiguous()
    return (
        _grouped_gemm(d_out, weight.mT, offsets, None) if ctx.needs_input_grad[0] else None,
        _weight_grad(d_out, x, offsets, weight) if ctx.needs_input_grad[1] else None,
        None,
        _bias_grad(d_out, offsets) if ctx.has_bias else None,
    )


@custom_op("grouped_gemm", lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[1]), _backward, _save)
def _grouped_gemm(x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
    in_order = (offsets[1:] >= offsets[:-1]).all() & (offsets[0] >= 0) & (offsets[-1] <= len(x))
    checks.check_values(in_order, "offsets must not decrease, and must lie between 0 and the number of rows in x")
    out = linear(GroupedGemm(x, weight, offsets), bias)
    zero_outside(out, offsets)
    return out


@custom_op("grouped_weight_grad", lambda d_out, x, offsets, weight: empty_weight_grad(weight))
def _weight_grad(d_out: Tensor, x: Tensor, offsets: Tensor, weight: Tensor) -> Tensor:
    out = empty_weight_grad(weight)
    weight_grad_into(out, d_out, GroupedGemm(x, weight, offsets))
    return out


@custom_op("grouped_bias_grad", lambda d_out, offsets: d_out.new_empty(offsets.shape[0] - 1, d_out.shape[1]))
def _bias_grad(d_out: Tensor, offsets: Tensor) -> Tensor:
    return bias_grad(d_out, offsets)
