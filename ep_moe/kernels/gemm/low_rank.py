"""The grouped GEMMs of LoRA that have the rank on one side. They are bound by reading their other, wide operand.

Its third kind, which sums over the rank, is one more step of the weight's own GEMM: see `GroupedGemm.low_rank`.
R rows sorted by expert, and r the rank, which is a multiple of `RANK_STEP`.
"""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2
from ep_moe.kernels.common.pdl import pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import gpu_of, launch, use_kernel
from ep_moe.kernels.gemm.blocks import load_block, load_span, spans, store_block, wide_matmul
from ep_moe.kernels.gemm.mainloop import GroupedGemm, count_tiles, find_tile, multiply
from ep_moe.kernels.gemm.plan import make_plan
from ep_moe.kernels.gemm.tiles import Tiles


def to_rank(gemm: GroupedGemm, scale: float) -> Tensor:
    """`scale` times the GEMM's result [R, r], for a weight [E, r, K]."""
    out = gemm.x.new_empty(gemm.num_rows, gemm.weight.shape[1])
    if not use_kernel(out):
        for expert, rows in spans(gemm.offsets):
            out[rows] = scale * gemm.reference(expert, rows)
    elif out.numel():
        gemm.launch(_to_rank_kernel, _tiles(64, out), scale, out)
    return out


def low_rank_grad_into(out: Tensor, wide: GroupedGemm, narrow: Tensor) -> None:
    """out[e] = (the GEMM's input rows of e).T @ narrow[rows of e]. `out` is [E, K, at most r], in any layout."""
    experts, width, rank = out.shape
    if not use_kernel(narrow):
        out.zero_()
        for expert, rows in spans(wide.offsets):
            out[expert] = wide_matmul(wide.inputs(rows).T, narrow[rows, :rank])
        return
    tiles = _tiles(128, narrow)
    launch(
        _low_rank_grad_kernel, experts * cdiv(width, tiles.m) * cdiv(rank, tiles.n), out,
        wide.x, wide.x.stride(), wide.pairs, wide.top_k, narrow, narrow.shape[1], out, out.stride(), wide.offsets,
        width, rank, make_plan(tiles), **tiles.launch_options,
    )  # fmt: skip


def _tiles(height: int, narrow: Tensor) -> Tiles:
    columns, depth = min(next_power_of_2(narrow.shape[1]), 64), 128 // narrow.itemsize
    return Tiles(height, columns, depth, 4, gpu_of(narrow.device).stages(4))


@triton.jit
def _to_rank_kernel(
    x, weight, offsets, pairs, sizes, narrow, factor, factor_sizes, scale, out, PLAN: tl.constexpr, PDL: tl.constexpr
):
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    tile_ends = count_tiles(offsets, sizes, PLAN)
    if tl.program_id(0) >= tl.max(tile_ends):
        return
    expert, span, row, column = find_tile(tl.program_id(0), tile_ends, offsets, sizes, PLAN)
    total = multiply(x, weight, pairs, sizes, narrow, factor, factor_sizes, expert, span, row, column, PLAN)
    store_block(out, sizes.n, sizes.n, span, row, column * PLAN.n, total * scale)


@triton.jit
def _low_rank_grad_kernel(
    x, x_strides, pairs, top_k, narrow, padded_rank, out, out_strides, offsets, width, rank, PLAN: tl.constexpr
):
    row_tiles, column_tiles = tl.cdiv(width, PLAN.m), tl.cdiv(rank, PLAN.n)
    expert, tile = tl.program_id(0) // (row_tiles * column_tiles), tl.program_id(0) % (row_tiles * column_tiles)
    feature, column = tile // column_tiles * PLAN.m + tl.arange(0, PLAN.m), tile % column_tiles * PLAN.n
    span = load_span(offsets, expert)
    total = tl.zeros((PLAN.m, PLAN.n), tl.float32)
    for step in range(tl.cdiv(span[1], PLAN.k)):
        within = step * PLAN.k + tl.arange(0, PLAN.k)
        source = span[0] + within
        if pairs is not None:
            source = tl.load(pairs + source, within < span[1], other=0) // top_k
        addresses = x + source.to(tl.int64)[:, None] * x_strides[0] + feature.to(tl.int64)[None, :] * x_strides[1]
        left = tl.load(addresses, (within < span[1])[:, None] & (feature < width)[None, :], other=0.0)
        right = load_block(narrow, (padded_rank, 1), padded_rank, span, step * PLAN.k, column, PLAN.k, PLAN.n)
        total = tl.dot(left.T, right, total, input_precision=PLAN.precision)
    columns = column + tl.arange(0, PLAN.n)[None, :]
    out += expert.to(tl.int64) * out_strides[0] + feature[:, None] * out_strides[1] + columns * out_strides[2]
    tl.store(out, total, (feature[:, None] < width) & (columns < rank))
