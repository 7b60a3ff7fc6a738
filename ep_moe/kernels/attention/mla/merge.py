"""Merges the attention states of two disjoint sets of keys: out [T, N, D] and lse [T, N] of each, in one pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils import checks
from ep_moe._utils.tensors import cdiv, next_power_of_2
from ep_moe.kernels.common.ops import custom_op
from ep_moe.kernels.common.runtime import launch, use_kernel


def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Return `(out, lse)` over both parts' keys. No backward.

    A part whose lse is -inf is empty, and its out is not used. Two empty parts give 0 and -inf.
    The result has the dtype of `out_a`, which may be fp32 beside a 16-bit `out_b`, to merge many parts in turn.
    """
    checks.check_shape("out_a", out_a, "tokens", "heads", "width")
    checks.check_float("out_a", out_a)
    checks.check_shape("out_b", out_b, *out_a.shape)
    checks.check_dtype("out_b", out_b, checks.FLOAT_DTYPES if out_a.dtype == torch.float32 else (out_a.dtype,))
    for name, lse in (("lse_a", lse_a), ("lse_b", lse_b)):
        checks.check_shape(name, lse, *out_a.shape[:2])
        checks.check_dtype(name, lse, (torch.promote_types(out_a.dtype, torch.float32),))
    checks.check_operands(out_a=out_a, lse_a=lse_a, out_b=out_b, lse_b=lse_b)
    return _merge(out_a, lse_a, out_b, lse_b)


def _empty_merged(out_a: Tensor, lse_a: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape)


@custom_op("merge_attention", _empty_merged)
def _merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = _empty_merged(out_a, lse_a)
    if not use_kernel(out_a):
        torch.logaddexp(lse_a, lse_b, out=lse)

        def weighted(part: Tensor, part_lse: Tensor) -> Tensor:
            return (part * (part_lse - lse).exp()[..., None]).where(part_lse[..., None] != -torch.inf, 0.0)

        return out.copy_(weighted(out_a, lse_a) + weighted(out_b, lse_b)), lse
    columns = min(512, next_power_of_2(out.shape[2]))
    rows = 2048 // columns
    parts = [tensor.contiguous() for tensor in (out_a, lse_a, out_b, lse_b)]
    launch(
        _merge_kernel, cdiv(lse.numel(), rows), out, out, lse, *parts, lse.numel(),
        WIDTH=out.shape[2], ROWS=rows, COLUMNS=columns,
    )  # fmt: skip
    return out, lse


@triton.jit(do_not_specialize=["rows"])
def _merge_kernel(
    out, lse, out_a, lse_a, out_b, lse_b, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    a, b = tl.load(lse_a + row, row < rows, other=0.0), tl.load(lse_b + row, row < rows, other=0.0)
    has_a, has_b = a != -float("inf"), b != -float("inf")
    peak = tl.where(has_a | has_b, tl.maximum(a, b), 0.0)
    weight_a, weight_b = tl.exp(a - peak), tl.exp(b - peak)
    total = tl.where(has_a | has_b, weight_a + weight_b, 1.0)
    tl.store(lse + row, tl.where(has_a | has_b, peak + tl.log(total), -float("inf")), row < rows)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < WIDTH)
        part_a = tl.load(out_a + row * WIDTH + column, inside & has_a, other=0.0).to(tl.float32)
        part_b = tl.load(out_b + row * WIDTH + column, inside & has_b, other=0.0).to(tl.float32)
        tl.store(out + row * WIDTH + column, part_a * (weight_a / total) + part_b * (weight_b / total), inside)
