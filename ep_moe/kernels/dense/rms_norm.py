"""RMSNorm for training, with the residual addition before it: one pass over the rows forward, and one backward.

x and update [..., H], weight [H]. Only the sum is saved. In backward each program takes many rows and keeps its own sum
for the weight's gradient, so there are no atomics. norm.py has the Engine's version, which works in place.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2, widen
from ep_moe.kernels.common.ops import contiguous, custom_op
from ep_moe.kernels.common.runtime import gpu_of, launch, use_kernel
from ep_moe.kernels.dense.norm import rms_norm

MAX_WIDTH = 16384  # a row stays in registers


def add_rms_norm(
    x: Tensor, update: Tensor | None, scale: float, weight: Tensor, offset: float, eps: float
) -> tuple[Tensor, Tensor]:
    """The norm of `x + scale · update` with the gain `offset + weight`, and that sum. All three have one dtype."""
    if use_kernel(x):
        out, *total = _forward(x, update, weight, scale, offset, eps)
        return out, total[0] if total else x
    x = x if update is None else torch.add(x, update, alpha=scale)
    return rms_norm(widen(x), offset + widen(weight), eps).to(x.dtype), x


def programs_for(tiles: int, on: Tensor) -> int:
    """For a kernel that loops over its tiles: enough programs to fill the GPU, and few sums to add up afterwards."""
    return min(tiles, 4 * gpu_of(on.device).multiprocessors)


def _shape(width: int) -> dict[str, int]:
    tile = next_power_of_2(width)
    return {"WIDTH": width, "TILE": tile, "ROWS": max(4096 // tile, 1), "num_warps": 8 if tile <= 4096 else 16}


def _empty_results(x: Tensor, update: Tensor | None, *unused: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for _ in range(1 if update is None else 2)]


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    x, update, weight, ctx.scale, ctx.offset, ctx.eps = inputs
    ctx.save_for_backward(x if update is None else output[1], weight)


def _backward(ctx: Any, d_out: Tensor, d_total: Tensor | None = None) -> tuple:
    _, want_update, want_weight = ctx.needs_input_grad[:3]
    total, weight = ctx.saved_tensors
    d_x, *d_weight = _gradients(d_out, d_total, total, weight, ctx.offset, ctx.eps, want_weight)
    d_update = None if not want_update else d_x if ctx.scale == 1 else d_x * ctx.scale
    return d_x, d_update, d_weight[0] if want_weight else None, None, None, None


@custom_op("add_rms_norm", _empty_results, _backward, _save)
def _forward(x: Tensor, update: Tensor | None, weight: Tensor, scale: float, offset: float, eps: float) -> list[Tensor]:
    results, shape, rows = _empty_results(x, update), _shape(x.shape[-1]), x.numel() // x.shape[-1]
    launch(
        _norm_kernel, cdiv(rows, shape["ROWS"]), x, x.contiguous(), contiguous(update), weight.contiguous(),
        results[0], None if update is None else results[1], rows, scale, offset, eps, **shape,
    )  # fmt: skip
    return results


def _empty_gradients(d_out: Tensor, d_total: Tensor | None, total: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in ((total, weight) if rest[-1] else (total,))]


@custom_op("add_rms_norm_backward", _empty_gradients)
def _gradients(
    d_out: Tensor, d_total: Tensor | None, total: Tensor, weight: Tensor, offset: float, eps: float, want_weight: bool
) -> list[Tensor]:
    d_x, shape, rows = total.new_empty(total.shape), _shape(total.shape[-1]), total.numel() // total.shape[-1]
    programs = programs_for(cdiv(rows, shape["ROWS"]), total)
    sums = weight.new_empty(programs, len(weight), dtype=torch.float32) if want_weight else None
    launch(
        _norm_grad_kernel, programs, total, d_out.contiguous(), contiguous(d_total), total.contiguous(),
        weight.contiguous(), d_x, sums, rows, offset, eps, **shape,
    )  # fmt: skip
    return [d_x] if sums is None else [d_x, sums.sum(0).to(weight.dtype)]


@triton.jit
def inverse_rms(values, eps, WIDTH: tl.constexpr):
    """Of each row of fp32 `values`, which are zero past `WIDTH`."""
    return tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)


@triton.jit
def norm_gradient(d_out, values, gain, eps, WIDTH: tl.constexpr):
    """The gradient of the rows, and what each adds to the gain's."""
    inverse = inverse_rms(values, eps, WIDTH)
    unit, d_unit = values * inverse, d_out * gain
    return (d_unit - unit * (tl.sum(d_unit * unit, 1, keep_dims=True) / WIDTH)) * inverse, d_out * unit


@triton.jit(do_not_specialize=["rows"])
def _norm_kernel(
    x, update, weight, out, total, rows, scale, offset, eps,
    WIDTH: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, TILE)[None, :]
    place, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    values = tl.load(x + place, inside, other=0.0)
    if update is not None:
        added = scale * tl.load(update + place, inside, other=0.0).to(tl.float32)
        values = (values.to(tl.float32) + added).to(values.dtype)
        tl.store(total + place, values, inside)
    wide, gain = values.to(tl.float32), offset + tl.load(weight + column, column < WIDTH, other=0.0).to(tl.float32)
    tl.store(out + place, wide * inverse_rms(wide, eps, WIDTH) * gain, inside)


@triton.jit(do_not_specialize=["rows"])
def _norm_grad_kernel(
    d_out, d_total, total, weight, d_x, sums, rows, offset, eps,
    WIDTH: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, TILE)[None, :]
    gain = offset + tl.load(weight + column, column < WIDTH, other=0.0).to(tl.float32)
    d_gain = tl.zeros((ROWS, TILE), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        place, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        values = tl.load(total + place, inside, other=0.0).to(tl.float32)
        grad = tl.load(d_out + place, inside, other=0.0).to(tl.float32)
        passed = 0.0 if d_total is None else tl.load(d_total + place, inside, other=0.0).to(tl.float32)
        d_values, terms = norm_gradient(grad, values, gain, eps, WIDTH)
        tl.store(d_x + place, d_values + passed, inside)
        d_gain += tl.where(inside, terms, 0.0)
    if sums is not None:
        tl.store(sums + tl.program_id(0) * WIDTH + column, tl.sum(d_gain, 0, keep_dims=True), column < WIDTH)
