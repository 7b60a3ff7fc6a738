"""The block-scaled GEMM of FP8 rows [R, K] and an FP8 weight [E, N, K] or [N, K] on Hopper, in Gluon.

A tile is 128 rows by two blocks of 128 columns: gate and up, or neighbours. One warp loads by TMA, and two warpgroups
take 64 rows each. Every 128 channels a product must be scaled and added in fp32; the tensor cores work for one
warpgroup while the other does that. Activations leave in FP8, as a block's columns are just those that share a scale.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ep_moe._utils.tensors import cdiv
from ep_moe.kernels.common.activations import Activation, activate
from ep_moe.kernels.common.gluon import new_barriers, new_buffers, signal, start_load
from ep_moe.kernels.common.runtime import gpu_of, launch
from ep_moe.kernels.gemm.blocks import grouped_order, load_span
from ep_moe.kernels.quant.fp8_rows import Fp8Rows, scale_for
from ep_moe.kernels.quant.weight import QuantizedWeight

_BLOCK = gl.constexpr(128)
_ROWS = gl.constexpr(64)  # of a warpgroup
_STAGES = gl.constexpr(4)
_BAND = 16  # row tiles that run together, sharing their operands in L2


def multiply_into(
    out: Tensor | Fp8Rows,
    x: Fp8Rows,
    weight: QuantizedWeight,
    bias: Tensor | None,
    offsets: Tensor | None = None,
    activation: Activation | None = None,
) -> None:
    """With an `activation`, `out` is FP8 rows whose width is a multiple of 128."""
    experts, n, depth = (1, *weight.shape)[-3:]
    rows, layout = len(x.values), gl.NVMMASharedLayout(128, 8, 2)
    operands = x.values, weight.values.view(torch.float8_e4m3fn).flatten(0, -2)
    most_tiles = (cdiv(rows, _BLOCK.value) + experts - 1) * cdiv(n, 2 * _BLOCK.value)
    launch(
        _fp8_kernel, min(most_tiles, gpu_of(weight.device).multiprocessors), x.values,
        *(out if isinstance(out, Fp8Rows) else (out, None)),
        *(TensorDescriptor.from_tensor(operand, [_BLOCK.value] * 2, layout) for operand in operands),
        x.scales, weight.scales.view(torch.float32), bias, offsets, rows, experts, activation and activation.limit,
        N=n, STEPS=cdiv(depth, _BLOCK.value), BAND=_BAND,
        NAME=activation and activation.name, GATED=activation is not None and activation.gated, num_warps=4,
    )  # fmt: skip


@gluon.jit
def _expert_tiles(offsets, num_rows, expert, N: gl.constexpr):
    """The expert's span, and its number of tiles."""
    span = (gl.to_tensor(0), num_rows) if offsets is None else load_span(offsets, expert)
    return span, gl.cdiv(span[1], _BLOCK) * ((N + 2 * _BLOCK - 1) // (2 * _BLOCK))


@gluon.jit
def _place(index, span, N: gl.constexpr, GATED: gl.constexpr, BAND: gl.constexpr):
    """The tile's first row within the span, and the numbers of its two blocks of columns."""
    COLUMNS: gl.constexpr = (N + 2 * _BLOCK - 1) // (2 * _BLOCK)
    row, column = grouped_order(index, gl.cdiv(span[1], _BLOCK), COLUMNS, BAND)
    return row * _BLOCK, (column, column + COLUMNS) if GATED else (2 * column, 2 * column + 1)


@gluon.jit
def _load_tiles(
    x, weight, offsets, num_rows, experts, buffers, ready, used,
    N: gl.constexpr, STEPS: gl.constexpr, BAND: gl.constexpr, GATED: gl.constexpr,
):  # fmt: skip
    index, count = gl.program_id(0), 0
    for expert in range(experts):
        span, tiles = _expert_tiles(offsets, num_rows, expert, N)
        while index < tiles:
            row, blocks = _place(index, span, N, GATED, BAND)
            for step in range(STEPS):
                stage = count % _STAGES
                mbarrier.wait(used.index(stage), count // _STAGES % 2 ^ 1)
                arrived = ready.index(stage)
                mbarrier.expect(arrived, 3 * _BLOCK * _BLOCK)
                # A tile's overhang reads its neighbours. That reaches only rows and columns that are not stored.
                start_load(x, [span[0] + row, step * _BLOCK], arrived, buffers[0].index(stage))
                for side in gl.static_range(2):
                    first = expert * N + blocks[side] * _BLOCK
                    start_load(weight, [first, step * _BLOCK], arrived, buffers[1 + side].index(stage))
                count += 1
            index += gl.num_programs(0)
        index -= tiles


@gluon.jit
def _product(rows, columns, into, add):
    return warpgroup_mma_wait(0, [warpgroup_mma(rows, columns.permute((1, 0)), into, use_acc=add, is_async=True)])


@gluon.jit
def _add_bias(total, bias, expert, block, N: gl.constexpr):
    if bias is not None:
        column = block * _BLOCK + gl.arange(0, _BLOCK, gl.SliceLayout(0, total.type.layout))
        total += gl.load(bias + expert.to(gl.int64) * N + column, column < N, 0.0).to(gl.float32)[None, :]
    return total


@gluon.jit
def _store(out, out_scales, result, span, row, block, WIDTH: gl.constexpr):
    VECTOR: gl.constexpr = 8 if out_scales is None else 16
    STORED: gl.constexpr = gl.BlockedLayout([1, VECTOR], [VECTOR // 4, 128 // VECTOR], [4, 1], [1, 0])
    if out_scales is not None:
        scale = scale_for(gl.max(gl.abs(result), 1))
        result *= (1 / scale)[:, None]
        own = row + gl.arange(0, _ROWS, scale.type.layout)
        address = out_scales + (span[0] + own).to(gl.int64) * (WIDTH // _BLOCK) + block
        gl.store(address, scale, (own < span[1]) & (block < WIDTH // _BLOCK))
    rows = row + gl.arange(0, _ROWS, gl.SliceLayout(1, STORED))[:, None]
    columns = block * _BLOCK + gl.arange(0, _BLOCK, gl.SliceLayout(0, STORED))[None, :]
    rounded = gl.convert_layout(result.to(out.dtype.element_ty), STORED)
    gl.store(out + (span[0] + rows).to(gl.int64) * WIDTH + columns, rounded, (rows < span[1]) & (columns < WIDTH))


@gluon.jit
def _multiply_rows(
    out, out_scales, x_scales, weight_scales, bias, limit, offsets, num_rows, experts, buffers, ready, used,
    N: gl.constexpr, STEPS: gl.constexpr, BAND: gl.constexpr, GATED: gl.constexpr, NAME: gl.constexpr,
    HALF: gl.constexpr,
):  # fmt: skip
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32])
    BLOCKS: gl.constexpr = (N + _BLOCK - 1) // _BLOCK
    index, count = gl.program_id(0), 0
    for expert in range(experts):
        span, tiles = _expert_tiles(offsets, num_rows, expert, N)
        while index < tiles:
            row, blocks = _place(index, span, N, GATED, BAND)
            row += HALF * _ROWS
            own = span[0] + gl.minimum(row + gl.arange(0, _ROWS, gl.SliceLayout(1, MMA)), span[1] - 1)
            row_scales = x_scales + own.to(gl.int64) * STEPS
            left_scales = weight_scales + (expert * BLOCKS + blocks[0]).to(gl.int64) * STEPS
            right_scales = weight_scales + (expert * BLOCKS + gl.minimum(blocks[1], BLOCKS - 1)).to(gl.int64) * STEPS
            row_scale, left_scale, right_scale = gl.load(row_scales), gl.load(left_scales), gl.load(right_scales)
            left, right = gl.zeros([_ROWS, _BLOCK], gl.float32, MMA), gl.zeros([_ROWS, _BLOCK], gl.float32, MMA)
            for step in range(STEPS):
                left_factor, right_factor = row_scale * left_scale, row_scale * right_scale
                ahead = gl.minimum(step + 1, STEPS - 1)  # a step early, to hide the latency
                row_scale = gl.load(row_scales + ahead)
                left_scale, right_scale = gl.load(left_scales + ahead), gl.load(right_scales + ahead)
                stage = count % _STAGES
                mbarrier.wait(ready.index(stage), count // _STAGES % 2)
                rows = buffers[0].index(stage).slice(HALF * _ROWS, _ROWS)
                product = _product(rows, buffers[1].index(stage), gl.zeros([_ROWS, _BLOCK], gl.float32, MMA), False)
                left = warpgroup_mma_wait(0, [left + product * left_factor[:, None]])
                # `num_rows < 0` is false, but ptxas cannot tell. Both products then share registers, and do not spill.
                product = _product(rows, buffers[2].index(stage), product, num_rows < 0)
                signal(used.index(stage))
                right += product * right_factor[:, None]
                count += 1
            left, right = _add_bias(left, bias, expert, blocks[0], N), _add_bias(right, bias, expert, blocks[1], N)
            if GATED:
                _store(out, out_scales, activate(left, right, limit, NAME)[0], span, row, blocks[0], N // 2)
            else:
                if NAME is not None:
                    left, right = activate(left, left, limit, NAME)[0], activate(right, right, limit, NAME)[0]
                _store(out, out_scales, left, span, row, blocks[0], N)
                _store(out, out_scales, right, span, row, blocks[1], N)
            index += gl.num_programs(0)
        index -= tiles


@gluon.jit(do_not_specialize=["num_rows", "experts"])
def _fp8_kernel(
    out, out_scales, x, weight, x_scales, weight_scales, bias, offsets, num_rows, experts, limit,
    N: gl.constexpr, STEPS: gl.constexpr, BAND: gl.constexpr, NAME: gl.constexpr, GATED: gl.constexpr,
):  # fmt: skip
    buffers = new_buffers(x, _STAGES), new_buffers(weight, _STAGES), new_buffers(weight, _STAGES)
    ready, used = new_barriers(_STAGES, 1), new_barriers(_STAGES, 2)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply_rows, (out, out_scales, x_scales, weight_scales, bias, limit, offsets, num_rows, experts,
                              buffers, ready, used, N, STEPS, BAND, GATED, NAME, 0)),
            (_multiply_rows, (out, out_scales, x_scales, weight_scales, bias, limit, offsets, num_rows, experts,
                              buffers, ready, used, N, STEPS, BAND, GATED, NAME, 1)),
            (_load_tiles, (x, weight, offsets, num_rows, experts, buffers, ready, used, N, STEPS, BAND, GATED)),
        ],
        [4, 1],
        [232, 40],
    )  # fmt: skip
