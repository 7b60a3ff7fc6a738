"""Exact mode's linear layer: x [..., K] times weight [N, K]. A row's bits do not depend on the other rows.

cuBLAS splits K for some shapes. Here one accumulator takes all of K in order, whatever the tile. Backward is cuBLAS's.
"""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, needs_grad
from ep_moe.kernels.common.exact import product
from ep_moe.kernels.common.ops import contiguous
from ep_moe.kernels.common.pdl import launch_pdl, pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import gpu_of, use_kernel
from ep_moe.kernels.gemm.blocks import grouped_order
from ep_moe.kernels.gemm.plan import make_plan
from ep_moe.kernels.gemm.tiles import Tiles

# From the largest to the smallest. With no split of K, only small tiles fill the card for a small result.
_HOPPER = Tiles(128, 256, 64, 8, 4), Tiles(128, 128, 64, 8, 5), Tiles(64, 64, 128, 4, 5), Tiles(16, 32, 256, 2, 5)
_PORTABLE = Tiles(128, 128, 64, 8, 3), Tiles(64, 64, 64, 4, 3), Tiles(16, 32, 128, 2, 3)
_FP32 = (Tiles(32, 64, 32, 4, 2),)


def exact_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, wide: bool = False) -> Tensor:
    """Differentiable. With `wide`, the result is fp32."""
    rows = x.reshape(-1, x.shape[-1])
    out = _Linear.apply(rows, weight, bias, wide) if needs_grad(x, weight, bias) else _forward(rows, weight, bias, wide)
    return out.view(*x.shape[:-1], len(weight))


def low_rank_update(x: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """What LoRA adds to a linear layer's result."""
    return exact_linear(exact_linear(x, a.to(x.dtype)) * scale, b.to(x.dtype))


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, wide: bool) -> Tensor:
    out = x.new_empty(len(x), len(weight), dtype=torch.float32 if wide else x.dtype)
    linear_into(out, x, weight, bias)
    return out


def linear_into(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    """`out` [T, N] may have padded rows."""
    if x.dtype != weight.dtype:
        raise ValueError(f"exact mode needs all weights in one dtype, but one has {weight.dtype} and not {x.dtype}")
    if not use_kernel(x):
        out.copy_(product(x, weight) if bias is None else product(x, weight) + bias)
        return
    (rows, columns), tiles = out.shape, tiles_for(x, len(weight))
    launch_pdl(
        _linear_kernel, cdiv(rows, tiles.m) * cdiv(columns, tiles.n), x,
        out, out.stride(0), x.contiguous(), weight.contiguous(), contiguous(bias), rows, columns,
        make_plan(tiles, depth=x.shape[1]), **tiles.launch_options,
    )  # fmt: skip


def tiles_for(x: Tensor, columns: int) -> Tiles:
    """The largest that the rows fill, and of which there are enough for half of the card."""
    gpu = gpu_of(x.device)
    *larger, smallest = _FP32 if x.itemsize == 4 else _HOPPER if gpu.mma == "wgmma" else _PORTABLE
    fitting = (
        tiles
        for tiles in larger
        if 2 * len(x) > tiles.m and 2 * cdiv(len(x), tiles.m) * cdiv(columns, tiles.n) >= gpu.multiprocessors
    )
    tiles = next(fitting, smallest)
    return replace(tiles, stages=gpu.stages(tiles.stages))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, wide: bool) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _forward(x, weight, bias, wide)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        (x, weight), (want_x, want_weight, want_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        d_out = d_out.to(weight.dtype)
        d_x, d_weight = d_out @ weight if want_x else None, d_out.T @ x if want_weight else None
        return d_x, d_weight, d_out.sum(0) if want_bias else None, None


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(out, out_stride, x, weight, bias, rows, columns, PLAN: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    tile = grouped_order(tl.program_id(0), tl.cdiv(rows, PLAN.m), tl.cdiv(columns, PLAN.n), PLAN.group)
    row, column = tile[0] * PLAN.m + tl.arange(0, PLAN.m), tile[1] * PLAN.n + tl.arange(0, PLAN.n)
    k = tl.arange(0, PLAN.k)
    # Rows past the end repeat the last one, which needs no mask. They are never stored.
    left = x + tl.minimum(row, rows - 1).to(tl.int64)[:, None] * PLAN.depth + k[None, :]
    right = weight + tl.minimum(column, columns - 1).to(tl.int64)[None, :] * PLAN.depth + k[:, None]
    total = tl.zeros((PLAN.m, PLAN.n), tl.float32)
    for first in range(0, PLAN.depth, PLAN.k):
        if PLAN.depth % PLAN.k == 0:
            inputs, weights = tl.load(left + first), tl.load(right + first)
        else:
            inside = first + k < PLAN.depth
            inputs, weights = tl.load(left + first, inside[None, :], 0.0), tl.load(right + first, inside[:, None], 0.0)
        total = tl.dot(inputs, weights, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + column, column < columns, other=0.0).to(tl.float32)[None, :]
    places = out + row.to(tl.int64)[:, None] * out_stride + column[None, :]
    tl.store(places, total, (row < rows)[:, None] & (column < columns)[None, :])
