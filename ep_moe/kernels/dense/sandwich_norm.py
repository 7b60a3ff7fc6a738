"""All that a layer with sandwich norms does between two blocks, in one pass over contiguous rows [T, H].

Such a layer, as in Gemma, normalises each block's output as well as its input. Gemma 4 has eight norms and a scalar
in a layer, and this makes them two kernels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import next_power_of_2, widen
from ep_moe.kernels.common.pdl import launch_pdl, pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import use_kernel
from ep_moe.kernels.dense.norm import rms_norm


class Update(NamedTuple):
    """A block's output: the RMS norm, with `weight` [H], of the sum of its `branches` [T, H]."""

    branches: tuple[Tensor, ...]
    branch_weights: tuple[Tensor, ...] | None  # with these, each branch is first normalised by itself
    weight: Tensor
    scalar: Tensor | None = None  # [1]: it multiplies the residual stream, once the update is in


def sandwich_norm(
    stream: Tensor, update: Update, weights: Sequence[Tensor], factors: Sequence[float], eps: float
) -> list[Tensor]:
    """Add `update` to `stream` in place. Return the result's RMS norm with each of `weights`, times its factor."""
    branches, branch_weights, weight, scalar = update
    if not use_kernel(stream):
        parts = list(map(widen, branches))
        if branch_weights is not None:
            parts = [rms_norm(*pair, eps) for pair in zip(parts, branch_weights, strict=True)]
        total = widen(stream) + rms_norm(sum(parts[1:], parts[0]), weight, eps)
        stream.copy_(total if scalar is None else total * scalar)
        normed = (rms_norm(widen(stream), each, eps) * factor for each, factor in zip(weights, factors, strict=True))
        return [out.to(stream.dtype) for out in normed]
    outs, tile = tuple(torch.empty_like(stream) for _ in weights), next_power_of_2(stream.shape[1])
    launch_pdl(
        _sandwich_kernel, len(stream), stream, stream, tuple(branch.contiguous() for branch in branches),
        branch_weights, weight, scalar, outs, tuple(weights), tuple(map(float, factors)), eps,
        WIDTH=stream.shape[1], TILE=tile, num_warps=min(max(tile // 512, 1), 16),
    )  # fmt: skip
    return list(outs)


@triton.jit
def _load_row(start, WIDTH: tl.constexpr, TILE: tl.constexpr):
    column = tl.arange(0, TILE)
    return tl.load(start + column, column < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _normalised(row, eps, WIDTH: tl.constexpr):
    return row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps)


@triton.jit
def _sandwich_kernel(
    stream, branches, branch_weights, weight, scalar, outs, weights, factors, eps,
    WIDTH: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_launch_dependents(PDL)
    start, column = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, TILE)
    gain = _load_row(weight, WIDTH, TILE)
    pdl_wait(PDL)
    row, total = _load_row(stream + start, WIDTH, TILE), tl.zeros((TILE,), tl.float32)
    for index in tl.static_range(len(branches)):
        branch = _load_row(branches[index] + start, WIDTH, TILE)
        if branch_weights is not None:
            branch = _normalised(branch, eps, WIDTH) * _load_row(branch_weights[index], WIDTH, TILE)
        total += branch
    row += _normalised(total, eps, WIDTH) * gain
    if scalar is not None:
        row *= tl.load(scalar).to(tl.float32)
    rounded = row.to(stream.dtype.element_ty)
    row = _normalised(rounded.to(tl.float32), eps, WIDTH)
    for index in tl.static_range(len(outs)):
        out = row * _load_row(weights[index], WIDTH, TILE) * factors[index]
        tl.store(outs[index] + start + column, out, column < WIDTH)
    tl.store(stream + start + column, rounded, column < WIDTH)
