"""The plain grouped GEMM: out[rows of e] = x[rows of e] @ weight[e].T + bias[e].

x [R, K], weight [E, N, K] -> [R, N]. One launch covers all experts, and their row counts never come to the host.
"""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.common.ops import contiguous
from ep_moe.kernels.common.pdl import pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import use_kernel
from ep_moe.kernels.gemm.blocks import column_parts, spans, store_block
from ep_moe.kernels.gemm.mainloop import GroupedGemm, add_bias, count_tiles, find_tile, multiply
from ep_moe.kernels.gemm.tiles import HopperTiles


def linear(gemm: GroupedGemm, bias: Tensor | None = None) -> Tensor:
    out = gemm.x.new_empty(gemm.num_rows, gemm.weight.shape[1])
    for batch in gemm.batches(bias, out):
        _linear_into(out, *batch)
    return out


def _linear_into(out: Tensor, gemm: GroupedGemm, bias: Tensor | None) -> None:
    if not use_kernel(out):
        for expert, rows in spans(gemm.offsets):
            out[rows] = gemm.reference(expert, rows, bias)
    elif out.numel():
        tiles, bias = gemm.tiles(out), contiguous(bias)
        if isinstance(tiles, HopperTiles):
            from ep_moe.kernels.gemm.hopper import launches

            launches.linear(out, gemm, bias, tiles)
        else:
            gemm.launch(_linear_kernel, tiles, bias, out)


@triton.jit
def _linear_kernel(
    x, weight, offsets, pairs, sizes, narrow, factor, factor_sizes, bias, out, PLAN: tl.constexpr, PDL: tl.constexpr
):
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    tile_ends = count_tiles(offsets, sizes, PLAN)
    if tl.program_id(0) >= tl.max(tile_ends):
        return
    expert, span, row, column = find_tile(tl.program_id(0), tile_ends, offsets, sizes, PLAN)
    total = multiply(x, weight, pairs, sizes, narrow, factor, factor_sizes, expert, span, row, column, PLAN)
    if bias is not None:
        total = add_bias(total, bias + expert.to(tl.int64) * sizes.n, sizes.n, column * PLAN.n)
    parts = column_parts(total, PLAN.parts)
    for part in tl.static_range(PLAN.parts):
        first = column * PLAN.n + part * (PLAN.n // PLAN.parts)
        store_block(out, sizes.n, sizes.n, span, row, first, parts[part])
