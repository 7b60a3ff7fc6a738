"""The warps that keep a ring of operands in shared memory full. A stage holds one step of 64 along the summed axis.

TMA loads everything but rows that are gathered from their tokens, which come by asynchronous copies of 16 bytes.
Rows past an expert's last are zeros either way. Boxes that the epilogue reads follow a tile's steps through the ring.
A packed weight is not loaded here: other warps decode it into the ring, and take part in every turn.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier
from triton.tools.ragged_tma import to_ragged_indices

from ep_moe.kernels.common.gluon import matrix_at, new_barriers, new_buffers, reinterpret, start_copy, start_load
from ep_moe.kernels.gemm.hopper import schedule
from ep_moe.kernels.gemm.hopper.schedule import BOX

_COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Sources(NamedTuple):
    left: Any  # a descriptor of sorted rows, or with `PLAN.gathers` a pointer to tokens
    pairs: Any
    stride: Any  # of a token, in units of 8 elements so that the compiler knows it is aligned
    width: Any  # likewise
    right: Any  # with `PLAN.decodes`, a descriptor of packed codes
    scales: Any  # of a packed weight, or None
    narrow: Any  # LoRA's left and right operands, or None
    factor: Any
    saved: Any  # descriptors of the matrices that the epilogue reads


class Ring(NamedTuple):
    lefts: Any  # for each warpgroup, a box a stage
    rights: Any
    filled: Any
    freed: Any


@gluon.jit
def new_ring(box, right, PLAN: gl.constexpr):
    """`box` is any descriptor of boxes."""
    lefts = [new_buffers(box, PLAN.stages) for _ in (0, 1, 2)[: PLAN.warpgroups]]
    filled = new_barriers(PLAN.stages, 1 + 128 * PLAN.gathers + PLAN.decodes)
    if PLAN.decodes:
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16, 4 if PLAN.gated else 3)
        SHAPE: gl.constexpr = right_boxes(PLAN.stages, PLAN.n, PLAN.gated, PLAN.transposed)
        rights = gl.allocate_shared_memory(box.dtype, SHAPE, LAYOUT)
    else:
        rights = new_buffers(right, PLAN.stages)
    return Ring(lefts, rights, filled, new_barriers(PLAN.stages, len(lefts)))


@gluon.constexpr_function
def right_boxes(count, n, gated, transposed):
    """The shape of `count` stages of a weight."""
    return [count, 1, 2, n // 2, 64] if gated else [count, 1, 64, n] if transposed else [count, 1, n, 64]


@gluon.jit
def stage_and_phase(turn, PLAN: gl.constexpr):
    turn = turn.to(gl.uint32)
    return (turn % PLAN.stages).to(gl.int32), (turn // PLAN.stages % 2).to(gl.int32)


@gluon.jit
def saved_buffer(ring, stage, GROUP: gl.constexpr, SIDE: gl.constexpr, PLAN: gl.constexpr):
    """Where a warpgroup's box of saved gates or up values lies: in a quarter of the right operand's buffer."""
    gl.static_assert(PLAN.warpgroups == 2, "only two warpgroups' saved boxes fit in a stage")
    SHAPE: gl.constexpr = [4 * PLAN.stages, 1, 1, BOX, BOX]
    return reinterpret(ring.rights, SHAPE, ring.lefts[0]).index(4 * stage + 2 * GROUP + SIDE)


@gluon.jit
def _claim(ring, turn, BOXES: gl.constexpr, PLAN: gl.constexpr):
    """Wait until the stage is free, and tell its barrier to expect `BOXES` TMA boxes."""
    stage, phase = stage_and_phase(turn, PLAN)
    mbarrier.wait(ring.freed.index(stage), phase ^ 1)
    mbarrier.expect(ring.filled.index(stage), 2 * BOX * BOX * BOXES)
    return stage, ring.filled.index(stage)


@gluon.jit
def _load_rows(matrix, tile, row, column, barrier, buffer):
    outer, middle, inner = to_ragged_indices(tile.start, tile.length, row)
    start_load(matrix, [outer, middle, inner, column], barrier, buffer)


@gluon.jit
def _load_pairs(pairs, tile, first, BOXES: gl.constexpr):
    """The pairs of two or three boxes of rows, and -1 past the expert's last."""
    row = first + gl.arange(0, BOX, gl.SliceLayout(1, _COPIES))
    boxes = (row, row + BOX, row + 2 * BOX)[:BOXES]
    return [gl.load(pairs + tile.start + rows, rows < tile.length, -1) for rows in boxes]


@gluon.jit
def _gather_rows(sources, pair, first, buffer, PLAN: gl.constexpr):
    lane = gl.arange(0, BOX, gl.SliceLayout(0, _COPIES))[None, :]
    chunk = first // 8 + lane // 8
    # In chunks of 16 bytes, so that a row takes one register.
    place = (pair.to(gl.uint32) // PLAN.top_k * sources.stride.to(gl.uint32))[:, None] + chunk.to(gl.uint32)
    addresses = sources.left + (place.to(gl.int64) * 8 + lane % 8)
    start_copy(buffer, addresses, (pair >= 0)[:, None] & (chunk < sources.width))


@gluon.jit
def _load_right(right, tile, depth, barrier, buffer, PLAN: gl.constexpr):
    if PLAN.sums_rows:
        _load_rows(right, tile, depth, tile.column, barrier, buffer)
    elif PLAN.gated:
        start_load(right, [tile.expert, 0, tile.column // 2, depth], barrier, buffer)
    elif PLAN.transposed:
        start_load(right, [tile.expert, depth, tile.column], barrier, buffer)
    else:
        start_load(right, [tile.expert, tile.column, depth], barrier, buffer)


@gluon.jit
def _load_step(sources, ring, tile, step, turn, pairs, PLAN: gl.constexpr):
    """`pairs` are those of each warpgroup's box, if rows are gathered."""
    depth = step * BOX
    BOXES: gl.constexpr = (0 if PLAN.decodes else PLAN.n // BOX) + (0 if PLAN.gathers else PLAN.warpgroups)
    stage, filled = _claim(ring, turn + step, BOXES, PLAN)
    if not PLAN.decodes:
        _load_right(sources.right, tile, depth, filled, ring.rights.index(stage), PLAN)
    for group in gl.static_range(PLAN.warpgroups):
        own = tile.row + group * BOX
        row, column = (depth, own) if PLAN.sums_rows else (own, depth)
        if PLAN.gathers:
            _gather_rows(sources, pairs[group], column, matrix_at(ring.lefts[group], stage), PLAN)
        else:
            _load_rows(sources.left, tile, row, column, filled, ring.lefts[group].index(stage))
    if PLAN.gathers:
        async_copy.mbarrier_arrive(filled, increment_count=False)  # each thread, once its copies have landed


@gluon.jit
def _load_steps(sources, ring, tile, steps, turn, PLAN: gl.constexpr):
    if PLAN.gathers and PLAN.sums_rows:  # each step has its own pairs, so they are read two steps ahead
        pairs = _load_pairs(sources.pairs, tile, 0, 2)
        for first in range(0, steps, 2):
            coming = _load_pairs(sources.pairs, tile, (first + 2) * BOX, 2)
            for step in gl.static_range(2):
                if first + step < steps:
                    _load_step(sources, ring, tile, first + step, turn, [pairs[step] for _ in ring.lefts], PLAN)
            pairs = coming
    else:
        pairs = _load_pairs(sources.pairs, tile, tile.row, PLAN.warpgroups) if PLAN.gathers else ()
        for step in range(steps):
            _load_step(sources, ring, tile, step, turn, pairs, PLAN)


@gluon.jit
def _load_low_rank(sources, ring, tile, turn, PLAN: gl.constexpr):
    """A tile's last steps. TMA fills the boxes with zeros past the rank."""
    for step in range(PLAN.low_rank_steps):
        stage, filled = _claim(ring, turn + step, PLAN.n // BOX + PLAN.warpgroups, PLAN)
        _load_right(sources.factor, tile, step * BOX, filled, ring.rights.index(stage), PLAN)
        for group in gl.static_range(PLAN.warpgroups):
            _load_rows(sources.narrow, tile, tile.row + group * BOX, step * BOX, filled, ring.lefts[group].index(stage))
        if PLAN.gathers:
            async_copy.mbarrier_arrive(filled, increment_count=False)


@gluon.jit
def _load_saved(saved, ring, tile, turn, PLAN: gl.constexpr):
    for box in range(PLAN.saved_steps):
        stage, filled = _claim(ring, turn + box, 2 * len(saved), PLAN)
        for group in gl.static_range(2):
            for side in gl.static_range(len(saved)):
                buffer = saved_buffer(ring, stage, group, side, PLAN)
                _load_rows(saved[side], tile, tile.row + group * BOX, tile.column + box * BOX, filled, buffer)
        if PLAN.gathers:
            async_copy.mbarrier_arrive(filled, increment_count=False)


@gluon.jit
def load_tiles(sources, offsets, counter, sizes, ring, queue, PLAN: gl.constexpr):
    index = gl.program_id(0)
    tile, cursor = schedule.find_tile(index, schedule.first_cursor(offsets), offsets, sizes, PLAN)
    number, turn = gl.to_tensor(0), gl.to_tensor(0)
    schedule.push(queue, number, tile)
    while tile.expert < sizes.experts:
        steps = schedule.height_and_steps(sizes, tile.length, PLAN)[1]
        _load_steps(sources, ring, tile, steps - PLAN.low_rank_steps, turn, PLAN)
        if PLAN.low_rank_steps:
            _load_low_rank(sources, ring, tile, turn + steps - PLAN.low_rank_steps, PLAN)
        if PLAN.saved_steps:
            _load_saved(sources.saved, ring, tile, turn + steps, PLAN)
        index = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
        tile, cursor = schedule.find_tile(index, cursor, offsets, sizes, PLAN)
        number, turn = number + 1, turn + steps + PLAN.saved_steps
        schedule.push(queue, number, tile)
