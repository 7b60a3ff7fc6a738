"""Copies the rows [N, W] that hold a token, into a box or out of one. They are those with a slot [N, K] in use."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2
from ep_moe.kernels.comm.buffers import nan_if_failed, row_and_block, unless_failed
from ep_moe.kernels.common.runtime import launch, use_kernel
from ep_moe.kernels.quant.fp8_rows import GROUP


def publish_into(box: Tensor, rows: Tensor, slots: Tensor, failed: Tensor | None) -> None:
    """The box's other rows stay as they are."""
    _copy(box, rows, None, slots, failed, fill=False)


def unpack_into(out: Tensor, values: Tensor, scales: Tensor | None, slots: Tensor, failed: Tensor | None) -> None:
    """The other rows become zero. FP8 values are multiplied by their `scales`."""
    if use_kernel(out):
        _copy(out, values, scales, slots, failed, fill=True)
        return
    if scales is not None:
        values = values.float() * scales.repeat_interleave(GROUP.value, 1)[:, : values.shape[1]]
    out.copy_(values.where((slots >= 0).any(1, keepdim=True), 0))


def _copy(out: Tensor, source: Tensor, scales: Tensor | None, slots: Tensor, failed: Tensor | None, fill: bool) -> None:
    rows, width = source.shape
    block, top_k = min(max(next_power_of_2(width), GROUP.value), 2048), slots.shape[1]
    launch(
        _copy_kernel, rows * cdiv(width, block), out,
        out, out.stride(0), source, *source.stride(), scales, None if scales is None else scales.stride(0),
        slots.contiguous(), failed, WIDTH=width, TOP_K=top_k, LANES=next_power_of_2(top_k), BLOCK=block, FILL=fill,
    )  # fmt: skip


@triton.jit
def _copy_kernel(
    out, out_row, source, source_row, source_column, scales, scales_row, slots, failed,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, FILL: tl.constexpr,
):  # fmt: skip
    row, block = row_and_block(WIDTH, BLOCK)
    lane = tl.arange(0, LANES)
    used = tl.max(tl.load(slots + row * TOP_K + lane, lane < TOP_K, other=-1)) >= 0
    width = unless_failed(tl.where(used, WIDTH, 0), failed)
    group = block * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)[:, None]
    column = group * GROUP + tl.arange(0, GROUP)[None, :]
    data = tl.load(source + row * source_row + column.to(tl.int64) * source_column, column < width)
    if FILL:
        if scales is not None:
            data = data.to(tl.float32) * tl.load(scales + row * scales_row + group, group * GROUP < width)
        data = nan_if_failed(tl.where(column < width, data, 0.0), failed)
        tl.store(out + row * out_row + column, data, column < WIDTH)
    else:
        tl.store(out + row * out_row + column, data, column < width)
