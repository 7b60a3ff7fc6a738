"""Writes each token x [T, H] to its stops. It is read once, and rounded to FP8 on the way if the box has scales."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2
from ep_moe.kernels.comm.buffers import Peers, Stops, row_and_block, row_pointer, unless_failed
from ep_moe.kernels.common.runtime import launch, use_kernel
from ep_moe.kernels.quant.encoders import FP8_MAX
from ep_moe.kernels.quant.fp8_rows import GROUP, SMALLEST_SCALE, scale_for

_BLOCK, _WARPS = 2048, 4


def pack_into(values: Tensor, scales: Tensor | None, peers: Peers, x: Tensor, stops: Stops) -> None:
    if not use_kernel(x):
        token, slot = (stops.ranks >= 0).nonzero(as_tuple=True)
        rows = stops.rows[token, slot]
        if scales is not None:
            x, own_scales = _quantize_reference(x)
            scales[rows], values, x = own_scales[token], values.view(torch.uint8), x.view(torch.uint8)
        values[rows] = x[token]
        return
    tokens, width = x.shape
    block = min(max(next_power_of_2(width), GROUP.value), _BLOCK)
    launch(
        _pack_kernel, tokens * cdiv(width, block), x,
        values, values.stride(0), scales, None if scales is None else scales.stride(0), *peers, x, *x.stride(), *stops,
        WIDTH=width, TOP_K=stops.ranks.shape[1], BLOCK=block, num_warps=_WARPS,
    )  # fmt: skip


def _quantize_reference(x: Tensor) -> tuple[Tensor, Tensor]:
    width = x.shape[1]
    groups = F.pad(x.float(), (0, -width % GROUP.value)).unflatten(1, (-1, GROUP.value))
    scales = (groups.abs().amax(2) / FP8_MAX).clamp(min=SMALLEST_SCALE.value)
    return (groups / scales[..., None]).flatten(1)[:, :width].to(torch.float8_e4m3fn).contiguous(), scales


@triton.jit
def _pack_kernel(
    values, stride, scales, scales_stride, distances, failed, x, x_row, x_column, stop_ranks, stop_rows,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, block = row_and_block(WIDTH, BLOCK)
    group = block * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)[:, None]
    column = group * GROUP + tl.arange(0, GROUP)[None, :]
    data = tl.load(x + token * x_row + column.to(tl.int64) * x_column, column < WIDTH, other=0.0)
    # All addresses come first: a load cannot move ahead of a store.
    targets = ()
    for slot in tl.static_range(TOP_K):
        rank, row = tl.load(stop_ranks + token * TOP_K + slot), tl.load(stop_rows + token * TOP_K + slot)
        goes = rank >= 0
        to_values = row_pointer(values, stride, distances, rank, row, goes)
        to_scales = to_values if scales is None else row_pointer(scales, scales_stride, distances, rank, row, goes)
        targets += ((unless_failed(tl.where(goes, WIDTH, 0), failed), to_values, to_scales),)  # type: ignore[assignment]
    if scales is not None:
        data = data.to(tl.float32)
        scale = scale_for(tl.max(tl.abs(data), 1, keep_dims=True))
        data = tl.div_rn(data, scale).to(values.dtype.element_ty)
    for slot in tl.static_range(TOP_K):
        width, to_values, to_scales = targets[slot]  # type: ignore[var-annotated]
        tl.store(to_values + column, data, column < width)
        if scales is not None:
            tl.store(to_scales + group, scale, group * GROUP < width)
