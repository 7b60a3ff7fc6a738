"""FP8 experts for a token or two, as the two kernels of experts/gemv.py: no sort, and no tensor cores. In Gluon.

A thread sums runs of 16 codes against the input in fp32, and scales each run's sum. Under PDL the second kernel loads
its weights while the first still runs. Tensors are [parts, rows, runs, 16], where the parts of an output are its gate
and up rows in the first kernel, and its token's experts in the second.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ep_moe._utils.tensors import cdiv, next_power_of_2
from ep_moe.kernels.common.activations import Activation, activate
from ep_moe.kernels.common.ops import contiguous
from ep_moe.kernels.common.pdl import launch_pdl, pdl_launch_dependents, pdl_wait
from ep_moe.kernels.gemm.plan import make_plan
from ep_moe.kernels.gemm.tiles import Tiles
from ep_moe.kernels.quant.weight import QuantizedWeight

_RUN = gl.constexpr(16)
_WARPS = 4


class _Shape(NamedTuple):
    codes: int  # that a program loads at once
    columns: int  # the most of them from one row
    lanes: int  # threads that share a row


_FIRST, _SECOND = _Shape(16384, 2048, 32), _Shape(16384, 1024, 16)


def fp8_gemv_experts(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: QuantizedWeight, down: QuantizedWeight,
    up_bias: Tensor | None, down_bias: Tensor | None, activation: Activation,
) -> Tensor:  # fmt: skip
    """`x` is contiguous."""
    inner, out, ids = x.new_empty(ids.numel(), down.shape[2]), x.new_empty(x.shape), ids.contiguous()
    # No copy may come between the two kernels: the second reads these before it waits.
    weights, up_bias, down_bias = weights.contiguous(), contiguous(up_bias), contiguous(down_bias)
    _launch(
        _activation_kernel, inner, x, gate_up, up_bias, ids, activation.limit, activation.inputs, _FIRST,
        activation=activation.name, interleaved=activation.interleaved,
    )  # fmt: skip
    _launch(_weighted_sum_kernel, out, inner, down, down_bias, ids, weights, next_power_of_2(ids.shape[1]), _SECOND)
    return out


def _launch(
    kernel: Any, out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None, ids: Tensor, last: Any,
    parts: int, shape: _Shape, **constants: object,
) -> None:  # fmt: skip
    experts, height, depth = weight.shape
    step = min(next_power_of_2(depth), shape.columns, shape.codes // parts)
    tiles = Tiles(1, shape.codes // (parts * step), step, _WARPS, 1, parts)
    plan = make_plan(
        tiles, experts=experts, height=height, depth=depth, block_rows=weight.block_size[0], top_k=ids.shape[1],
        block_columns=weight.block_size[1], lanes=min(shape.lanes, step // _RUN.value), **constants,
    )  # fmt: skip
    matrix = weight.values, weight.scales.view(torch.float32), bias
    launch_pdl(kernel, len(out) * cdiv(out.shape[1], tiles.n), x, out, x, *matrix, ids, last, plan, num_warps=_WARPS)


@gluon.constexpr_function
def _layout(plan, rank):
    """Of the first `rank` axes. `lanes` threads share a row. The others take parts, then rows, then further runs."""
    parts, rows, lanes, warps = plan.parts.value, plan.n.value, plan.lanes.value, plan.warps.value
    part_lanes = min(32 // lanes, parts)
    row_lanes = 32 // (lanes * part_lanes)
    part_warps = min(warps, parts // part_lanes)
    row_warps = min(warps // part_warps, max(rows // row_lanes, 1))
    by_warp = [part_warps, row_warps, warps // (part_warps * row_warps), 1]
    layout = gl.BlockedLayout([1, 1, 1, 16], [part_lanes, row_lanes, lanes, 1], by_warp, [3, 2, 1, 0])
    for axis in range(3, rank - 1, -1):
        layout = gl.SliceLayout(axis, layout)
    return layout


@gluon.jit
def _parts_and_rows(WIDTH: gl.constexpr, PLAN: gl.constexpr):
    """The program's row of the output, its parts [parts, 1], and its columns there [n]."""
    LINES: gl.constexpr = _layout(PLAN, 2)
    PROGRAMS: gl.constexpr = (WIDTH + PLAN.n - 1) // PLAN.n
    column = gl.program_id(0) % PROGRAMS * PLAN.n + gl.arange(0, PLAN.n, gl.SliceLayout(0, LINES))
    return gl.program_id(0) // PROGRAMS, gl.arange(0, PLAN.parts, gl.SliceLayout(1, LINES))[:, None], column


@gluon.jit
def _dot_rows(inputs, values, scales, bias, expert, row, PLAN: gl.constexpr, PDL: gl.constexpr):
    """[parts, n] sums. `expert` and `row` name weight rows, and `inputs` [parts or 1, 1] point at their factors."""
    RUNS: gl.constexpr = _layout(PLAN, 3)
    CODES: gl.constexpr = _layout(PLAN, 4)
    COUNT: gl.constexpr = (PLAN.depth + PLAN.block_columns - 1) // PLAN.block_columns
    rows = expert * PLAN.height + row
    values += (rows * PLAN.depth)[:, :, None][:, :, :, None]
    scales += ((expert * gl.cdiv(PLAN.height, PLAN.block_rows) + row // PLAN.block_rows) * COUNT)[:, :, None]
    run = gl.arange(0, PLAN.k // _RUN, gl.SliceLayout(0, gl.SliceLayout(1, RUNS)))[None, :][:, None, :]
    within = gl.arange(0, _RUN, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, CODES))))
    within = within[None, :][:, None, :][:, :, None, :]
    total = gl.zeros([PLAN.parts, PLAN.n], gl.float32, _layout(PLAN, 2))
    if bias is not None:
        total += gl.load(bias + rows).to(gl.float32)
    for step in range((PLAN.depth + PLAN.k - 1) // PLAN.k):
        start = step * PLAN.k + run * _RUN
        column, exists = start[:, :, :, None] + within, (start < PLAN.depth)[:, :, :, None]
        codes = gl.load(values + column, exists, 0, eviction_policy="evict_first")
        scale = gl.load(scales + gl.minimum(start // PLAN.block_columns, COUNT - 1))
        pdl_wait(PDL)
        factors = gl.load(inputs[:, :, None][:, :, :, None] + column, exists, 0.0).to(gl.float32)
        numbers = codes.to(gl.float8e4nv, bitcast=True).to(gl.float16).to(gl.float32)
        total += gl.sum(gl.sum(numbers * factors, 3) * scale, 2)
    return total


@gluon.jit
def _activation_kernel(out, x, values, scales, bias, ids, limit, PLAN: gl.constexpr, PDL: gl.constexpr):
    WIDTH: gl.constexpr = PLAN.height // PLAN.parts
    pair, side, column = _parts_and_rows(WIDTH, PLAN)
    pdl_wait(PDL)  # before `pdl_launch_dependents`, so that the next kernel can read the ids at once
    expert = gl.load(ids + pair).to(gl.int64)
    pdl_launch_dependents(PDL)
    if (expert >= 0) & (expert < PLAN.experts):
        row = gl.minimum(column, WIDTH - 1)[None, :]
        row = 2 * row + side if PLAN.interleaved else row + side * WIDTH
        inputs = x + pair // PLAN.top_k * PLAN.depth + gl.zeros([1, 1], gl.int32, _layout(PLAN, 2))
        total = _dot_rows(inputs, values, scales, bias, expert, row, PLAN, PDL)
        gate, up = gl.sum(gl.where(side == 0, total, 0.0), 0), gl.sum(gl.where(side == 1, total, 0.0), 0)
        gl.store(out + pair * WIDTH + column, activate(gate, up, limit, PLAN.activation)[0], column < WIDTH)


@gluon.jit
def _weighted_sum_kernel(out, inner, values, scales, bias, ids, weights, PLAN: gl.constexpr, PDL: gl.constexpr):
    pdl_launch_dependents(PDL)
    token, slot, column = _parts_and_rows(PLAN.height, PLAN)
    pair = token * PLAN.top_k + gl.minimum(slot, PLAN.top_k - 1)
    expert, weight = gl.load(ids + pair).to(gl.int64), gl.load(weights + pair)
    exists = (slot < PLAN.top_k) & (expert >= 0) & (expert < PLAN.experts)
    row = gl.minimum(column, PLAN.height - 1)[None, :]
    terms = _dot_rows(inner + pair * PLAN.depth, values, scales, bias, gl.where(exists, expert, 0), row, PLAN, PDL)
    total = gl.sum(gl.where(exists, terms * weight, 0.0), 0)
    gl.store(out + token * PLAN.height + column, total, column < PLAN.height)
