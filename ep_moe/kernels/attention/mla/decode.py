"""Absorbed attention of a few queries for each request over a paged KV cache of latents.

All heads and query tokens of a request read the same keys, so they are the rows of one matrix product, and a latent
that is loaded once serves as both key and value.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2, widen
from ep_moe.kernels.attention import softmax
from ep_moe.kernels.attention.limits import check_scale, with_strides
from ep_moe.kernels.attention.mla import split_kv
from ep_moe.kernels.attention.mla.operands import Pages, check_fp8_cache, check_queries, checked_pages
from ep_moe.kernels.common.ops import contiguous, custom_op
from ep_moe.kernels.common.runtime import gpu_of, launch, suits_hopper_kernels, use_kernel


def mla_decode(
    q_latent: Tensor,
    q_rope: Tensor | None,
    latent_cache: Tensor,
    rope_cache: Tensor | None,
    block_table: Tensor | None,
    seq_lens: Tensor,
    scale: float,
    *,
    latent_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the softmax-weighted latents, shaped as `q_latent`, and the fp32 log-sum-exp of the scores. No backward.

    Queries are [B, N, ·], or [B, Q, N, ·], where token i sees `seq_len - Q + i + 1` keys. Caches are
    [blocks, block_size, 1, ·], or [capacity, ·] with no `block_table`. A query without keys gives 0 and -inf.
    A length or block id that is out of range gives NaN for that request on a GPU, and raises on the CPU.
    """
    check_queries(q_latent, q_rope)
    check_scale(scale)
    if q_rope is not None and q_rope.shape[-1] == 0:
        q_rope = None
    pages = checked_pages(q_latent, q_rope, latent_cache, rope_cache, latent_scales, block_table, seq_lens)
    rope_rows = None if q_rope is None else q_rope.flatten(1, -2)
    out, lse = attend_pages(q_latent.flatten(1, -2), rope_rows, *pages, q_latent.shape[-2], float(scale))
    return out.view(q_latent.shape), lse.view(q_latent.shape[:-1])


def _empty_results(q_latent: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(q_latent.dtype, torch.float32)
    return q_latent.new_empty(q_latent.shape), q_latent.new_empty(q_latent.shape[:-1], dtype=wide)


@custom_op("mla_decode", _empty_results)
def attend_pages(
    q_latent: Tensor,
    q_rope: Tensor | None,
    latent: Tensor,
    rope: Tensor | None,
    scales: Tensor | None,
    table: Tensor | None,
    seq_lens: Tensor,
    by_slot: bool,
    heads: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Queries are [B, rows, ·], with the heads of each token together."""
    out, lse = _empty_results(q_latent)
    if scales is not None:
        check_fp8_cache(latent.device)
    if out.numel():
        table = contiguous(table)
        pages = Pages(latent, rope, scales, table, seq_lens.contiguous(), by_slot)
        if not (use_kernel(q_latent) and use_kernel(latent)):
            attend = _attend_reference
        elif _suits_hopper(q_latent, q_rope, pages):
            from ep_moe.kernels.attention.mla import decode_hopper

            attend = decode_hopper.attend
        else:
            attend = _attend_portable
        attend(out, lse, q_latent, q_rope, pages, heads, scale)
    return out, lse


def _suits_hopper(q_latent: Tensor, q_rope: Tensor | None, pages: Pages) -> bool:
    widths = q_latent.shape[2] == 512 and (q_rope is None or q_rope.shape[2] == 64)
    # With few rows and small 16-bit blocks, the portable kernel keeps more loads in flight.
    faster = pages.loads_by_tma or pages.by_slot or pages.scales is not None or q_latent.shape[1] > 16
    return widths and faster and suits_hopper_kernels(q_latent, q_rope, pages.latent, pages.rope)


def _attend_reference(
    out: Tensor, lse: Tensor, q_latent: Tensor, q_rope: Tensor | None, pages: Pages, heads: int, scale: float
) -> None:
    blocks, block_size, _ = pages.latent.shape
    tokens_after = torch.arange(out.shape[1] - 1, -1, -1, device=out.device)[:, None] // heads
    for request, length in enumerate(pages.seq_lens.tolist()):
        if not 0 <= length <= pages.capacity:
            raise ValueError(f"seq_lens[{request}] is {length}, expected 0 to {pages.capacity}, the most that fit")
        key = torch.arange(length, device=out.device)
        if pages.table is None:
            block, offset = key * 0, key
        elif pages.by_slot:
            block, offset = pages.table[request, key] // block_size, pages.table[request, key] % block_size
        else:
            block, offset = pages.table[request, key // block_size], key % block_size
        if len(wrong := block[(block < 0) | (block >= blocks)]):
            raise ValueError(f"block_table[{request}] holds {int(wrong[0])}, expected 0 to {blocks - 1}")
        slot = block, offset
        latents = widen(pages.latent[slot])
        if pages.scales is not None:
            latents = (latents * pages.scales[slot][:, None]).to(lse.dtype)
        with torch.autocast("cpu", enabled=False):
            scores = widen(q_latent[request]) @ latents.T
            if q_rope is not None and pages.rope is not None:
                scores += widen(q_rope[request]) @ widen(pages.rope[slot]).T
            visible = key < length - tokens_after
            scores = (scores * scale).where(visible, -torch.inf)
            lse[request] = scores.logsumexp(1)
            out[request] = scores.softmax(1).where(visible, 0.0) @ latents


class _Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    resident: int  # programs that fit on a multiprocessor together


def _choose_tiles(q_latent: Tensor, rope_dim: int) -> _Tiles:
    _, rows, rank = q_latent.shape
    if q_latent.itemsize == 4 or rank > 512 or rope_dim > 64:
        return _Tiles(16, 16, 8, 1, 1)
    gpu = gpu_of(q_latent.device)
    if rows > 32 and gpu.mma == "wgmma":
        return _Tiles(64, 64, 8, 2, 1)
    return _Tiles(16, 32, 4, gpu.stages(5), 2)


def _attend_portable(
    out: Tensor, lse: Tensor, q_latent: Tensor, q_rope: Tensor | None, pages: Pages, heads: int, scale: float
) -> None:
    """For any GPU, dtype, width, block size and strides. The kernel looks up the block of each key."""
    batch, rows, rank = out.shape
    rope_dim = 0 if q_rope is None else q_rope.shape[2]
    tiles = _choose_tiles(q_latent, rope_dim)
    row_tiles = cdiv(rows, tiles.rows)
    workers = split_kv.count_workers(max(1, tiles.resident * gpu_of(out.device).multiprocessors // row_tiles), batch)
    results = split_kv.allocate(out, lse, workers)
    strided = map(with_strides, (q_latent, q_rope, *pages[:3]))
    launch(
        _decode_kernel, workers * row_tiles, out,
        results, *strided, pages.table, pages.seq_lens, pages.table_width,
        batch, rows, heads, len(pages.latent), pages.capacity, scale * softmax.LOG2_E,
        RANK=rank, ROPE=rope_dim, BLOCK_SIZE=pages.block_size, BY_SLOT=pages.by_slot,
        ROWS=tiles.rows, KEYS=tiles.keys,
        RANK_TILE=max(16, next_power_of_2(rank)), ROPE_TILE=max(16, next_power_of_2(rope_dim)),
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    split_kv.reduce_partials(results, workers)


@triton.jit
def _load_rows(strided, outer, inner, exists, WIDTH: tl.constexpr, TILE: tl.constexpr):
    base, outer_stride, inner_stride, column_stride = strided
    column = tl.arange(0, TILE)[None, :]
    row = base + outer.to(tl.int64) * outer_stride + inner.to(tl.int64) * inner_stride
    return tl.load(row[:, None] + column.to(tl.int64) * column_stride, exists[:, None] & (column < WIDTH), other=0.0)


@triton.jit(do_not_specialize=["table_width", "batch", "rows", "heads", "blocks", "capacity"])
def _decode_kernel(
    results, q_latent, q_rope, latent, rope, scales, table, seq_lens, table_width,
    batch, rows, heads, blocks, capacity, scale,
    RANK: tl.constexpr, ROPE: tl.constexpr, BLOCK_SIZE: tl.constexpr, BY_SLOT: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, RANK_TILE: tl.constexpr, ROPE_TILE: tl.constexpr,
):  # fmt: skip
    # The row tiles of one worker run side by side, and find each other's keys in L2.
    row_tiles = tl.cdiv(rows, ROWS)
    worker, workers = tl.program_id(0) // row_tiles, tl.num_programs(0) // row_tiles
    row = tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)
    tokens_after = tl.maximum(rows - 1 - row, 0) // heads
    lane = tl.arange(0, split_kv.LANES)
    split, request, start = split_kv.find_split(seq_lens, batch, capacity, worker, workers, lane, KEYS)
    while start < split[2]:
        length, in_range = split_kv.read_length(seq_lens, request, True, capacity)
        first, end, has_result = split_kv.request_tiles(split, start, length, KEYS)
        if has_result:
            queries = _load_rows(q_latent, request, row, row < rows, RANK, RANK_TILE)
            if ROPE:
                rope_queries = _load_rows(q_rope, request, row, row < rows, ROPE, ROPE_TILE)
            peak, total = tl.full((ROWS,), softmax.LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
            summed, bad_blocks = tl.zeros((ROWS, RANK_TILE), tl.float32), tl.zeros((KEYS,), tl.int32)
            for tile in range(first, end):
                key = tile * KEYS + tl.arange(0, KEYS)
                block, offset = split_kv.block_and_row(
                    table, table_width, request, key, key < length, BLOCK_SIZE, BY_SLOT
                )
                known = (block >= 0) & (block < blocks)
                bad_blocks += tl.where(known, 0, 1)
                exists = known & (key < length)
                latents = _load_rows(latent, block, offset, exists, RANK, RANK_TILE)
                if scales is not None:
                    factor = scales[0] + block.to(tl.int64) * scales[1] + offset.to(tl.int64) * scales[2]
                    latents = latents.to(tl.float32) * tl.load(factor, exists, other=0.0)[:, None]
                latents = latents.to(queries.dtype)
                products = tl.dot(queries, latents.T, input_precision="ieee")
                if ROPE:
                    rope_keys = _load_rows(rope, block, offset, exists, ROPE, ROPE_TILE).to(queries.dtype)
                    products = tl.dot(rope_queries, rope_keys.T, products, input_precision="ieee")
                products = tl.where(key[None, :] < length - tokens_after[:, None], products, -float("inf"))
                weights, decay, peak = softmax.advance(products, peak, scale)
                total = total * decay + tl.sum(weights, 1)
                summed = tl.dot(weights.to(queries.dtype), latents, summed * decay[:, None], input_precision="ieee")
            out, lse = softmax.finish(summed, tl.where(in_range & (tl.sum(bad_blocks) == 0), total, float("nan")), peak)
            column = tl.arange(0, RANK_TILE)
            if split_kv.record_span(results, split, request, start, length, KEYS):
                split_kv.store_whole(results, request, out, lse, row, column, rows, RANK)
            else:
                split_kv.store_partial(results, split, start, out, lse, row, column, rows, RANK)
        start += split_kv.cost_of(length, KEYS)
        request += 1
