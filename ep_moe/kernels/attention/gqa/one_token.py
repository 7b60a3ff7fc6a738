"""`store_keys` and `gqa_decode` together, for a step of a single token: qkv [1, (N + 2M)·D] -> [1, N, D].

Such a step waits for latency, not bandwidth. So each split loads its first keys and values, and works out RoPE's
angles, while the projection still runs. It then prepares the queries for itself. Split 0 stores the new key, and
attends to that alone. The other splits take turns at the tiles of older keys.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2
from ep_moe.kernels.attention import softmax
from ep_moe.kernels.attention.gqa.paged import Context, first_visible, plan_for, reduce_splits
from ep_moe.kernels.attention.gqa.store import Preparation
from ep_moe.kernels.attention.rope import rotation_at
from ep_moe.kernels.common.pdl import launch_pdl, pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import gpu_of, use_kernel
from ep_moe.kernels.dense.norm import gain_of
from ep_moe.kernels.gemm.tiles import Tiles

_TILE_BYTES, _WARPS, _STAGES, _PROGRAMS_PER_SM = 16384, 4, 3, 2
_LOG2_E = tl.constexpr(softmax.LOG2_E)


def suits_one_token(qkv: Tensor, cache: Tensor, how: Preparation) -> bool:
    width = cache.shape[4]
    is_plain = (
        how.parts == 3 and how.clip is None and not how.v_norm and (how.q_norm is None or len(how.q_norm) == width)
    )
    return len(qkv) == 1 and is_plain and width * qkv.itemsize <= 512 and use_kernel(qkv)


def store_and_attend(qkv: Tensor, slots: Tensor, positions: Tensor, how: Preparation, context: Context) -> Tensor:
    """Padding, whose slot is -1 and whose length is 0, stores nothing and gets zeros."""
    _, _, kv_heads, _, width = context.cache.shape
    heads = (qkv.shape[1] // width - 2 * kv_heads) // (1 + how.gated)
    out, keys = qkv.new_empty(1, heads, width), min(_TILE_BYTES // (next_power_of_2(width) * qkv.itemsize), 64)
    tiles = Tiles(max(next_power_of_2(heads // kv_heads), 16), keys, 0, _WARPS, _STAGES)
    splits = max(cdiv(_PROGRAMS_PER_SM * gpu_of(qkv.device).multiprocessors, kv_heads), 2)
    plan = plan_for(
        tiles, out, context, splits=splits, rotary=2 * len(how.turns), spacing=(1 + how.gated) * width,
        zero_centred=how.zero_centred,
    )  # fmt: skip
    partial_out = qkv.new_empty(splits, heads, width, dtype=torch.float32)
    shared = partial_out, partial_out.new_empty(splits, heads), context.seq_lens
    launch_pdl(
        _store_and_attend_kernel, splits * kv_heads, qkv, *shared, qkv, context.cache, context.table,
        context.table.shape[1], slots, positions, how.q_norm, how.k_norm, how.eps, how.turns, how.magnitude,
        context.scale, plan, **tiles.launch_options,
    )  # fmt: skip
    launch_pdl(_reduce_token_kernel, heads, qkv, *shared, context.sinks, out, plan, SPLITS=64, num_warps=4)
    return out


@triton.jit
def _with_gains(rotation, norm, PLAN: tl.constexpr):
    """The rotation, with the norm's weight folded into its cosines and sines."""
    column, partner, cos, sin = rotation
    cos = tl.where(column < PLAN.rotary, cos, 1.0)
    if norm is not None:
        cos *= gain_of(tl.load(norm + column, column < PLAN.width, other=0.0), PLAN.zero_centred)
        sin *= gain_of(tl.load(norm + partner), PLAN.zero_centred)
    return column, partner, cos, sin


@triton.jit
def _load_pairs(rows, exists, rotation):
    return tl.load(rows + rotation[0], exists, other=0.0), tl.load(rows + rotation[1], exists, other=0.0)


@triton.jit
def _prepare(pairs, rotation, norm, eps, PLAN: tl.constexpr):
    own, partners = pairs
    wide = own.to(tl.float32)
    turned = wide * rotation[2] + partners.to(tl.float32) * rotation[3]
    if norm is not None:
        turned *= tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / PLAN.width + eps)
    return turned.to(own.dtype)


@triton.jit
def _load_tile(cache, table, table_width, head, start, first, end, PLAN: tl.constexpr):
    HEAD: tl.constexpr = PLAN.block_size * PLAN.width
    key, column = start + tl.arange(0, PLAN.n), tl.arange(0, PLAN.columns)[None, :]
    index = (start if PLAN.block_size % PLAN.n == 0 else key) // PLAN.block_size
    block = tl.load(table + index, index < table_width, other=0)  # a mask by `end` would wait for the length's load
    row = (block.to(tl.int64) * (2 * PLAN.kv_heads) + head) * HEAD + key % PLAN.block_size * PLAN.width
    visible = (key >= first) & (key < end)
    places, exists = cache + row[:, None] + column, visible[:, None] & (column < PLAN.width)
    return tl.load(places, exists, other=0.0), tl.load(places + PLAN.kv_heads * HEAD, exists, other=0.0), visible


@triton.jit
def _add_tile(q, tile, summed, total, peak, scale, PLAN: tl.constexpr):
    keys, values, visible = tile
    products = tl.where(visible[None, :], tl.dot(q, keys.T, input_precision=PLAN.precision), -float("inf"))
    weights, decay, peak = softmax.advance(products, peak, scale * _LOG2_E)
    summed = tl.dot(weights.to(q.dtype), values, summed * decay[:, None], input_precision=PLAN.precision)
    return summed, total * decay + tl.sum(weights, 1), peak


@triton.jit(do_not_specialize=["table_width"])
def _store_and_attend_kernel(
    partial_out, partial_lse, seq_lens, qkv, cache, table, table_width, slots, positions, q_norm, k_norm, eps, turns,
    magnitude, scale, PLAN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_launch_dependents(PDL)
    split, head = tl.program_id(0) // PLAN.kv_heads, tl.program_id(0) % PLAN.kv_heads
    row, column = tl.arange(0, PLAN.m), tl.arange(0, PLAN.columns)[None, :]
    exists, line = (row < PLAN.q_per_kv)[:, None] & (column < PLAN.width), tl.program_id(0) * PLAN.q_per_kv + row
    queries = qkv + (head * PLAN.q_per_kv + row[:, None]) * PLAN.spacing
    partial_outs = partial_out + line[:, None] * PLAN.width + column
    end, position = tl.load(seq_lens) - 1, tl.load(positions)
    if split == 0:
        slot, inside = tl.load(slots).to(tl.int64), column < PLAN.width
        rotation = rotation_at(position, turns, magnitude, column, PLAN.rotary, False)
        for_q, for_k = _with_gains(rotation, q_norm, PLAN), _with_gains(rotation, k_norm, PLAN)
        pdl_wait(PDL)
        source = qkv + PLAN.kv_heads * PLAN.q_per_kv * PLAN.spacing + head * PLAN.width
        value = tl.load(source + PLAN.kv_heads * PLAN.width + column, inside, other=0.0)
        pairs = _load_pairs(source, inside, for_k)
        q = _prepare(_load_pairs(queries, exists, for_q), for_q, q_norm, eps, PLAN)
        key = _prepare(pairs, for_k, k_norm, eps, PLAN)
        cached = (slot // PLAN.block_size * 2 * PLAN.kv_heads + head) * PLAN.block_size + slot % PLAN.block_size
        places, kept = cache + cached * PLAN.width + column, column < tl.where(slot >= 0, PLAN.width, 0)
        tl.store(places, key, kept)
        tl.store(places + PLAN.kv_heads * PLAN.block_size * PLAN.width, value, kept)
        tl.store(partial_outs, value.to(tl.float32), exists)
        tl.store(partial_lse + line, tl.sum(q.to(tl.float32) * key.to(tl.float32), 1) * scale, row < PLAN.q_per_kv)
    else:
        first = first_visible(end, PLAN)
        start = (first // PLAN.n + split - 1) * PLAN.n
        keys, values, visible = _load_tile(cache, table, table_width, head, start, first, end, PLAN)
        if start < end:
            for_q = _with_gains(rotation_at(position, turns, magnitude, column, PLAN.rotary, False), q_norm, PLAN)
            # Without `where`, Triton moves the keys to shared memory before it starts the next load.
            tile = tl.where(end > 0, keys, 0.0), tl.where(end > 0, values, 0.0), visible
            pdl_wait(PDL)
            q = _prepare(_load_pairs(queries, exists, for_q), for_q, q_norm, eps, PLAN)
            peak, total = tl.full((PLAN.m,), softmax.LOWEST, tl.float32), tl.zeros((PLAN.m,), tl.float32)
            summed = tl.zeros((PLAN.m, PLAN.columns), tl.float32)
            summed, total, peak = _add_tile(q, tile, summed, total, peak, scale, PLAN)
            STEP: tl.constexpr = (PLAN.splits - 1) * PLAN.n
            for later in range(start + STEP, end, STEP):
                more = _load_tile(cache, table, table_width, head, later, first, end, PLAN)
                summed, total, peak = _add_tile(q, more, summed, total, peak, scale, PLAN)
            out, lse = softmax.finish(summed, total, peak)
            tl.store(partial_outs, out, exists)
            tl.store(partial_lse + line, lse, row < PLAN.q_per_kv)


@triton.jit
def _reduce_token_kernel(
    partial_out, partial_lse, seq_lens, sinks, out, PLAN: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr
):
    pdl_launch_dependents(PDL)
    older = tl.load(seq_lens) - 1
    tiles = tl.cdiv(older, PLAN.n) - first_visible(older, PLAN) // PLAN.n
    end = tl.where(older < 0, 0, tl.minimum(1 + tiles, PLAN.splits))
    reduce_splits(partial_out, partial_lse, 0, end, sinks, out, PLAN, SPLITS, PDL)
