"""Adds a block's output to the residual stream and normalises the sum, in one pass over contiguous rows [T, H]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import next_power_of_2, widen
from ep_moe.kernels.common.ops import contiguous
from ep_moe.kernels.common.pdl import launch_pdl, pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import use_kernel


def add_and_norm(
    stream: Tensor, update: Tensor | None, scale: float, weight: Tensor, eps: float, zero_centred: bool = False
) -> Tensor:
    """Add `scale · update` to `stream` in place, and return the RMS norm of the result.

    A `zero_centred` norm multiplies by 1 + weight. The sum is taken in fp32, since 16 bits would round the weight away.
    """
    if not use_kernel(stream):
        if update is not None:
            stream.add_(update, alpha=scale)
        return rms_norm(widen(stream), weight, eps, zero_centred).to(stream.dtype)
    out, tile = torch.empty_like(stream), next_power_of_2(stream.shape[1])
    launch_pdl(
        _add_and_norm_kernel, len(stream), stream, stream, contiguous(update), weight, out,
        scale, eps, zero_centred, WIDTH=stream.shape[1], TILE=tile, num_warps=min(max(tile // 512, 1), 16),
    )  # fmt: skip
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centred: bool = False) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (1 + widen(weight) if zero_centred else weight)


@triton.jit
def gain_of(weight, ZERO_CENTRED: tl.constexpr):
    return 1.0 + weight.to(tl.float32) if ZERO_CENTRED else weight.to(tl.float32)


@triton.jit
def load_sum(stream, update, scale, place, exists):
    row = tl.load(stream + place, exists, other=0.0)
    if update is not None:
        row = (row.to(tl.float32) + scale * tl.load(update + place, exists, other=0.0).to(tl.float32)).to(row.dtype)
    return row


@triton.jit
def _add_and_norm_kernel(
    stream, update, weight, out, scale, eps,
    ZERO_CENTRED: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_launch_dependents(PDL)
    column = tl.arange(0, TILE)
    place, exists = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    gain = tl.load(weight + column, exists, other=0.0)
    pdl_wait(PDL)
    row = load_sum(stream, update, scale, place, exists)
    wide = row.to(tl.float32)
    tl.store(out + place, wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * gain_of(gain, ZERO_CENTRED), exists)
    if update is not None:
        tl.store(stream + place, row, exists)
