"""Moves the rows of a dispatch: tokens into their destinations' buffers, and results back out of them.

Only rows that hold a token are moved. A sender knows them by its destinations, and a receiver by their slots.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2
from ep_moe.kernels.comm.buffers import Destinations, Peers, row_pointer, unless_failed
from ep_moe.kernels.common.runtime import launch, use_kernel
from ep_moe.kernels.quant.encoders import FP8_MAX
from ep_moe.kernels.quant.fp8_rows import GROUP, SMALLEST_SCALE, scale_for
from ep_moe.kernels.routing.rows import combine_into

_BLOCK, _COLLECT_BLOCK, _WARPS = 2048, 1024, 4


def pack_into(values: Tensor, scales: Tensor | None, peers: Peers, x: Tensor, destinations: Destinations) -> None:
    """Write each token of x [T, W] to its destinations. It is read once, and rounded to FP8 if there are `scales`."""
    if not use_kernel(x):
        token, slot = (destinations.ranks >= 0).nonzero(as_tuple=True)
        rows = destinations.rows[token, slot]
        if scales is not None:
            x, own_scales = _quantize_reference(x)
            scales[rows], values, x = own_scales[token], values.view(torch.uint8), x.view(torch.uint8)
        values[rows] = x[token]
        return
    tokens, width = x.shape
    block = min(max(next_power_of_2(width), GROUP.value), _BLOCK)
    launch(
        _pack_kernel, tokens * cdiv(width, block), x,
        values, values.stride(0), scales, None if scales is None else scales.stride(0), *peers, x, *x.stride(),
        *destinations, WIDTH=width, TOP_K=destinations.ranks.shape[1], BLOCK=block, num_warps=_WARPS,
    )  # fmt: skip


def publish_into(buffer: Tensor, rows: Tensor, slots: Tensor, failed: Tensor | None) -> None:
    """Copy the rows [N, W] that hold a token into a buffer, for peers to collect. Its other rows stay as they are."""
    _copy(buffer, rows, None, slots, failed, fill=False)


def unpack_into(out: Tensor, values: Tensor, scales: Tensor | None, slots: Tensor, failed: Tensor | None) -> None:
    """Copy the rows that hold a token out of a buffer, and zero the rest. FP8 values are multiplied by `scales`."""
    if use_kernel(out):
        _copy(out, values, scales, slots, failed, fill=True)
        return
    if scales is not None:
        values = values.float() * scales.repeat_interleave(GROUP.value, 1)[:, : values.shape[1]]
    out.copy_(values.where((slots >= 0).any(1, keepdim=True), 0))


def collect_into(out: Tensor, buffer: Tensor, peers: Peers, destinations: Destinations) -> None:
    """out[t] = the sum of token t's rows. The routing alone fixes the order, so every transport gives the same bits."""
    if not use_kernel(out):
        combine_into(out, buffer, destinations.rows.where(destinations.ranks >= 0, -1), None, None)
        return
    tokens, width = out.shape
    block = min(next_power_of_2(width), _COLLECT_BLOCK)
    launch(
        _collect_kernel, tokens * cdiv(width, block), out, out, buffer, buffer.stride(0), *peers, *destinations,
        WIDTH=width, TOP_K=destinations.ranks.shape[1], BLOCK=block, num_warps=_WARPS,
    )  # fmt: skip


def _quantize_reference(x: Tensor) -> tuple[Tensor, Tensor]:
    width = x.shape[1]
    groups = F.pad(x.float(), (0, -width % GROUP.value)).unflatten(1, (-1, GROUP.value))
    scales = (groups.abs().amax(2) / FP8_MAX).clamp(min=SMALLEST_SCALE.value)
    return (groups / scales[..., None]).flatten(1)[:, :width].to(torch.float8_e4m3fn).contiguous(), scales


def _copy(out: Tensor, source: Tensor, scales: Tensor | None, slots: Tensor, failed: Tensor | None, fill: bool) -> None:
    rows, width = source.shape
    block, top_k = min(max(next_power_of_2(width), GROUP.value), _BLOCK), slots.shape[1]
    launch(
        _copy_kernel, rows * cdiv(width, block), out,
        out, out.stride(0), source, *source.stride(), scales, None if scales is None else scales.stride(0),
        slots.contiguous(), failed, WIDTH=width, TOP_K=top_k, LANES=next_power_of_2(top_k), BLOCK=block, FILL=fill,
    )  # fmt: skip


@triton.jit
def _pack_kernel(
    values, stride, scales, scales_stride, distances, failed, x, x_row, x_column, dest_ranks, dest_rows,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, block = _row_and_block(WIDTH, BLOCK)
    group = block * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)[:, None]
    column = group * GROUP + tl.arange(0, GROUP)[None, :]
    data = tl.load(x + token * x_row + column.to(tl.int64) * x_column, column < WIDTH, other=0.0)
    # Load all addresses first, because the compiler cannot move a load ahead of a store.
    targets = ()
    for slot in tl.static_range(TOP_K):
        rank, row = tl.load(dest_ranks + token * TOP_K + slot), tl.load(dest_rows + token * TOP_K + slot)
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


@triton.jit
def _copy_kernel(
    out, out_row, source, source_row, source_column, scales, scales_row, slots, failed,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, FILL: tl.constexpr,
):  # fmt: skip
    row, block = _row_and_block(WIDTH, BLOCK)
    lane = tl.arange(0, LANES)
    used = tl.max(tl.load(slots + row * TOP_K + lane, lane < TOP_K, other=-1)) >= 0
    width = unless_failed(tl.where(used, WIDTH, 0), failed)
    group = block * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)[:, None]
    column = group * GROUP + tl.arange(0, GROUP)[None, :]
    data = tl.load(source + row * source_row + column.to(tl.int64) * source_column, column < width)
    if FILL:
        if scales is not None:
            data = data.to(tl.float32) * tl.load(scales + row * scales_row + group, group * GROUP < width)
        data = _nan_if_failed(tl.where(column < width, data, 0.0), failed)
        tl.store(out + row * out_row + column, data, column < WIDTH)
    else:
        tl.store(out + row * out_row + column, data, column < width)


@triton.jit
def _collect_kernel(
    out, buffer, stride, distances, failed, dest_ranks, dest_rows,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, block = _row_and_block(WIDTH, BLOCK)
    column = block * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        rank, row = tl.load(dest_ranks + token * TOP_K + slot), tl.load(dest_rows + token * TOP_K + slot)
        source = row_pointer(buffer, stride, distances, rank, row, rank >= 0)
        total += tl.load(source + column, column < tl.where(rank >= 0, WIDTH, 0), other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, _nan_if_failed(total, failed), column < WIDTH)


@triton.jit
def _nan_if_failed(values, failed):
    if failed is not None:
        values = tl.where(tl.load(failed) == 0, values, float("nan"))
    return values


@triton.jit
def _row_and_block(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """A program owns one block of one row's columns."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
