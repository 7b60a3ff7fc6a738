"""The warps that fill the Hopper decode kernel's shared memory with tiles of 64 queries or keys.

A tile that lies inside one block comes by TMA. FP8 latents and small blocks pass through registers instead. Keys that
are listed by slot come by asynchronous copies of 16 bytes, so that a whole tile is in flight at once.
A ring is `(latent buffers, RoPE buffers, filled barriers, freed barriers)`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from ep_moe.kernels.attention.mla import split_kv
from ep_moe.kernels.common.gluon import matrix_at, new_barriers, new_buffers, signal, start_copy, start_load

TILE = gl.constexpr(64)
RANK = gl.constexpr(512)
ROPE = gl.constexpr(64)


@gluon.jit
def new_ring(q_latent, q_rope, STAGES: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr):
    latent_buffers = new_buffers(q_latent, STAGES)
    rope_buffers = latent_buffers if q_rope is None else new_buffers(q_rope, STAGES)
    return latent_buffers, rope_buffers, new_barriers(STAGES, WRITERS), new_barriers(STAGES, READERS)


@gluon.jit
def overhang(tile, length):
    """How far a tile is moved back, to end with the request. What lies past the end may be NaN, and 0·NaN is NaN.

    TMA gives zeros for the rows that then fall before the block.
    """
    return gl.maximum((tile + 1) * TILE - length, 0)


@gluon.jit
def _copy(ring, latent, rope, turn, outer, inner):
    latent_buffers, rope_buffers, filled, freed = ring
    stage = turn % latent_buffers.shape[0]
    mbarrier.wait(freed.index(stage), turn // latent_buffers.shape[0] % 2 ^ 1)
    mbarrier.expect(filled.index(stage), 2 * TILE * (RANK if rope is None else RANK + ROPE))
    start_load(latent, [outer, inner, 0], filled.index(stage), latent_buffers.index(stage))
    if rope is not None:
        start_load(rope, [outer, inner, 0], filled.index(stage), rope_buffers.index(stage))


@gluon.jit
def _gather(ring, latent, rope, scales, turn, block, offset, exists, LAYOUT: gl.constexpr):
    latent_buffers, rope_buffers, filled, freed = ring
    COLUMNS: gl.constexpr = RANK // 2 if scales is None else RANK  # as many as the registers hold
    rows = (latent[0] + block * latent[1] + offset * latent[2])[:, None]
    if scales is not None:
        factors = gl.load(scales[0] + block * scales[1] + offset * scales[2], exists, other=0.0)[:, None]
    if rope is not None:
        rope_rows = (rope[0] + block * rope[1] + offset * rope[2])[:, None]
        rope_keys = gl.load(rope_rows + gl.arange(0, ROPE, gl.SliceLayout(0, LAYOUT))[None, :], exists[:, None], 0.0)
    for first in gl.static_range(0, RANK, COLUMNS):
        column = gl.arange(first, first + COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
        values = gl.load(rows + column, exists[:, None], other=0.0)
        if first == 0:
            mbarrier.wait(freed.index(turn % 2), turn // 2 % 2 ^ 1)
            if rope is not None:
                matrix_at(rope_buffers, turn % 2).store(rope_keys)
        if scales is not None:
            values = (values.to(gl.float32) * factors).to(latent_buffers.dtype)
        matrix_at(latent_buffers, turn % 2).slice(first, COLUMNS, 1).store(values)
    fence_async_shared()
    signal(filled.index(turn % 2))


@gluon.jit
def _copy_rows(buffers, stage, cache, block, offset, WIDTH: gl.constexpr, LAYOUT: gl.constexpr):
    rows = (cache[0] + block * cache[1] + offset * cache[2])[:, None]
    start_copy(matrix_at(buffers, stage), rows + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :])


@gluon.jit
def _copy_slots(ring, latent, rope, turn, block, offset, LAYOUT: gl.constexpr):
    """Each thread arrives when its own copies have landed."""
    latent_buffers, rope_buffers, filled, freed = ring
    mbarrier.wait(freed.index(turn % 2), turn // 2 % 2 ^ 1)
    _copy_rows(latent_buffers, turn % 2, latent, block, offset, RANK, LAYOUT)
    if rope is not None:
        _copy_rows(rope_buffers, turn % 2, rope, block, offset, ROPE, LAYOUT)
    async_copy.mbarrier_arrive(filled.index(turn % 2), increment_count=False)


@gluon.jit
def load_tiles(
    q_latent, q_rope, latent, rope, scales, table, queries, keys, work,
    BLOCK_SIZE: gl.constexpr, BY_SLOT: gl.constexpr, TMA: gl.constexpr,
):  # fmt: skip
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    split, request, start, first_row, seq_lens, capacity, table_width, blocks = work
    requests_done, tiles_done = 0, 0
    while start < split[2]:
        length, _ = split_kv.read_length(seq_lens, request, True, capacity)
        first, end, _ = split_kv.request_tiles(split, start, length, TILE)
        if first < end:
            _copy(queries, q_latent, q_rope, requests_done, request, first_row)
            requests_done += 1
        for tile in range(first, end):
            if TMA:
                block = split_kv.block_of(table, table_width, request, tile * TILE, True, BLOCK_SIZE).to(gl.int32)
                _copy(keys, latent, rope, tiles_done, block, tile * TILE % BLOCK_SIZE - overhang(tile, length))
            else:
                key = tile * TILE - overhang(tile, length) + gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT))
                if BY_SLOT:
                    key = gl.maximum(key, 0)  # the first key stands in, and is given no weight
                block, offset = split_kv.block_and_row(table, table_width, request, key, key >= 0, BLOCK_SIZE, BY_SLOT)
                block, offset = block.to(gl.int64), offset.to(gl.int64)
                if BY_SLOT and scales is None:
                    _copy_slots(keys, latent, rope, tiles_done, block, offset, LAYOUT)
                else:
                    exists = (key >= 0) & (block >= 0) & (block < blocks)
                    _gather(keys, latent, rope, scales, tiles_done, block, offset, exists, LAYOUT)
            tiles_done += 1
        start += split_kv.cost_of(length, TILE)
        request += 1
