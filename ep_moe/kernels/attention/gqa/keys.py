"""What decode and prefill share: the loop over a request's keys in the KV cache, and the reference of both."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import next_power_of_2, widen
from ep_moe.kernels.attention import softmax
from ep_moe.kernels.gemm.plan import make_plan
from ep_moe.kernels.gemm.tiles import Tiles

MAX_HEAD_DIM, MAX_GROUP = 256, 64


class Context(NamedTuple):
    """The keys of B requests, their new ones included. The metadata's builder has checked tables and lengths."""

    cache: Tensor
    table: Tensor  # [B, blocks]
    seq_lens: Tensor  # [B]
    scale: float
    window: int | None  # the sliding window: how many keys a query sees, its own included


def plan_for(tiles: Tiles, queries: Tensor, context: Context) -> object:
    """A tile is `tiles.m` query rows by `tiles.n` keys."""
    _, _, kv_heads, block_size, width = context.cache.shape
    return make_plan(
        tiles, kv_heads=kv_heads, q_per_kv=queries.shape[1] // kv_heads, width=width, block_size=block_size,
        columns=max(next_power_of_2(width), 16), lanes=max(next_power_of_2(len(context.seq_lens)), 128),
        window=context.window or 0,
    )  # fmt: skip


def attend_reference(out: Tensor, queries: Tensor, query_lens: list[int], context: Context) -> None:
    cache, table, seq_lens, scale, window = context
    for blocks, length, q, result in zip(
        table, seq_lens.tolist(), queries.split(query_lens), out.split(query_lens), strict=True
    ):
        key = torch.arange(length, device=out.device)
        keys, values = widen(cache[blocks[key // cache.shape[3]], :, :, key % cache.shape[3]]).unbind(1)
        scores = torch.einsum("tmgd,smd->mgts", widen(q).unflatten(1, (cache.shape[2], -1)), keys) * scale
        distance = torch.arange(length - len(q), length, device=out.device)[:, None] - key
        weights = scores.where((distance >= 0) & (distance < (window or length)), -torch.inf).softmax(3)
        result.copy_(torch.einsum("mgts,smd->tmgd", weights, values).flatten(1, 2))


@triton.jit
def find_owner(counts, index):
    """With `counts[b]` items for request b, laid end to end: the request of item `index`, and its number there."""
    passed = tl.cumsum(counts, 0) <= index
    return tl.sum(passed.to(tl.int32)), index - tl.sum(tl.where(passed, counts, 0))


@triton.jit
def first_visible(position, PLAN: tl.constexpr):
    return tl.maximum(position + 1 - PLAN.window, 0) if PLAN.window else position * 0


@triton.jit
def attend_keys(q, positions, cache, blocks, head, first, end, scale, PLAN: tl.constexpr):
    """Attend q [m, columns] at `positions` [m] to keys `first` to `end`. Return the output and its log-sum-exp."""
    HEAD: tl.constexpr = PLAN.block_size * PLAN.width
    column = tl.arange(0, PLAN.columns)[None, :]
    peak, total = tl.full((PLAN.m,), softmax.LOWEST, tl.float32), tl.zeros((PLAN.m,), tl.float32)
    summed = tl.zeros((PLAN.m, PLAN.columns), tl.float32)
    for start in range(first // PLAN.n * PLAN.n, end, PLAN.n):
        key = start + tl.arange(0, PLAN.n)
        if PLAN.block_size % PLAN.n == 0:
            block = tl.load(blocks + start // PLAN.block_size)
        else:
            block = tl.load(blocks + key // PLAN.block_size, key < end, other=0)
        row = (block.to(tl.int64) * (2 * PLAN.kv_heads) + head) * HEAD + key % PLAN.block_size * PLAN.width
        # Slots past the end are never read: they may hold anything.
        places, exists = cache + row[:, None] + column, (key < end)[:, None] & (column < PLAN.width)
        products = tl.dot(q, tl.load(places, exists, other=0.0).T, input_precision=PLAN.precision)
        visible = key[None, :] <= positions[:, None]
        if PLAN.window:
            visible &= key[None, :] >= first_visible(positions, PLAN)[:, None]
        weights, decay, peak = softmax.advance(tl.where(visible, products, -float("inf")), peak, scale)
        values = tl.load(places + PLAN.kv_heads * HEAD, exists, other=0.0)
        summed = tl.dot(weights.to(q.dtype), values, summed * decay[:, None], input_precision=PLAN.precision)
        total = total * decay + tl.sum(weights, 1)
    return softmax.finish(summed, total, peak)
