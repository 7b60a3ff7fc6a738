"""out[e] = left[rows of e].T @ right[rows of e]: [R, N], [R, K] -> [E, N, K].

A program sums over all of an expert's rows by itself, so there are no atomics, and an expert with no rows gets zeros.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ep_moe.kernels._runtime import cdiv, launch, use_kernel
from ep_moe.kernels.gemm.blocks import (
    column_parts,
    count_programs,
    grouped_order,
    load_block,
    load_span,
    row_blocks,
    spans,
    store_block,
    wide_product,
)
from ep_moe.kernels.gemm.plan import make_plan
from ep_moe.kernels.gemm.tiles import choose_tiles


def empty_weight_grad(weight: Tensor) -> Tensor:
    """Transposed if the weight is, so that autograd need not copy it."""
    experts, n, k = weight.shape
    return weight.new_empty(experts, k, n).mT if weight.stride(2) != 1 else weight.new_empty(experts, n, k)


def weight_grad(left: Tensor, right: Tensor, offsets: Tensor, weight: Tensor) -> Tensor:
    out = empty_weight_grad(weight)
    if out.is_contiguous():
        _multiply_into(out, left, right, offsets)
    else:
        _multiply_into(out.mT, right, left, offsets)
    return out


def bias_grad(rows: Tensor, offsets: Tensor, scale: Tensor | None = None) -> Tensor:
    """Each expert's sum of rows [E, N], weighted by `scale` [R] if it is given."""
    out = rows.new_empty(len(offsets) - 1, 1, rows.shape[1])
    _multiply_into(out, rows.new_ones(len(rows), 1) if scale is None else scale[:, None].to(rows.dtype), rows, offsets)
    return out.squeeze(1)


def _multiply_into(out: Tensor, left: Tensor, right: Tensor, offsets: Tensor) -> None:
    if not use_kernel(out):
        out.zero_()
        for expert, rows in spans(offsets):
            out[expert] = wide_product(left[rows].T, right[rows])
        return
    experts, n, k = out.shape
    tiles = choose_tiles("weight_grad", len(left) / experts, left, right, out)
    launch(
        _weight_grad_kernel, count_programs(tiles, experts * cdiv(n, tiles.m) * cdiv(k, tiles.n), out.device), out,
        row_blocks(left, tiles.tma, tiles.k, tiles.m), left.stride(),
        row_blocks(right, tiles.tma, tiles.k, tiles.n), right.stride(),
        TensorDescriptor.from_tensor(out, [1, tiles.m, tiles.n // tiles.parts]) if tiles.tma else out,
        offsets, experts, n, k, make_plan(tiles), **tiles.launch_options,
    )  # fmt: skip


@triton.jit
def _weight_grad_kernel(left, left_strides, right, right_strides, out, offsets, experts, n, k, PLAN: tl.constexpr):
    COLUMNS: tl.constexpr = PLAN.n // PLAN.parts
    rows, columns = tl.cdiv(n, PLAN.m), tl.cdiv(k, PLAN.n)
    for index in range(tl.program_id(0), experts * rows * columns, tl.num_programs(0)):
        expert = index // (rows * columns)
        row, column = grouped_order(index % (rows * columns), rows, columns, PLAN.group)
        row, column = row * PLAN.m, column * PLAN.n
        span = load_span(offsets, expert)
        total = tl.zeros((PLAN.m, PLAN.n), tl.float32)
        for step in range(tl.cdiv(span[1], PLAN.k)):
            a = load_block(left, left_strides, n, span, step * PLAN.k, row, PLAN.k, PLAN.m, PLAN.tma)
            b = load_block(right, right_strides, k, span, step * PLAN.k, column, PLAN.k, PLAN.n, PLAN.tma)
            total = tl.dot(a.T, b, total, input_precision=PLAN.precision)
        parts = column_parts(total, PLAN.parts)
        for part in tl.static_range(PLAN.parts):
            first = column + part * COLUMNS
            if PLAN.tma:
                out.store([expert, row, first], parts[part].to(out.dtype).reshape(1, PLAN.m, COLUMNS))
            else:
                store_block(out + tl.cast(expert, tl.int64) * n * k, k, k, (0, n), row, first, parts[part], False)
