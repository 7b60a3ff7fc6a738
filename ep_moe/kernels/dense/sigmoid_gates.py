"""Multiplies an output by a sigmoid in place. Each is one launch with PDL, where PyTorch takes two or three."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2, widen
from ep_moe.kernels.common.pdl import launch_pdl, pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import use_kernel

_VALUES = 2048  # in one program of `gate_heads`


def gate_rows(out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """out [T, H] times the sigmoid of x [T, H] · weight [1, H]. `out` is contiguous."""
    if not use_kernel(out):
        return out.mul_((widen(x) @ widen(weight).T).sigmoid())
    tile = next_power_of_2(x.shape[1])
    launch_pdl(
        _gate_rows_kernel, len(out), out, out, x.contiguous(), weight,
        WIDTH=x.shape[1], TILE=tile, num_warps=min(max(tile // 512, 1), 16),
    )  # fmt: skip
    return out


def gate_heads(out: Tensor, qkv: Tensor) -> Tensor:
    """out [T, N, D] times the sigmoid of the D values that follow each head's query in qkv. Both are contiguous."""
    tokens, heads, width = out.shape
    if not use_kernel(out):
        return out.mul_(widen(qkv[:, : 2 * heads * width].unflatten(1, (heads, 2, width))[:, :, 1]).sigmoid())
    tile = next_power_of_2(width)
    rows = _VALUES // tile
    launch_pdl(
        _gate_heads_kernel, tokens * cdiv(heads, rows), out, out, qkv,
        HEADS=heads, WIDTH=width, STRIDE=qkv.shape[1], ROWS=rows, TILE=tile,
    )  # fmt: skip
    return out


@triton.jit
def _gate_rows_kernel(out, x, weight, WIDTH: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr):
    pdl_launch_dependents(PDL)
    column = tl.arange(0, TILE)
    place, exists = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    weights = tl.load(weight + column, exists, other=0.0)
    pdl_wait(PDL)
    row, inputs = tl.load(out + place, exists, other=0.0), tl.load(x + place, exists, other=0.0)
    logit = tl.sum(inputs.to(tl.float32) * weights.to(tl.float32))
    tl.store(out + place, row.to(tl.float32) * tl.sigmoid(logit), exists)


@triton.jit
def _gate_heads_kernel(
    out, qkv, HEADS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    pdl_launch_dependents(PDL)
    token, column = (tl.program_id(0) // PARTS).to(tl.int64), tl.arange(0, TILE)[None, :]
    head = tl.program_id(0) % PARTS * ROWS + tl.arange(0, ROWS)[:, None]
    place, exists = out + (token * HEADS + head) * WIDTH + column, (head < HEADS) & (column < WIDTH)
    pdl_wait(PDL)
    values = tl.load(place, exists, other=0.0)
    gate = tl.load(qkv + token * STRIDE + (2 * head + 1) * WIDTH + column, exists, other=0.0)
    tl.store(place, values.to(tl.float32) * tl.sigmoid(gate.to(tl.float32)), exists)
