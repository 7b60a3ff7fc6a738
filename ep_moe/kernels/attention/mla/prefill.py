"""Expanded attention over packed requests, which also returns the log-sum-exp.

q [T, N, dn + dr], kv [S, N, dn + dv], k_rope [S, dr] -> out [T, N, dv], lse [T, N].
The operands are read as the projections leave them: the RoPE key that all heads share is never copied to each.
"""

from itertools import pairwise
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import next_power_of_2, widen
from ep_moe.kernels.attention import softmax
from ep_moe.kernels.attention.mla.prefill_tiles import count_programs, find_tile
from ep_moe.kernels.common.ops import custom_op
from ep_moe.kernels.common.runtime import launch, suits_hopper_kernels, use_kernel

_REFERENCE_ROWS = 256  # bounds the scores that the reference holds


def _empty_results(q: Tensor, kv: Tensor, k_rope: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    value_dim, wide = kv.shape[2] - q.shape[2] + k_rope.shape[1], torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(*q.shape[:2], value_dim), q.new_empty(q.shape[:2], dtype=wide)


@custom_op("mla_prefill", _empty_results)
def mla_prefill(
    q: Tensor, kv: Tensor, k_rope: Tensor, query_starts: Tensor, key_starts: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Starts are int32 [B + 1]. Without `key_starts` the keys are the queries' own tokens, seen causally.

    With them, each query sees all keys of its request, and one that has none gives 0 and -inf.
    """
    out, lse = _empty_results(q, kv, k_rope)
    causal, starts = key_starts is None, (query_starts, query_starts if key_starts is None else key_starts)
    operands = q.contiguous(), kv.contiguous(), k_rope.contiguous()
    if not use_kernel(q):
        attend = _attend_reference
    elif (q.shape[2], kv.shape[2], k_rope.shape[1]) == (192, 256, 64) and suits_hopper_kernels(*operands):
        from ep_moe.kernels.attention.mla import prefill_hopper

        attend = prefill_hopper.attend
    else:
        attend = _attend_portable
    with torch.autocast("cpu" if q.is_meta else q.device.type, enabled=False):
        attend(out, lse, *operands, tuple(each.contiguous() for each in starts), causal, scale)
    return out, lse


def _attend_reference(
    out: Tensor, lse: Tensor, q: Tensor, kv: Tensor, k_rope: Tensor, starts: tuple, causal: bool, scale: float
) -> None:
    k_nope, values = widen(kv).split([kv.shape[2] - out.shape[2], out.shape[2]], 2)
    keys = torch.cat([k_nope, widen(k_rope)[:, None].expand(-1, kv.shape[1], -1)], 2)
    for (start, end), (key_start, key_end) in zip(*(pairwise(each.tolist()) for each in starts), strict=True):
        for first in range(start, end, _REFERENCE_ROWS):
            rows = slice(first, min(first + _REFERENCE_ROWS, end))
            seen = slice(key_start, rows.stop if causal else key_end)
            scores = torch.einsum("tnd,snd->tns", widen(q[rows]), keys[seen]) * scale
            if causal:
                key, query = (torch.arange(each.start, each.stop, device=q.device) for each in (seen, rows))
                scores.masked_fill_(key > query[:, None, None], -torch.inf)
            lse[rows] = scores.logsumexp(2)
            out[rows] = torch.einsum("tns,snd->tnd", scores.softmax(2), values[seen])


def _choose_tiles(q: Tensor, value_dim: int) -> tuple[int, int, int, int]:
    """Rows, keys, warps and stages."""
    if q.itemsize == 4:
        return 32, 32, 8, 1
    return (128, 64, 8, 2) if q.shape[2] + value_dim <= 320 else (64, 32, 4, 2)


def _attend_portable(
    out: Tensor, lse: Tensor, q: Tensor, kv: Tensor, k_rope: Tensor, starts: tuple, causal: bool, scale: float
) -> None:
    (tokens, heads, value_dim), batch = out.shape, len(starts[0]) - 1
    widths = {"NOPE": kv.shape[2] - value_dim, "ROPE": k_rope.shape[1], "VALUE": value_dim}
    padded = {f"{name}_TILE": max(16, next_power_of_2(width)) for name, width in widths.items()}
    rows, keys, warps, stages = _choose_tiles(q, value_dim)
    launch(
        _prefill_kernel, count_programs(tokens, batch, heads, rows), out,
        out, lse, q, kv, k_rope, *starts, batch, heads, scale * softmax.LOG2_E,
        CAUSAL=causal, ROWS=rows, KEYS=keys, **widths, **padded, num_warps=warps, num_stages=stages,
    )  # fmt: skip


@triton.jit
def _load(rows, exists, WIDTH: tl.constexpr, TILE: tl.constexpr):
    column = tl.arange(0, TILE)[None, :]
    return tl.load(rows[:, None] + column, exists[:, None] & (column < WIDTH), other=0.0)


@triton.jit(do_not_specialize=["batch"], do_not_specialize_on_alignment=["key_starts"])
def _prefill_kernel(
    out, lse, q, kv, k_rope, query_starts, key_starts, batch, heads, scale,
    CAUSAL: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    NOPE: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr,
    NOPE_TILE: tl.constexpr, ROPE_TILE: tl.constexpr, VALUE_TILE: tl.constexpr,
):  # fmt: skip
    head, first_row, queries, keys = find_tile(query_starts, key_starts, batch, heads, ROWS)
    if first_row >= queries[1]:
        return
    row = first_row + tl.arange(0, ROWS)
    line, inside = (queries[0] + row).to(tl.int64) * heads + head, row < queries[1]
    q_nope = _load(q + line * (NOPE + ROPE), inside, NOPE, NOPE_TILE)
    if ROPE:
        q_rope = _load(q + line * (NOPE + ROPE) + NOPE, inside, ROPE, ROPE_TILE)
    peak, total = tl.full((ROWS,), softmax.LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    summed = tl.zeros((ROWS, VALUE_TILE), tl.float32)
    for first_key in range(0, tl.minimum(first_row + ROWS, keys[1]) if CAUSAL else keys[1], KEYS):
        key = first_key + tl.arange(0, KEYS)
        token, exists = (keys[0] + key).to(tl.int64), key < keys[1]
        expanded = kv + (token * heads + head) * (NOPE + VALUE)
        products = tl.dot(q_nope, _load(expanded, exists, NOPE, NOPE_TILE).T, input_precision="ieee")
        if ROPE:
            rope_keys = _load(k_rope + token * ROPE, exists, ROPE, ROPE_TILE)
            products = tl.dot(q_rope, rope_keys.T, products, input_precision="ieee")
        visible = key[None, :] <= row[:, None] if CAUSAL else exists[None, :]
        weights, decay, peak = softmax.advance(tl.where(visible, products, -float("inf")), peak, scale)
        total = total * decay + tl.sum(weights, 1)
        values = _load(expanded + NOPE, exists, VALUE, VALUE_TILE)
        summed = tl.dot(weights.to(values.dtype), values, summed * decay[:, None], input_precision="ieee")
    result, row_lse = softmax.finish(summed, total, peak)
    column = tl.arange(0, VALUE_TILE)[None, :]
    tl.store(out + line[:, None] * VALUE + column, result, inside[:, None] & (column < VALUE))
    tl.store(lse + line, row_lse, inside)
