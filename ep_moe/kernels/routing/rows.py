"""Move rows between token order [T, H] and sorted order [rows, H].

`positions` [T, K] are distinct and say where each pair's row lies. Those from `offsets[-1]` on are skipped, never
read or multiplied by zero. A program owns one token, so a token is read or written once and no sum needs atomics.
`spread` and `combine` are differentiable, each the other's backward pass.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2, widen
from ep_moe.kernels.common.ops import contiguous, custom_op, writes_into
from ep_moe.kernels.common.pdl import launch_pdl, pdl_wait
from ep_moe.kernels.common.runtime import launch, use_kernel

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@writes_into("rows")
def spread_into(rows: Tensor, x: Tensor, positions: Tensor, offsets: Tensor | None) -> None:
    """rows[positions[t, j]] = x[t], bit for bit."""
    rows, x = rows.view(_BITS[x.itemsize]), x.view(_BITS[x.itemsize])
    if use_kernel(x):
        _launch_by_token(_spread_kernel, x, rows, positions, offsets)
    else:
        token, slot = _kept(positions, offsets, rows)
        rows[positions[token, slot]] = x[token]


@writes_into("out")
def combine_into(out: Tensor, rows: Tensor, positions: Tensor, offsets: Tensor | None, weights: Tensor | None) -> None:
    """out[t] = sum over j of weights[t, j] · rows[positions[t, j]]."""
    if use_kernel(rows):
        _launch_by_token(_combine_kernel, out, rows, positions, offsets, contiguous(weights))
        return
    token, slot = _kept(positions, offsets, rows)
    terms = widen(rows[positions[token, slot]])
    if weights is not None:
        terms = terms * weights[token, slot, None].to(terms.dtype)
    out.copy_(terms.new_zeros(out.shape).index_add_(0, token, terms))


def zero_outside(rows: Tensor, offsets: Tensor) -> None:
    """Clear the rows that no expert owns, and touch no others."""
    if use_kernel(rows):
        launch(_zero_kernel, cdiv(len(rows), 16), rows, rows, offsets, offsets[-1:], *rows.shape, ROWS=16, BLOCK=256)
    else:
        rows[: offsets[0]] = 0
        rows[offsets[-1] :] = 0


def _empty_rows(x: Tensor, positions: Tensor, offsets: Tensor | None, num_rows: int) -> Tensor:
    return x.new_empty(num_rows, x.shape[1])


def _empty_tokens(rows: Tensor, positions: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
    return rows.new_empty(positions.shape[0], rows.shape[1])


def _empty_gradients(d_out: Tensor, rows: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    weights = others[-1]
    return rows.new_empty(rows.shape), weights.new_empty(weights.shape)


def _save_spread(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _spread_backward(ctx: Any, d_rows: Tensor) -> tuple:
    positions, offsets = ctx.saved_tensors
    return combine(d_rows, positions, offsets, None), None, None, None


def _save_combine(ctx: Any, inputs: tuple, output: Tensor) -> None:
    rows, positions, offsets, weights = inputs
    ctx.num_rows = rows.shape[0]
    ctx.save_for_backward(None if weights is None else rows, positions, offsets, weights)


def _combine_backward(ctx: Any, d_out: Tensor) -> tuple:
    rows, positions, offsets, weights = ctx.saved_tensors
    if weights is None:  # callers without weights sum every row, so none is left unwritten
        return spread(d_out, positions, offsets, ctx.num_rows), None, None, None
    d_rows, d_weights = _combine_grad(d_out, rows, positions, offsets, weights)
    return d_rows, None, None, d_weights


@custom_op("spread", _empty_rows, _spread_backward, _save_spread)
def spread(x: Tensor, positions: Tensor, offsets: Tensor | None, num_rows: int) -> Tensor:
    rows = _empty_rows(x, positions, offsets, num_rows)
    spread_into(rows, x, positions, offsets)
    return rows


@custom_op("combine", _empty_tokens, _combine_backward, _save_combine)
def combine(rows: Tensor, positions: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
    out = _empty_tokens(rows, positions, offsets, weights)
    combine_into(out, rows, positions, offsets, weights)
    return out


@custom_op("combine_grad", _empty_gradients)
def _combine_grad(
    d_out: Tensor, rows: Tensor, positions: Tensor, offsets: Tensor | None, weights: Tensor
) -> tuple[Tensor, Tensor]:
    d_rows, d_weights = rows.new_zeros(rows.shape), weights.new_zeros(weights.shape)
    if use_kernel(rows):
        extra = (weights.contiguous(), d_rows, d_weights)
        _launch_by_token(_combine_grad_kernel, d_out, rows, positions, offsets, *extra, whole_rows=True)
    else:
        token, slot = _kept(positions, offsets, rows)
        d_terms = widen(d_out[token])
        d_rows[positions[token, slot]] = (d_terms * weights[token, slot, None]).to(rows.dtype)
        d_weights[token, slot] = (d_terms * rows[positions[token, slot]]).sum(1).to(weights.dtype)
    return d_rows, d_weights


def _kept(positions: Tensor, offsets: Tensor | None, rows: Tensor) -> tuple[Tensor, ...]:
    """The (token, slot) of every pair that has a row."""
    end = len(rows) if offsets is None else min(int(offsets[-1]), len(rows))
    return ((positions >= 0) & (positions < end)).nonzero(as_tuple=True)


def _launch_by_token(
    kernel: Any,
    tokens: Tensor,
    rows: Tensor,
    positions: Tensor,
    offsets: Tensor | None,
    *extra: Tensor | None,
    whole_rows: bool = False,
) -> None:
    num_tokens, width = tokens.shape
    top_k = positions.shape[1]
    slots = min(next_power_of_2(top_k), 8)
    block = min(next_power_of_2(width), 1024 if slots > 2 else 2048)
    programs = num_tokens if whole_rows else num_tokens * cdiv(width, block)
    end = None if offsets is None else offsets[-1:]
    arguments = (tokens, tokens.stride(), rows, rows.stride(), width, positions.contiguous(), end, len(rows), *extra)
    launch_pdl(kernel, programs, tokens, *arguments, TOP_K=top_k, SLOTS=slots, BLOCK=block)


@triton.jit
def _token_and_columns(width, BLOCK: tl.constexpr):
    blocks = tl.cdiv(width, BLOCK)
    program = tl.program_id(0)
    return (program // blocks).to(tl.int64), (program % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _load_slots(positions, end, num_rows, token, first, TOP_K: tl.constexpr, SLOTS: tl.constexpr):
    """Some of a token's pairs, their positions, and whether they have a row. Each is [SLOTS, 1]."""
    slot = first + tl.arange(0, SLOTS)[:, None]
    pair = token * TOP_K + slot
    position = tl.load(positions + pair, slot < TOP_K, other=-1).to(tl.int64)
    kept = (position >= 0) & (position < num_rows)
    if end is not None:
        kept &= position < tl.load(end)
    return pair, position, kept


@triton.jit(do_not_specialize=["num_rows"])
def _spread_kernel(
    x, x_strides, rows, row_strides, width, positions, end, num_rows,
    TOP_K: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token, column = _token_and_columns(width, BLOCK)
    column = column[None, :]
    values = tl.load(x + token * x_strides[0] + column * x_strides[1], column < width)
    for first in range(0, TOP_K, SLOTS):
        _, position, kept = _load_slots(positions, end, num_rows, token, first, TOP_K, SLOTS)
        tl.store(rows + position * row_strides[0] + column * row_strides[1], values, kept & (column < width))


@triton.jit(do_not_specialize=["num_rows"])
def _combine_kernel(
    out, out_strides, rows, row_strides, width, positions, end, num_rows, weights,
    TOP_K: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token, column = _token_and_columns(width, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, TOP_K, SLOTS):
        pair, position, kept = _load_slots(positions, end, num_rows, token, first, TOP_K, SLOTS)
        source = rows + position * row_strides[0] + column[None, :] * row_strides[1]
        terms = tl.load(source, kept & (column < width)[None, :], other=0.0).to(tl.float32)
        if weights is not None:
            terms *= tl.load(weights + pair, kept, other=0.0).to(tl.float32)
        total += tl.sum(terms, 0)
    tl.store(out + token * out_strides[0] + column * out_strides[1], total, column < width)


@triton.jit(do_not_specialize=["num_rows"])
def _combine_grad_kernel(
    d_out, out_strides, rows, row_strides, width, positions, end, num_rows, weights, d_rows, d_weights,
    TOP_K: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    for first in range(0, TOP_K, SLOTS):
        pair, position, kept = _load_slots(positions, end, num_rows, token, first, TOP_K, SLOTS)
        weight = tl.load(weights + pair, kept, other=0.0).to(tl.float32)
        d_weight = tl.zeros((SLOTS, 1), tl.float32)
        for start in range(0, width, BLOCK):
            column = (start + tl.arange(0, BLOCK)[None, :]).to(tl.int64)
            inside = kept & (column < width)
            grad = tl.load(d_out + token * out_strides[0] + column * out_strides[1], column < width, other=0.0)
            row = tl.load(rows + position * row_strides[0] + column * row_strides[1], inside, other=0.0)
            d_weight += tl.sum(grad.to(tl.float32) * row.to(tl.float32), 1, keep_dims=True)
            tl.store(d_rows + position * width + column, grad.to(tl.float32) * weight, inside)
        tl.store(d_weights + pair, d_weight, kept)


@triton.jit(do_not_specialize=["num_rows"])
def _zero_kernel(rows, begin, end, num_rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    outside = ((row < tl.load(begin)) | (row >= tl.load(end))) & (row < num_rows)
    if tl.max(outside.to(tl.int32)) > 0:
        for start in range(0, width, BLOCK):
            column = start + tl.arange(0, BLOCK)[None, :]
            tl.store(rows + row * width + column, 0.0, outside & (column < width))
