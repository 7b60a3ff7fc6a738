"""RoPE on queries and keys for training, with each head's RMSNorm before it: one launch forward, and one backward.

q [B, S, N, D], k [B, S, G, D], cos and sin [B or 1, S, ·]. The first `2 · half` values of a head turn, value i with
value `i + half`. A program loads each head twice, once with those halves swapped, so no value moves between threads.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import next_power_of_2, widen
from ep_moe.kernels.common.ops import contiguous, custom_op
from ep_moe.kernels.common.runtime import launch, use_kernel
from ep_moe.kernels.dense.norm import rms_norm
from ep_moe.kernels.dense.rms_norm import inverse_rms, norm_gradient, programs_for

MAX_HEAD_DIM = 1024


def norm_and_rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    half: int,
    gains: tuple[Tensor, Tensor] | None = None,
    offset: float = 0.0,
    eps: float = 0.0,
) -> list[Tensor]:
    """The contiguous results. The tables hold `2 · half` values, or `half` that serve both halves, and get no gradient.

    With `gains` [D] for q and for k, each head is first normalised with `offset + gain`.
    """
    q_gain, k_gain = gains or (None, None)
    if use_kernel(q):
        return list(_forward(q, k, q_gain, k_gain, cos, sin, half, offset, eps))
    cos, sin = (widen(table)[:, :, None] for table in (cos, sin))

    def turned(x: Tensor, gain: Tensor | None) -> Tensor:
        wide = widen(x) if gain is None else rms_norm(widen(x), offset + widen(gain), eps)
        low, high, rest = wide.split([half, half, x.shape[3] - 2 * half], 3)
        pair = low * cos[..., :half] - high * sin[..., :half], high * cos[..., -half:] + low * sin[..., -half:]
        return torch.cat([*pair, rest], 3).to(x.dtype).contiguous()

    return [turned(q, q_gain), turned(k, k_gain)]


def _strided(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    x = x if x.stride(3) == 1 else x.contiguous()
    return x, x.stride()[:3]


def _common(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, half: int) -> tuple[tuple, dict[str, int]]:
    """The arguments and the constants that both kernels take."""
    batch, length, heads, width = q.shape
    tile = next_power_of_2(width)
    constants = {"Q_HEADS": heads, "K_HEADS": k.shape[2], "WIDTH": width, "TILE": tile, "HEADS": max(1024 // tile, 1)}
    constants |= {"HALF": half, "TABLE": cos.shape[2], "ALIGNED": math.gcd(half, width, 8)}
    return (cos.contiguous(), sin.contiguous(), batch * length, length, len(cos) * length), constants


def _empty_results(q: Tensor, k: Tensor, *unused: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.settings = inputs[6:]
    ctx.save_for_backward(*(inputs[:4] if inputs[2] is not None else [None] * 4), *inputs[4:6])


def _backward(ctx: Any, d_q: Tensor, d_k: Tensor) -> tuple:
    want_gains = any(ctx.needs_input_grad[2:4])
    arguments: tuple = d_q, d_k, *ctx.saved_tensors, *ctx.settings, want_gains
    d_q, d_k, *d_gains = _gradients(*arguments)
    return d_q, d_k, *(d_gains[0].unbind() if want_gains else (None, None)), *[None] * 5


@custom_op("norm_and_rope", _empty_results, _backward, _save)
def _forward(
    q: Tensor,
    k: Tensor,
    q_gain: Tensor | None,
    k_gain: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    half: int,
    offset: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    results, (arguments, constants) = _empty_results(q, k), _common(q, k, cos, sin, half)
    launch(
        _rope_kernel, q.shape[0] * q.shape[1], q, *_strided(q), *_strided(k), contiguous(q_gain), contiguous(k_gain),
        *results, *arguments, offset, eps, **constants,
    )  # fmt: skip
    return results


def _empty_gradients(d_q: Tensor, d_k: Tensor, *rest: Any) -> list[Tensor]:
    return [*_empty_results(d_q, d_k), *([d_q.new_empty(2, d_q.shape[3])] if rest[-1] else [])]


@custom_op("norm_and_rope_backward", _empty_gradients)
def _gradients(
    d_q: Tensor,
    d_k: Tensor,
    q: Tensor | None,
    k: Tensor | None,
    q_gain: Tensor | None,
    k_gain: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    half: int,
    offset: float,
    eps: float,
    want_gains: bool,
) -> list[Tensor]:
    results, (arguments, constants) = _empty_results(d_q, d_k), _common(d_q, d_k, cos, sin, half)
    programs = 4 * programs_for(d_q.shape[0] * d_q.shape[1], d_q)  # its programs are a quarter of the norm's size
    sums = d_q.new_empty(programs, 2, d_q.shape[3], dtype=torch.float32) if want_gains else None
    saved = (None,) * 4 if q is None or k is None else (*_strided(q), *_strided(k))
    launch(
        _rope_grad_kernel, programs, d_q, *_strided(d_q), *_strided(d_k), *saved, contiguous(q_gain),
        contiguous(k_gain), *results, sums, *arguments, offset, eps, **constants,
    )  # fmt: skip
    return [*results] if sums is None else [*results, sums.sum(0).to(d_q.dtype)]


@triton.jit
def _columns(TILE: tl.constexpr, HALF: tl.constexpr, ALIGNED: tl.constexpr):
    """A head's columns [TILE], and the column that each one turns with. Those that do not turn have themselves."""
    column = tl.arange(0, TILE)
    partner = tl.where(column < HALF, column + HALF, tl.where(column < 2 * HALF, column - HALF, column))
    return column, tl.max_contiguous(tl.multiple_of(partner, ALIGNED), ALIGNED)


@triton.jit
def _load_table(table, column, other, HALF: tl.constexpr, TABLE: tl.constexpr, ALIGNED: tl.constexpr):
    place = tl.max_contiguous(tl.multiple_of(column % TABLE, ALIGNED), ALIGNED)
    return tl.load(table + place, tl.arange(0, column.shape[0]) < 2 * HALF, other=other).to(tl.float32)[None, :]


@triton.jit
def _load_heads(x, strides, token, length, head, column, inside):
    first = x + token // length * strides[0] + token % length * strides[1] + head.to(tl.int64) * strides[2]
    return tl.load(first + column[None, :], inside, other=0.0).to(tl.float32)


@triton.jit
def _load_gain(gain, column, offset, WIDTH: tl.constexpr):
    return offset + tl.load(gain + column, tl.arange(0, column.shape[0]) < WIDTH, other=0.0).to(tl.float32)[None, :]


@triton.jit
def _turn_heads(
    x, strides, gain, out, token, length, column, partner, cos, sin, offset, eps,
    COUNT: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    if gain is not None:
        cos *= _load_gain(gain, column, offset, WIDTH)
        sin *= _load_gain(gain, partner, offset, WIDTH)
    for first in range(0, COUNT, HEADS):
        head = first + tl.arange(0, HEADS)[:, None]
        inside = (head < COUNT) & (column[None, :] < WIDTH)
        values = _load_heads(x, strides, token, length, head, column, inside)
        turned = values * cos + _load_heads(x, strides, token, length, head, partner, inside) * sin
        if gain is not None:
            turned *= inverse_rms(values, eps, WIDTH)
        tl.store(out + (token * COUNT + head) * WIDTH + column[None, :], turned, inside)


@triton.jit(do_not_specialize=["tokens", "length", "table_rows"])
def _rope_kernel(
    q, q_strides, k, k_strides, q_gain, k_gain, q_out, k_out, cos, sin, tokens, length, table_rows, offset, eps,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, HEADS: tl.constexpr,
    HALF: tl.constexpr, TABLE: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column, partner = _columns(TILE, HALF, ALIGNED)
    cosine = _load_table(cos + token % table_rows * TABLE, column, 1.0, HALF, TABLE, ALIGNED)
    sine = _load_table(sin + token % table_rows * TABLE, column, 0.0, HALF, TABLE, ALIGNED)
    sine = tl.where(column[None, :] < HALF, -sine, sine)
    _turn_heads(q, q_strides, q_gain, q_out, token, length, column, partner, cosine, sine, offset, eps,
                Q_HEADS, HEADS, WIDTH)  # fmt: skip
    _turn_heads(k, k_strides, k_gain, k_out, token, length, column, partner, cosine, sine, offset, eps,
                K_HEADS, HEADS, WIDTH)  # fmt: skip


@triton.jit
def _turn_back(
    d_out, d_strides, x, strides, gain, d_x, d_gain, token, length, column, partner, cos, sin, offset, eps,
    COUNT: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    for first in range(0, COUNT, HEADS):
        head = first + tl.arange(0, HEADS)[:, None]
        inside = (head < COUNT) & (column[None, :] < WIDTH)
        grad = _load_heads(d_out, d_strides, token, length, head, column, inside) * cos
        grad += _load_heads(d_out, d_strides, token, length, head, partner, inside) * sin
        if gain is not None:
            values = _load_heads(x, strides, token, length, head, column, inside)
            grad, terms = norm_gradient(grad, values, _load_gain(gain, column, offset, WIDTH), eps, WIDTH)
            d_gain += tl.where(inside, terms, 0.0)
        tl.store(d_x + (token * COUNT + head) * WIDTH + column[None, :], grad, inside)
    return d_gain


@triton.jit(do_not_specialize=["tokens", "length", "table_rows"])
def _rope_grad_kernel(
    d_q_out, d_q_strides, d_k_out, d_k_strides, q, q_strides, k, k_strides, q_gain, k_gain, d_q, d_k, sums,
    cos, sin, tokens, length, table_rows, offset, eps,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, HEADS: tl.constexpr,
    HALF: tl.constexpr, TABLE: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    column, partner = _columns(TILE, HALF, ALIGNED)
    d_q_gain, d_k_gain = tl.zeros((HEADS, TILE), tl.float32), tl.zeros((HEADS, TILE), tl.float32)
    for index in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        cosine = _load_table(cos + token % table_rows * TABLE, column, 1.0, HALF, TABLE, ALIGNED)
        sine = _load_table(sin + token % table_rows * TABLE, partner, 0.0, HALF, TABLE, ALIGNED)
        sine = tl.where(column[None, :] < HALF, sine, -sine)
        d_q_gain = _turn_back(d_q_out, d_q_strides, q, q_strides, q_gain, d_q, d_q_gain, token, length,
                              column, partner, cosine, sine, offset, eps, Q_HEADS, HEADS, WIDTH)  # fmt: skip
        d_k_gain = _turn_back(d_k_out, d_k_strides, k, k_strides, k_gain, d_k, d_k_gain, token, length,
                              column, partner, cosine, sine, offset, eps, K_HEADS, HEADS, WIDTH)  # fmt: skip
    if sums is not None:
        sums += tl.program_id(0) * (2 * WIDTH) + column
        tl.store(sums, tl.sum(d_q_gain, 0), column < WIDTH)
        tl.store(sums + WIDTH, tl.sum(d_k_gain, 0), column < WIDTH)
