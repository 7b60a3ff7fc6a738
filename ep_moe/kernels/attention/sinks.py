"""Adds sinks to the results of an attention kernel that has none: out [T, N, V], and the log-sum-exp [N, T].

A head's sink is one more score in softmax's sum, with no value. Both functions read `out` once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2, widen
from ep_moe.kernels.common.ops import needs_custom_op
from ep_moe.kernels.common.runtime import launch, use_kernel


def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    factors = torch.sigmoid(lse - sinks[:, None]).T.contiguous()
    if use_kernel(out) and not needs_custom_op(out):
        scaled = out.new_empty(out.shape)
        _launch(_scale_rows_kernel, out.contiguous(), factors, scaled)
    else:
        scaled = (out * factors[..., None]).to(out.dtype)
    return scaled, torch.logaddexp(lse, widen(sinks)[:, None])


def sinks_grad(d_out: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """From the results of `add_sinks`."""
    if use_kernel(out) and not needs_custom_op(out, d_out):
        products = lse.new_empty(out.shape[:2])
        _launch(_dot_rows_kernel, out.contiguous(), d_out.contiguous(), products)
    else:
        products = (widen(d_out) * out).sum(2)
    return -((sinks[:, None] - lse).exp() * products.T).sum(1)


def _launch(kernel: object, out: Tensor, *others: Tensor) -> None:
    rows, block = out.shape[0] * out.shape[1], next_power_of_2(out.shape[2])
    height = max(4096 // block, 1)
    launch(kernel, cdiv(rows, height), out, out, *others, rows, WIDTH=out.shape[2], ROWS=height, BLOCK=block)


@triton.jit
def _block(rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    return row, row[:, None] * WIDTH + column, (row[:, None] < rows) & (column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _scale_rows_kernel(out, factors, scaled, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row, at, inside = _block(rows, WIDTH, ROWS, BLOCK)
    tl.store(scaled + at, tl.load(out + at, inside) * tl.load(factors + row, row < rows)[:, None], inside)


@triton.jit(do_not_specialize=["rows"])
def _dot_rows_kernel(out, d_out, products, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row, at, inside = _block(rows, WIDTH, ROWS, BLOCK)
    terms = tl.load(out + at, inside, 0.0).to(tl.float32) * tl.load(d_out + at, inside, 0.0).to(tl.float32)
    tl.store(products + row, tl.sum(terms, 1), row < rows)
