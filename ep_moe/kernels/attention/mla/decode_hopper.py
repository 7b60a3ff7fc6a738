"""The decode kernel for Hopper, in Gluon, for 16-bit queries, latents of 512, and a RoPE part of 64 or none.

Shared memory holds 64 rows of queries and two tiles of 64 keys, which other warps keep filled. The output is too wide
for one warpgroup's registers, so two take half of its columns each. The first also computes the softmax weights, and
hands them to the second through shared memory. Their matmuls then follow each other on the tensor cores.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ep_moe._utils.tensors import cdiv
from ep_moe.kernels.attention import softmax
from ep_moe.kernels.attention.limits import with_strides
from ep_moe.kernels.attention.mla import split_kv
from ep_moe.kernels.attention.mla.decode_loader import RANK, TILE, load_tiles, new_ring, overhang
from ep_moe.kernels.attention.mla.operands import Pages
from ep_moe.kernels.common.gluon import describe, matrix_at, new_barriers, signal
from ep_moe.kernels.common.runtime import gpu_of, launch

_HALF = gl.constexpr(RANK.value // 2)
_OUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _HALF.value, 16]))
# The same after neighbouring threads swap values, so that a 16-bit store fills whole 32-byte sectors.
_STORED = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 16], [0, 32], [0, 64], [0, 128], [8, 0]],
        lane_bases=[[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[TILE.value, _HALF.value],
    )
)


def attend(
    out: Tensor, lse: Tensor, q_latent: Tensor, q_rope: Tensor | None, pages: Pages, heads: int, scale: float
) -> None:
    def tiles_of(tensor: Tensor | None) -> Any:
        return None if tensor is None else describe(tensor, [1, TILE.value, tensor.shape[2]])

    batch, rows, _ = out.shape
    row_tiles = cdiv(rows, TILE.value)
    workers = split_kv.count_workers(max(1, gpu_of(out.device).multiprocessors // row_tiles), batch)
    results = split_kv.allocate(out, lse, workers)
    tma = pages.loads_by_tma
    launch(
        _hopper_decode_kernel, workers * row_tiles, out,
        results, tiles_of(q_latent), tiles_of(q_rope), *map(tiles_of if tma else with_strides, pages[:3]),
        pages.table, pages.seq_lens, pages.table_width,
        batch, rows, heads, len(pages.latent), pages.capacity, scale * softmax.LOG2_E,
        BLOCK_SIZE=pages.block_size, BY_SLOT=pages.by_slot, TMA=tma, num_warps=4,
    )  # fmt: skip
    split_kv.reduce_partials(results, workers)


@gluon.jit
def _blocks_exist(table, table_width, request, first_key, end_key, blocks, BLOCK_SIZE: gl.constexpr):
    """The loader reads zeros from a block that does not exist, and those would pass for a result."""
    bad_blocks = gl.zeros([128], gl.int32, gl.BlockedLayout([1], [32], [4], [0]))
    end = gl.cdiv(end_key, BLOCK_SIZE)
    for base in range(first_key // BLOCK_SIZE, end, 128):
        entry = base + gl.arange(0, 128, bad_blocks.type.layout)
        block = split_kv.block_of(table, table_width, request, entry, entry < end, 1)
        bad_blocks += ((block < 0) | (block >= blocks)).to(gl.int32)
    return gl.sum(bad_blocks, 0) == 0


@gluon.jit
def _score(queries, keys, stage, HAS_ROPE: gl.constexpr, LAYOUT: gl.constexpr):
    products, latents = gl.zeros([TILE, TILE], gl.float32, LAYOUT), matrix_at(keys[0], stage).permute((1, 0))
    products = warpgroup_mma(matrix_at(queries[0], 0), latents, products, use_acc=False, is_async=True)
    if HAS_ROPE:
        rope_keys = matrix_at(keys[1], stage).permute((1, 0))
        products = warpgroup_mma(matrix_at(queries[1], 0), rope_keys, products, is_async=True)
    return warpgroup_mma_wait(0, [products])


@gluon.jit
def _places(first_row, SECOND: gl.constexpr, LAYOUT: gl.constexpr):
    row = first_row + gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT))
    return row, gl.arange(SECOND * _HALF, (SECOND + 1) * _HALF, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def _store_half(results, split, request, start, length, out, lse, first_row, rows, SECOND: gl.constexpr):
    if split_kv.record_span(results, split, request, start, length, TILE):
        row, column = _places(first_row, SECOND, _STORED)
        rounded = gl.convert_layout(out.to(results.out.dtype.element_ty), _STORED)
        split_kv.store_whole(
            results, request, rounded, gl.convert_layout(lse, row.type.layout), row, column, rows, RANK
        )
    else:
        partial_row, partial_column = _places(first_row, SECOND, _OUT)
        split_kv.store_partial(results, split, start, out, lse, partial_row, partial_column, rows, RANK)


@gluon.jit
def _sum_half(
    results, table, queries, keys, handoff, work, sizes,
    BLOCK_SIZE: gl.constexpr, BY_SLOT: gl.constexpr, HAS_ROPE: gl.constexpr, SECOND: gl.constexpr,
):  # fmt: skip
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 16])
    SCORE_ROWS: gl.constexpr = gl.SliceLayout(1, SCORES)
    OUT_ROWS: gl.constexpr = gl.SliceLayout(1, _OUT)
    split, request, start, first_row, seq_lens, capacity, table_width, blocks = work
    rows, heads, scale = sizes
    queries_filled, queries_freed = queries[2], queries[3]
    latents, keys_filled, keys_freed = keys[0], keys[2], keys[3]
    # The first warpgroup hands over each tile's decay and then its weights, and after a request its totals and peaks.
    shared_weights, shared_rows, sent, weighed, read = handoff
    requests_done, tiles_done, handoffs = 0, 0, 0  # they give the barriers' phases
    while start < split[2]:
        length, in_range = split_kv.read_length(seq_lens, request, True, capacity)
        first, end, has_result = split_kv.request_tiles(split, start, length, TILE)
        if has_result:
            if not BY_SLOT:
                end_key = gl.minimum(end * TILE, length)
                in_range &= _blocks_exist(table, table_width, request, first * TILE, end_key, blocks, BLOCK_SIZE)
            summed = gl.zeros([TILE, _HALF], gl.float32, _OUT)
            if SECOND:
                for _ in range(first, end):
                    mbarrier.wait(keys_filled.index(tiles_done % 2), tiles_done // 2 % 2)
                    mbarrier.wait(sent.index(0), handoffs % 2)
                    summed *= shared_rows.index(0).load(OUT_ROWS)[:, None]
                    values = matrix_at(latents, tiles_done % 2).slice(_HALF, _HALF, 1)
                    mbarrier.wait(weighed.index(0), tiles_done % 2)
                    summed = warpgroup_mma_wait(0, [warpgroup_mma(shared_weights, values, summed, is_async=True)])
                    signal(keys_freed.index(tiles_done % 2))
                    signal(read.index(0))
                    tiles_done, handoffs = tiles_done + 1, handoffs + 1
                mbarrier.wait(sent.index(0), handoffs % 2)
                total, peak = shared_rows.index(0).load(OUT_ROWS), shared_rows.index(1).load(OUT_ROWS)
                signal(read.index(0))
            else:
                seen = length - gl.maximum(rows - 1 - first_row - gl.arange(0, TILE, SCORE_ROWS), 0) // heads
                seen_by_all = length - (rows - 1) // heads
                peak = gl.full([TILE], softmax.LOWEST, gl.float32, SCORE_ROWS)
                total = gl.zeros([TILE], gl.float32, SCORE_ROWS)
                mbarrier.wait(queries_filled.index(0), requests_done % 2, first < end)
                for tile in range(first, end):
                    mbarrier.wait(keys_filled.index(tiles_done % 2), tiles_done // 2 % 2)
                    if BY_SLOT:
                        fence_async_shared()  # unlike TMA, the copies are not ordered with the tensor cores' reads
                    products = _score(queries, keys, tiles_done % 2, HAS_ROPE, SCORES)
                    if (tile + 1) * TILE > seen_by_all:
                        key = gl.arange(0, TILE, gl.SliceLayout(0, SCORES))[None, :] - overhang(tile, length)
                        products = gl.where((key >= 0) & (key < seen[:, None] - tile * TILE), products, -float("inf"))
                    decay, peak = softmax.update_peak(products, peak, scale)
                    mbarrier.wait(read.index(0), handoffs % 2 ^ 1)
                    shared_rows.index(0).store(decay)
                    signal(sent.index(0))
                    weights = softmax.weigh(products, peak, scale)
                    rounded = weights.to(shared_weights.dtype)
                    summed *= gl.convert_layout(decay, OUT_ROWS)[:, None]
                    operand = gl.convert_layout(rounded, gl.DotOperandLayout(0, _OUT, 2))
                    values = matrix_at(latents, tiles_done % 2).slice(0, _HALF, 1)
                    summing = warpgroup_mma(operand, values, summed, is_async=True)
                    shared_weights.store(rounded)
                    fence_async_shared()
                    signal(weighed.index(0))  # so every warp is also done with the queries
                    mbarrier.arrive(queries_freed.index(0), pred=tile == end - 1)
                    total = total * decay + gl.sum(weights, 1)
                    summed, operand = warpgroup_mma_wait(0, [summing, operand])
                    signal(keys_freed.index(tiles_done % 2))
                    tiles_done, handoffs = tiles_done + 1, handoffs + 1
                if first < end:
                    requests_done += 1
                mbarrier.wait(read.index(0), handoffs % 2 ^ 1)
                shared_rows.index(0).store(total)
                shared_rows.index(1).store(peak)
                signal(sent.index(0))
            handoffs += 1
            checked = gl.where(in_range, gl.convert_layout(total, OUT_ROWS), float("nan"))
            out, lse = softmax.finish(summed, checked, gl.convert_layout(peak, OUT_ROWS))
            _store_half(results, split, request, start, length, out, lse, first_row, rows, SECOND)
        start += split_kv.cost_of(length, TILE)
        request += 1


@gluon.jit(do_not_specialize=["table_width", "batch", "rows", "heads", "blocks", "capacity"])
def _hopper_decode_kernel(
    results, q_latent, q_rope, latent, rope, scales, table, seq_lens, table_width,
    batch, rows, heads, blocks, capacity, scale, BLOCK_SIZE: gl.constexpr, BY_SLOT: gl.constexpr, TMA: gl.constexpr,
):  # fmt: skip
    WRITERS: gl.constexpr = 128 if BY_SLOT and scales is None else 1
    queries, keys = new_ring(q_latent, q_rope, 1, 1, 1), new_ring(q_latent, q_rope, 2, WRITERS, 2)
    handoff = (
        gl.allocate_shared_memory(q_latent.dtype, [TILE, TILE], gl.NVMMASharedLayout(128, 16)),
        gl.allocate_shared_memory(gl.float32, [2, TILE], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        new_barriers(1, 1),
        new_barriers(1, 1),
        new_barriers(1, 1),
    )
    fence_async_shared()
    # The row tiles of one worker run side by side, and find each other's keys in L2.
    row_tiles = gl.cdiv(rows, TILE)
    worker, workers = gl.program_id(0) // row_tiles, gl.num_programs(0) // row_tiles
    lane = gl.arange(0, split_kv.LANES, gl.BlockedLayout([2], [32], [4], [0]))
    split, request, start = split_kv.find_split(seq_lens, batch, capacity, worker, workers, lane, TILE)
    work = split, request, start, gl.program_id(0) % row_tiles * TILE, seq_lens, capacity, table_width, blocks
    sizes = rows, heads, scale
    HAS_ROPE: gl.constexpr = rope is not None
    gl.warp_specialize(
        [
            (_sum_half, (results, table, queries, keys, handoff, work, sizes, BLOCK_SIZE, BY_SLOT, HAS_ROPE, 0)),
            (_sum_half, (results, table, queries, keys, handoff, work, sizes, BLOCK_SIZE, BY_SLOT, HAS_ROPE, 1)),
            (
                load_tiles,
                (q_latent, q_rope, latent, rope, scales, table, queries, keys, work, BLOCK_SIZE, BY_SLOT, TMA),
            ),
        ],
        [4, 1 if TMA else 4],
        [200, 48] if TMA else [168, 104],  # registers of the last two; the first gets the rest
    )
