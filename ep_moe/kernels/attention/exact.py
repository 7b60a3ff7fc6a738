"""Exact mode's causal attention: one kernel for decode, prefill and training. queries [T, N, D] -> [T, N, D].

A query takes its keys in tiles that start at fixed positions of its own sequence, one after another and with no
split-KV. A tile that is hidden from it changes none of its sums, so its bits do not depend on the queries beside it.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import next_power_of_2
from ep_moe.kernels.attention import softmax
from ep_moe.kernels.common.pdl import launch_pdl, pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import gpu_of, use_kernel
from ep_moe.kernels.gemm.plan import make_plan
from ep_moe.kernels.gemm.tiles import Tiles

MAX_HEAD_DIM = 128
_LOG2_E = tl.constexpr(softmax.LOG2_E)

# Query rows by keys. In both 16-bit tiles a warp has 16 whole rows of 64 keys, and so sums them in the same order.
_SHORT, _TALL, _FP32 = Tiles(64, 64, 0, 4, 3), Tiles(128, 64, 0, 8, 3), Tiles(64, 16, 0, 8, 1)


class Paged(NamedTuple):
    """B requests in a KV cache [blocks, 2, M, block size, D]. Their lengths include the queries' own tokens."""

    cache: Tensor
    table: Tensor  # [B, blocks]
    seq_lens: Tensor  # [B]
    positions: Tensor  # [T] in the whole sequence, of which a window's table holds only the end


def attend_to_cache(
    out: Tensor,
    queries: Tensor,
    starts: Tensor | None,
    paged: Paged,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> None:
    """Fill `out`. Request b has the queries `starts[b]` to `starts[b + 1]`, or without `starts` query b alone."""
    cache, table, seq_lens, _ = paged
    if use_kernel(queries):
        _launch(out, None, queries, cache[:, 0], cache[:, 1], starts, paged, len(seq_lens), scale, window, sinks)
        return
    bounds = range(len(queries) + 1) if starts is None else starts.tolist()
    for blocks, length, start, end in zip(table, seq_lens.tolist(), bounds, bounds[1:], strict=False):
        key = torch.arange(length, device=out.device)
        keys, values = cache[blocks[key // cache.shape[3]], :, :, key % cache.shape[3]].unbind(1)
        _attend_reference(out[start:end], queries[start:end], keys, values, scale, window, sinks)


@torch.no_grad()
def attend_to_documents(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, starts: Tensor, scale: float, window: int | None
) -> tuple[Tensor, Tensor | None]:
    """For k and v [T, M, D]. Return the output, and from the kernel the log-sum-exp [N, T], both with the sinks."""
    out = q.new_empty(q.shape)
    if not use_kernel(q):
        lengths = starts.diff().tolist()
        for result, queries, keys, values in zip(*(x.split(lengths) for x in (out, q, k, v)), strict=True):
            _attend_reference(result, queries, keys, values, scale, window, sinks)
        return out, None
    lse = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    _launch(
        out, lse, q.contiguous(), k.contiguous(), v.contiguous(), starts, None, len(starts) - 1, scale, window, sinks
    )
    return out, lse


def _attend_reference(
    out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, sinks: Tensor | None
) -> None:
    """The queries are the sequence's last. One at a time, so that no shape depends on the others."""
    keys, values = keys.double().contiguous(), values.double().contiguous()
    for end, query, result in zip(range(len(keys) - len(queries) + 1, len(keys) + 1), queries, out, strict=True):
        seen = slice(max(end - window, 0) if window else 0, end)
        scores = query.double().unflatten(0, (keys.shape[1], -1)) @ keys[seen].permute(1, 2, 0) * scale
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(len(scores), -1, 1)], 2)
        result.copy_((scores.softmax(2)[..., : end - seen.start] @ values[seen].transpose(0, 1)).flatten(0, 1))


def _launch(
    out: Tensor, lse: Tensor | None, queries: Tensor, keys: Tensor, values: Tensor, starts: Tensor | None,
    paged: Paged | None, batch: int, scale: float, window: int | None, sinks: Tensor | None,
) -> None:  # fmt: skip
    (tokens, heads, width), kv_heads, gpu = queries.shape, keys.shape[1], gpu_of(queries.device)
    tiles = _FP32 if queries.itemsize == 4 else _TALL if starts is not None and gpu.mma == "wgmma" else _SHORT
    tiles = tiles if gpu.mma == "wgmma" else replace(tiles, stages=min(tiles.stages, 2))
    plan = make_plan(
        tiles, kv_heads=kv_heads, q_per_kv=heads // kv_heads, width=width, columns=max(next_power_of_2(width), 16),
        block_size=0 if paged is None else keys.shape[2], window=window or 0,
    )  # fmt: skip
    cached = (None, None, None, None) if paged is None else (paged.table, paged.table.stride(0), *paged[2:])
    launch_pdl(
        _attention_kernel, (batch + (0 if starts is None else tokens * (heads // kv_heads) // tiles.m)) * kv_heads,
        queries, out, lse, queries, keys, values, starts, *cached, sinks, batch, tokens, scale * softmax.LOG2_E, plan,
        enable_fp_fusion=False, **tiles.launch_options,
    )  # fmt: skip


@triton.jit
def _first_tile(starts, request, PLAN: tl.constexpr):
    """The tiles are numbered with gaps, so that a request's first follows from its start alone."""
    return (tl.load(starts + request).to(tl.int64) * PLAN.q_per_kv // PLAN.m).to(tl.int32) + request


@triton.jit
def _take_keys(
    state, q, positions, keys, values, blocks, begin, stop, first, end, scale, MASKED: tl.constexpr, PLAN: tl.constexpr
):
    """Add the tiles from `begin` to `stop`. Of keys outside `first` to `end`, none is read: they may hold anything."""
    summed, total, peak = state
    column = tl.arange(0, PLAN.columns)[None, :]
    for start in range(begin, stop, PLAN.n):
        key = start + tl.arange(0, PLAN.n)
        is_cached = (key >= first) & (key < end)
        if blocks is None:
            row = key.to(tl.int64) * (PLAN.kv_heads * PLAN.width)
        else:
            if PLAN.block_size % PLAN.n == 0:
                block = tl.load(blocks + start // PLAN.block_size)
            else:
                block = tl.load(blocks + key // PLAN.block_size, is_cached, other=0)
            row = (block.to(tl.int64) * (2 * PLAN.kv_heads * PLAN.block_size) + key % PLAN.block_size) * PLAN.width
        places = row[:, None] + column
        exists = is_cached[:, None] & (column < PLAN.width) if MASKED else column < PLAN.width
        products = tl.dot(q, tl.load(keys + places, exists, other=0.0).T, input_precision="ieee")
        if MASKED:
            visible = key[None, :] <= positions[:, None]
            if PLAN.window:
                visible &= key[None, :] >= tl.maximum(positions + 1 - PLAN.window, 0)[:, None]
            products = tl.where(visible, products, -float("inf"))
        decay, peak = softmax.update_peak(products, peak, scale)
        weights = tl.exp2(tl.fma(products, scale, -peak[:, None]))
        block_of_values = tl.load(values + places, exists, other=0.0)
        summed = tl.dot(weights.to(q.dtype), block_of_values, summed * decay[:, None], input_precision="ieee")
        total = tl.fma(total, decay, tl.sum(weights, 1))
    return summed, total, peak


@triton.jit(do_not_specialize=["table_stride", "batch", "tokens"], do_not_specialize_on_alignment=["true_positions"])
def _attention_kernel(
    out, lse, queries, keys, values, starts, table, table_stride, seq_lens, true_positions, sinks, batch, tokens, scale,
    PLAN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A tile's rows are consecutive tokens times the heads of one group. Those with the most keys start first."""
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    head, index = index % PLAN.kv_heads, index // PLAN.kv_heads
    request, start, count, tile = index, index, index * 0 + 1, index * 0
    if starts is not None:
        request, after = index * 0, batch
        while after - request > 1:
            middle = (request + after) // 2
            is_passed = _first_tile(starts, middle, PLAN) <= index
            request, after = tl.where(is_passed, middle, request), tl.where(is_passed, after, middle)
        start, tile = tl.load(starts + request), index - _first_tile(starts, request, PLAN)
        count = tl.load(starts + request + 1) - start
    if (tile < 0) | (tile * PLAN.m >= count * PLAN.q_per_kv):
        return

    row, column = tile * PLAN.m + tl.arange(0, PLAN.m), tl.arange(0, PLAN.columns)[None, :]
    token, query_head = row // PLAN.q_per_kv, head * PLAN.q_per_kv + row % PLAN.q_per_kv
    line = (start + token).to(tl.int64) * (PLAN.kv_heads * PLAN.q_per_kv) + query_head
    places, exists = line[:, None] * PLAN.width + column, (token < count)[:, None] & (column < PLAN.width)
    q, earlier, shift = tl.load(queries + places, exists, other=0.0), 0, 0
    if table is None:
        offset = (start.to(tl.int64) * PLAN.kv_heads + head) * PLAN.width
    else:
        table += request.to(tl.int64) * table_stride
        offset, earlier = head * (PLAN.block_size * PLAN.width), tl.load(seq_lens + request) - count
        if PLAN.window and PLAN.block_size % PLAN.n:
            shift = (tl.load(true_positions + start) - earlier) % PLAN.n
    keys, values = keys + offset, values + offset
    positions = earlier + tl.minimum(token, count - 1)
    lowest = earlier + tile * PLAN.m // PLAN.q_per_kv
    end = earlier + tl.minimum(tl.cdiv((tile + 1) * PLAN.m, PLAN.q_per_kv), count)

    peak, total = tl.full((PLAN.m,), softmax.LOWEST, tl.float32), tl.zeros((PLAN.m,), tl.float32)
    if sinks is not None:
        peak, total = tl.load(sinks + query_head).to(tl.float32) * _LOG2_E, total + 1
    state = tl.zeros((PLAN.m, PLAN.columns), tl.float32), total, peak
    if PLAN.window:
        first = tl.maximum(lowest + 1 - PLAN.window, 0)
        begin = (first + shift) // PLAN.n * PLAN.n - shift
    else:
        first, begin = 0, (lowest + 1) // PLAN.n * PLAN.n
        state = _take_keys(state, q, positions, keys, values, table, 0, begin, first, end, scale, False, PLAN)
    summed, total, peak = _take_keys(
        state, q, positions, keys, values, table, begin, end, first, end, scale, True, PLAN
    )
    result, log_total = softmax.finish(summed, total, peak)
    tl.store(out + places, result, exists)
    if lse is not None:
        tl.store(lse + query_head.to(tl.int64) * tokens + start + token, log_total, token < count)


def store(cache: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
    """Put k and v [T, M, D], whose heads are contiguous, in those `slots` [T] of the cache that are not -1."""
    _, _, heads, block_size, width = cache.shape
    if not use_kernel(k):
        kept = slots >= 0
        cache[slots[kept] // block_size, :, :, slots[kept] % block_size] = torch.stack([k, v], 1)[kept]
        return
    launch_pdl(
        _store_kernel, len(k), k, cache, k, k.stride(0), v, v.stride(0), slots,
        HEADS=heads, WIDTH=width, BLOCK_SIZE=block_size, TILE=next_power_of_2(heads * width),
    )  # fmt: skip


@triton.jit
def _store_kernel(
    cache, k, k_stride, v, v_stride, slots,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_SIZE: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    slot = tl.load(slots + token).to(tl.int64)
    row = (slot // BLOCK_SIZE * 2 * HEADS + lane // WIDTH) * BLOCK_SIZE + slot % BLOCK_SIZE
    places, kept = cache + row * WIDTH + lane % WIDTH, lane < HEADS * WIDTH
    if slot >= 0:
        tl.store(places, tl.load(k + token * k_stride + lane, kept), kept)
        tl.store(places + HEADS * BLOCK_SIZE * WIDTH, tl.load(v + token * v_stride + lane, kept), kept)
