"""The prefill kernel for Hopper, in Gluon, for DeepSeek's heads in 16 bits: dn = dv = 128 and dr = 64.

One warp loads tiles of 128 keys by TMA, and two warpgroups take 64 queries each. They run out of step, so the tensor
cores work for one while the other takes its softmax. Keys go from last to first: only the first tile needs a mask.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.tools.ragged_tma import to_ragged_indices

from ep_moe.kernels.attention import softmax
from ep_moe.kernels.attention.mla.prefill_tiles import count_programs, find_tile
from ep_moe.kernels.common.gluon import (
    describe,
    describe_rows,
    matrix_at,
    new_barriers,
    new_buffers,
    signal,
    start_load,
)
from ep_moe.kernels.common.runtime import launch

_TILE = gl.constexpr(128)  # queries, and keys
_ROWS = gl.constexpr(64)  # queries of a warpgroup
_DIM = gl.constexpr(128)
_ROPE = gl.constexpr(64)


def attend(
    out: Tensor, lse: Tensor, q: Tensor, kv: Tensor, k_rope: Tensor, starts: tuple, causal: bool, scale: float
) -> None:
    (tokens, heads, _), batch = out.shape, len(starts[0]) - 1
    # Past a request's last key this reads zeros, and not a neighbour's values, which may be NaN.
    keys = describe_rows(kv.flatten(1), [_TILE.value, _DIM.value])
    launch(
        _hopper_prefill_kernel, count_programs(tokens, batch, heads, _TILE.value), out, out, lse,
        *(describe(q.flatten(1), [_ROWS.value, width.value]) for width in (_DIM, _ROPE)),
        keys, describe(k_rope, [_TILE.value, _ROPE.value]),
        *starts, batch, heads, scale * softmax.LOG2_E, CAUSAL=causal, num_warps=4,
    )  # fmt: skip


@gluon.jit
def _load_tiles(q_nope, q_rope, kv, k_rope, buffers, barriers, work):
    nope_queries, rope_queries, nope_keys, rope_keys, values = buffers
    q_ready, keys_ready, values_ready, keys_used, values_used = barriers
    head, first_row, queries, keys, tiles = work
    for half in gl.static_range(2):
        ready, row, column = q_ready.index(half), queries[0] + first_row + half * _ROWS, head * (_DIM + _ROPE)
        mbarrier.expect(ready, 2 * _ROWS * (_DIM + _ROPE), tiles > 0)
        start_load(q_nope, [row, column], ready, nope_queries.index(half), tiles > 0)
        start_load(q_rope, [row, column + _DIM], ready, rope_queries.index(half), tiles > 0)
    for step in range(tiles):
        stage, phase, first_key = step % 2, step // 2 % 2, (tiles - 1 - step) * _TILE
        outer, middle, inner = to_ragged_indices(keys[0], keys[1], first_key)
        mbarrier.wait(keys_used.index(stage), phase ^ 1)
        ready = keys_ready.index(stage)
        mbarrier.expect(ready, 2 * _TILE * (_DIM + _ROPE))
        start_load(kv, [outer, middle, inner, 2 * head * _DIM], ready, nope_keys.index(stage))
        start_load(k_rope, [keys[0] + first_key, 0], ready, rope_keys.index(stage))
        mbarrier.wait(values_used.index(stage), phase ^ 1)
        ready = values_ready.index(stage)
        mbarrier.expect(ready, 2 * _TILE * _DIM)
        start_load(kv, [outer, middle, inner, (2 * head + 1) * _DIM], ready, values.index(stage))


@gluon.jit
def _start_scores(buffers, keys_ready, step, HALF: gl.constexpr, LAYOUT: gl.constexpr):
    nope_queries, rope_queries, nope_keys, rope_keys, _ = buffers
    mbarrier.wait(keys_ready.index(step % 2), step // 2 % 2)
    products, keys = gl.zeros([_ROWS, _TILE], gl.float32, LAYOUT), matrix_at(nope_keys, step % 2).permute((1, 0))
    products = warpgroup_mma(nope_queries.index(HALF), keys, products, use_acc=False, is_async=True)
    return warpgroup_mma(rope_queries.index(HALF), rope_keys.index(step % 2).permute((1, 0)), products, is_async=True)


@gluon.jit
def _start_sum(weights, values, values_ready, step, summed):
    mbarrier.wait(values_ready.index(step % 2), step // 2 % 2)
    return warpgroup_mma(weights, matrix_at(values, step % 2), summed, is_async=True)


@gluon.jit
def _attend_rows(out, lse, heads, scale, buffers, barriers, work, CAUSAL: gl.constexpr, HALF: gl.constexpr):
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    q_ready, keys_ready, values_ready, keys_used, values_used = barriers
    head, first_row, queries, keys, tiles = work
    row = first_row + HALF * _ROWS + gl.arange(0, _ROWS, gl.SliceLayout(1, MMA))
    peak = gl.full([_ROWS], softmax.LOWEST, gl.float32, gl.SliceLayout(1, MMA))
    total, summed = gl.zeros([_ROWS], gl.float32, gl.SliceLayout(1, MMA)), gl.zeros([_ROWS, _DIM], gl.float32, MMA)
    if tiles > 0:
        mbarrier.wait(q_ready.index(HALF), 0)
        products = warpgroup_mma_wait(0, [_start_scores(buffers, keys_ready, 0, HALF, MMA)])
        signal(keys_used.index(0))
        key = (tiles - 1) * _TILE + gl.arange(0, _TILE, gl.SliceLayout(0, MMA))[None, :]
        visible = key <= row[:, None] if CAUSAL else key < keys[1]
        weights, decay, peak = softmax.advance(gl.where(visible, products, -float("inf")), peak, scale)
        total = gl.sum(weights, 1)
        operand = gl.convert_layout(weights.to(out.dtype.element_ty), OPERAND)
        for step in range(1, tiles):
            # The two products are queued together, so that the tensor cores do not pause between them.
            summing = _start_sum(operand, buffers[4], values_ready, step - 1, summed)
            scoring = _start_scores(buffers, keys_ready, step, HALF, MMA)
            summed, operand = warpgroup_mma_wait(1, [summing, operand])
            signal(values_used.index((step - 1) % 2))
            products = warpgroup_mma_wait(0, [scoring])
            signal(keys_used.index(step % 2))
            weights, decay, peak = softmax.advance(products, peak, scale)
            total = total * decay + gl.sum(weights, 1)
            summed *= decay[:, None]
            operand = gl.convert_layout(weights.to(out.dtype.element_ty), OPERAND)
        summed, operand = warpgroup_mma_wait(
            0, [_start_sum(operand, buffers[4], values_ready, tiles - 1, summed), operand]
        )
    result, row_lse = softmax.finish(summed, total, peak)
    gl.store(lse + (queries[0] + row).to(gl.int64) * heads + head, row_lse, row < queries[1])
    # The queries' buffer is free now, and turns the result into whole rows for the store.
    buffers[0].index(HALF).store(result.to(out.dtype.element_ty))
    stored_row = first_row + HALF * _ROWS + gl.arange(0, _ROWS, gl.SliceLayout(1, STORED))[:, None]
    line = (queries[0] + stored_row).to(gl.int64) * heads + head
    column = gl.arange(0, _DIM, gl.SliceLayout(0, STORED))[None, :]
    gl.store(out + line * _DIM + column, buffers[0].index(HALF).load(STORED), stored_row < queries[1])


@gluon.jit(do_not_specialize=["batch", "heads"], do_not_specialize_on_alignment=["key_starts"])
def _hopper_prefill_kernel(
    out, lse, q_nope, q_rope, kv, k_rope, query_starts, key_starts, batch, heads, scale, CAUSAL: gl.constexpr
):
    head, first_row, queries, keys = find_tile(query_starts, key_starts, batch, heads, _TILE)
    if first_row >= queries[1]:
        return
    work = head, first_row, queries, keys, first_row // _TILE + 1 if CAUSAL else gl.cdiv(keys[1], _TILE)
    buffers = (
        new_buffers(q_nope, 2), new_buffers(q_rope, 2),
        new_buffers(kv, 2), new_buffers(k_rope, 2), new_buffers(kv, 2),
    )  # fmt: skip
    barriers = (
        new_barriers(2, 1), new_barriers(2, 1), new_barriers(2, 1),
        new_barriers(2, 2), new_barriers(2, 2),
    )  # fmt: skip
    fence_async_shared()
    gl.warp_specialize(
        [
            (_attend_rows, (out, lse, heads, scale, buffers, barriers, work, CAUSAL, 0)),
            (_attend_rows, (out, lse, heads, scale, buffers, barriers, work, CAUSAL, 1)),
            (_load_tiles, (q_nope, q_rope, kv, k_rope, buffers, barriers, work)),
        ],
        [4, 1],
        [232, 40],
    )
