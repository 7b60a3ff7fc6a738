"""Quantises activations x [T, K] to FP8, with an fp32 scale [T, ceil(K / 128)] for each token and 128 channels."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.kernels.common.runtime import launch
from ep_moe.kernels.quant.encoders import FP8_MAX
from ep_moe.kernels.routing.rows import spread_into

GROUP = tl.constexpr(128)
_LARGEST = tl.constexpr(FP8_MAX)
SMALLEST_SCALE = tl.constexpr(1e-30)  # its reciprocal is finite, and it covers a group of zeros


class Fp8Rows(NamedTuple):
    values: Tensor
    scales: Tensor

    @classmethod
    def empty(cls, like: Tensor, rows: int, width: int) -> "Fp8Rows":
        values = like.new_empty(rows, width, dtype=torch.float8_e4m3fn)
        return cls(values, like.new_empty(rows, cdiv(width, GROUP.value), dtype=torch.float32))

    def spread(self, positions: Tensor, offsets: Tensor, num_rows: int) -> "Fp8Rows":
        """A copy in sorted order, since TMA cannot gather."""
        rows = self.empty(self.values, num_rows, self.values.shape[1])
        spread_into(rows.values.view(torch.int32), self.values.view(torch.int32), positions, offsets)
        spread_into(rows.scales, self.scales, positions, offsets)
        return rows


def quantize_rows(x: Tensor) -> Fp8Rows:
    """`x` is contiguous."""
    out = Fp8Rows.empty(x, *x.shape)
    groups = out.scales.numel()
    launch(_quantize_kernel, cdiv(groups, 32), x, *out, x, groups, WIDTH=x.shape[1], BLOCK=32)
    return out


@triton.jit
def scale_for(largest):
    return tl.maximum(tl.div_rn(largest, _LARGEST), SMALLEST_SCALE)


@triton.jit(do_not_specialize=["groups"])
def _quantize_kernel(values, scales, x, groups, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    PER_ROW: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    group = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = group % PER_ROW * GROUP + tl.arange(0, GROUP)[None, :]
    index, inside = group // PER_ROW * WIDTH + column, (group < groups) & (column < WIDTH)
    block = tl.load(x + index, inside, other=0.0).to(tl.float32)
    scale = scale_for(tl.max(tl.abs(block), 1, keep_dims=True))
    tl.store(values + index, tl.div_rn(block, scale).to(values.dtype.element_ty), inside)
    tl.store(scales + group, scale, group < groups)
