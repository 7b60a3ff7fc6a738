"""Causal attention of packed queries [T, N, D] over the paged cache, which already holds their own keys.

A tile's rows are consecutive tokens times the heads of one group, so the group reads its keys once.
"""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.attention import softmax
from ep_moe.kernels.attention.gqa.keys import (
    Context,
    attend_keys,
    attend_reference,
    find_owner,
    first_visible,
    plan_for,
)
from ep_moe.kernels.common.runtime import gpu_of, launch, use_kernel
from ep_moe.kernels.gemm.tiles import Tiles

_HOPPER, _PORTABLE, _WIDE = Tiles(128, 64, 0, 8, 3), Tiles(64, 64, 0, 4, 2), Tiles(32, 32, 0, 8, 1)


def gqa_prefill(out: Tensor, queries: Tensor, starts: Tensor, context: Context) -> None:
    """Fill `out` [T, N, D]. Request b has the queries `starts[b]` to `starts[b + 1]`."""
    if not use_kernel(queries):
        attend_reference(out, queries, starts.diff().tolist(), context)
        return
    tokens, heads, width = queries.shape
    batch, kv_heads = len(context.seq_lens), context.cache.shape[2]
    tiles = _HOPPER if gpu_of(queries.device).mma == "wgmma" else _PORTABLE
    tiles = _WIDE if queries.itemsize == 4 or width > 128 else tiles
    launch(
        _prefill_kernel, (tokens * (heads // kv_heads) // tiles.m + batch) * kv_heads, queries,
        out, queries, starts, context.seq_lens, batch, context.cache, context.table, context.table.stride(0),
        context.scale * softmax.LOG2_E, plan_for(tiles, queries, context), **tiles.launch_options,
    )  # fmt: skip


@triton.jit(do_not_specialize=["batch", "table_stride"])
def _prefill_kernel(out, queries, starts, seq_lens, batch, cache, table, table_stride, scale, PLAN: tl.constexpr):
    # From the last tile to the first, so that the tiles with the most keys start first.
    index, lane = tl.num_programs(0) - 1 - tl.program_id(0), tl.arange(0, PLAN.lanes)
    counts = tl.load(starts + lane + 1, lane < batch, other=0) - tl.load(starts + lane, lane < batch, other=0)
    request, tile = find_owner(tl.cdiv(counts * PLAN.q_per_kv, PLAN.m), index // PLAN.kv_heads)
    if request < batch:
        head, start = index % PLAN.kv_heads, tl.load(starts + request)
        count = tl.load(starts + request + 1) - start
        row, column = tile * PLAN.m + tl.arange(0, PLAN.m), tl.arange(0, PLAN.columns)[None, :]
        token = row // PLAN.q_per_kv
        line = ((start + token).to(tl.int64) * PLAN.kv_heads + head) * PLAN.q_per_kv + row % PLAN.q_per_kv
        places, exists = line[:, None] * PLAN.width + column, (token < count)[:, None] & (column < PLAN.width)
        positions = tl.load(seq_lens + request) - count + tl.minimum(token, count - 1)
        result, _ = attend_keys(
            tl.load(queries + places, exists, other=0.0), positions, cache, table + request.to(tl.int64) * table_stride,
            head, first_visible(tl.min(positions), PLAN), tl.max(positions) + 1, scale, PLAN,
        )  # fmt: skip
        tl.store(out + places, result, exists)
