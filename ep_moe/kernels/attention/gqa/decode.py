"""Split-KV attention of one query [N, D] for each of B requests over the paged KV cache.

The heads of a group are the rows of one matmul, so each key is read once. Requests are cut, on the device, into
splits of one size that together fill the card, whether there is one long request or a ragged batch. A second kernel
reduces the splits' partial results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2
from ep_moe.kernels.attention import softmax
from ep_moe.kernels.attention.gqa.keys import (
    Context,
    attend_keys,
    attend_reference,
    find_owner,
    first_visible,
    plan_for,
)
from ep_moe.kernels.common.pdl import launch_pdl, pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import gpu_of, use_kernel
from ep_moe.kernels.gemm.tiles import Tiles

_PROGRAMS_PER_SM = 2
_TILE_BYTES, _WARPS, _STAGES = 16384, 4, 3


def gqa_decode(out: Tensor, queries: Tensor, context: Context) -> None:
    """Fill `out` [B, N, D]. A request without keys gets zeros."""
    batch, heads, width = queries.shape
    if not use_kernel(queries):
        attend_reference(out, queries, [1] * batch, context)
        return
    kv_heads = context.cache.shape[2]
    keys = min(_TILE_BYTES // (next_power_of_2(width) * queries.itemsize), 64)
    plan = plan_for(Tiles(max(next_power_of_2(heads // kv_heads), 16), keys, 0, _WARPS, _STAGES), queries, context)
    target_splits = cdiv(_PROGRAMS_PER_SM * gpu_of(queries.device).multiprocessors, kv_heads)
    splits = target_splits + batch  # each request may end in a short one
    partial_out = queries.new_empty(splits, heads, width, dtype=torch.float32)
    partial_lse = partial_out.new_empty(splits, heads)
    shared = partial_out, partial_lse, context.seq_lens, batch, target_splits
    launch_pdl(
        _split_kv_kernel, splits * kv_heads, queries, *shared, queries, context.cache, context.table,
        context.table.stride(0), context.scale * softmax.LOG2_E, plan, num_warps=_WARPS, num_stages=_STAGES,
    )  # fmt: skip
    launch_pdl(_reduce_kernel, batch * heads, queries, *shared, out, plan, SPLITS=32, num_warps=2)


@triton.jit
def _count_splits(seq_lens, batch, target_splits, PLAN: tl.constexpr):
    """The number of splits of each request, and the tiles of keys in a split."""
    request = tl.arange(0, PLAN.lanes)
    lengths = tl.load(seq_lens + request, request < batch, other=0)
    tiles = tl.cdiv(lengths, PLAN.n) - first_visible(lengths - 1, PLAN) // PLAN.n
    size = tl.maximum(tl.cdiv(tl.sum(tiles), target_splits), 1)
    return tl.cdiv(tiles, size), size


@triton.jit(do_not_specialize=["batch", "table_stride"])
def _split_kv_kernel(
    partial_out, partial_lse, seq_lens, batch, target_splits, queries, cache, table, table_stride, scale,
    PLAN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    split, head = tl.program_id(0) // PLAN.kv_heads, tl.program_id(0) % PLAN.kv_heads
    counts, size = _count_splits(seq_lens, batch, target_splits, PLAN)
    request, number = find_owner(counts, split)
    if request < batch:
        row, column = tl.arange(0, PLAN.m), tl.arange(0, PLAN.columns)[None, :]
        exists = (row < PLAN.q_per_kv)[:, None] & (column < PLAN.width)
        line = (request * PLAN.kv_heads + head) * PLAN.q_per_kv + row
        q = tl.load(queries + line[:, None] * PLAN.width + column, exists, other=0.0)
        length = tl.load(seq_lens + request)
        first = (first_visible(length - 1, PLAN) // PLAN.n + number * size) * PLAN.n
        blocks, end = table + request.to(tl.int64) * table_stride, tl.minimum(first + size * PLAN.n, length)
        out, lse = attend_keys(q, row * 0 + length - 1, cache, blocks, head, first, end, scale, PLAN)
        line = tl.program_id(0) * PLAN.q_per_kv + row
        tl.store(partial_out + line[:, None] * PLAN.width + column, out, exists)
        tl.store(partial_lse + line, lse, row < PLAN.q_per_kv)


@triton.jit(do_not_specialize=["batch"])
def _reduce_kernel(
    partial_out, partial_lse, seq_lens, batch, target_splits, out,
    PLAN: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    HEADS: tl.constexpr = PLAN.kv_heads * PLAN.q_per_kv
    request, head, column = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.arange(0, PLAN.columns)
    counts, _ = _count_splits(seq_lens, batch, target_splits, PLAN)
    lane = tl.arange(0, PLAN.lanes)
    first, end = tl.sum(tl.where(lane < request, counts, 0)), tl.sum(tl.where(lane <= request, counts, 0))
    peak, total = tl.full((), softmax.LOWEST, tl.float32), tl.zeros((), tl.float32)
    summed = tl.zeros((PLAN.columns,), tl.float32)
    for base in range(first, end, SPLITS):
        split = base + tl.arange(0, SPLITS)
        line, exists = split * HEADS + head, (split < end)[:, None] & (column < PLAN.width)[None, :]
        lse = tl.load(partial_lse + line, split < end, other=-float("inf"))
        outs = tl.load(partial_out + line[:, None] * PLAN.width + column[None, :], exists, other=0.0)
        new_peak = tl.maximum(peak, tl.max(lse))
        weights, decay = tl.exp(lse - new_peak), tl.exp(peak - new_peak)
        summed = summed * decay + tl.sum(weights[:, None] * outs, 0)
        peak, total = new_peak, total * decay + tl.sum(weights)
    tl.store(
        out + tl.program_id(0) * PLAN.width + column, summed / tl.where(total == 0, 1.0, total), column < PLAN.width
    )
