"""Decodes a packed weight [E, N, K] or [N, K] into a plain tensor, for the 16-bit GEMMs. It is bound by the writes."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.kernels.common.runtime import launch, use_kernel
from ep_moe.kernels.gemm.blocks import load_span, spans
from ep_moe.kernels.gemm.tiles import Tiles
from ep_moe.kernels.quant.unpack import decoding_plan, load_weights
from ep_moe.kernels.quant.weight import QuantizedWeight

_TILES = Tiles(1, 32, 256, 4, 1)


def widened(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """`weight.dequantize(dtype)` for one matrix, in one kernel."""
    out = weight.values.new_empty(weight.shape, dtype=dtype)
    widen_into(replace(weight, values=weight.values[None], scales=weight.scales[None]), out[None], 0, None)
    return out


def widen_into(weight: QuantizedWeight, out: Tensor, first: int, offsets: Tensor | None) -> None:
    """See `Packed.widen_into`."""
    experts, n, _ = out.shape
    if not use_kernel(out):
        for expert in range(experts) if offsets is None else dict(spans(offsets)):
            matrix = replace(weight, values=weight.values[first + expert], scales=weight.scales[first + expert])
            out[expert] = matrix.dequantize(out.dtype)
        return
    launch(
        _widen_kernel, experts * cdiv(n, _TILES.n), out,
        out, weight.values, weight.scales, offsets, first, n, weight.block_size[0],
        decoding_plan(_TILES, weight, out, exact=True), **_TILES.launch_options,
    )  # fmt: skip


@triton.jit(do_not_specialize=["first"])
def _widen_kernel(out, values, scales, offsets, first, height, block_rows, PLAN: tl.constexpr):
    tiles = tl.cdiv(height, PLAN.n)
    expert, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    if offsets is not None:  # noqa: SIM102, as only the outer test is made at compile time
        if load_span(offsets, expert)[1] == 0:
            return
    row = tile * PLAN.n + tl.arange(0, PLAN.n)[:, None]
    n, source = tl.minimum(row, height - 1), (first + expert).to(tl.int64)
    rows, scale_rows = source * height + n, source * tl.cdiv(height, block_rows) + n // block_rows
    k = tl.arange(0, PLAN.k)[None, :]
    out += (expert.to(tl.int64) * height + row) * PLAN.depth + k
    for depth in range(0, PLAN.depth, PLAN.k):
        block = load_weights(values, scales, rows, scale_rows, depth, PLAN)
        tl.store(out + depth, block.to(out.dtype.element_ty), (row < height) & (depth + k < PLAN.depth))
