"""The tile scheduler. The loading warps pick a program's next tile, and queue it for the warpgroups in shared memory.

Programs are persistent and draw tile numbers from one counter, so uneven tiles leave none idle, and tiles that share
operands run at the same time. A tile's value does not depend on which program computes it.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ep_moe.kernels.common.gluon import new_barriers, signal
from ep_moe.kernels.gemm.blocks import grouped_order, load_span

BOX = gl.constexpr(64)  # the side of a TMA box, in which operands and results move


class Sizes(NamedTuple):
    """[rows, k] by [k, n] for each expert, or with `PLAN.sums_rows` [k, rows] by [rows, n]."""

    experts: Any
    n: Any
    k: Any


class Tile(NamedTuple):
    expert: Any  # past the last tile, the number of experts
    start: Any  # the expert's first row
    length: Any  # and its number of rows
    row: Any  # within the expert's result
    column: Any


@gluon.jit
def height_and_steps(sizes, length, PLAN: gl.constexpr):
    """For an expert with `length` rows: the rows of its result, and the steps along the summed axis."""
    if PLAN.sums_rows:
        height, steps = sizes.k, gl.maximum(gl.cdiv(length, BOX), 1)  # one step of zeros clears an idle expert
    else:
        height, steps = length, gl.cdiv(sizes.k, BOX) + PLAN.low_rank_steps
    return height, steps


@gluon.jit
def first_cursor(offsets):
    """(expert, its first row, its number of rows, the number of its first tile)."""
    start, length = load_span(offsets, 0)
    return gl.to_tensor(0), start, length, gl.to_tensor(0)


@gluon.jit
def find_tile(index, cursor, offsets, sizes, PLAN: gl.constexpr):
    """Tile `index`, and the cursor moved on to its expert."""
    expert, start, length, first = cursor
    columns = gl.cdiv(sizes.n, PLAN.n)
    rows = gl.cdiv(height_and_steps(sizes, length, PLAN)[0], PLAN.m)
    while (index >= first + rows * columns) & (expert < sizes.experts):
        first += rows * columns
        expert += 1
        start += length
        length = gl.load(offsets + gl.minimum(expert + 1, sizes.experts)).to(gl.int32) - start
        rows = gl.cdiv(height_and_steps(sizes, length, PLAN)[0], PLAN.m)
    # Bands of even height: a last one of a single row would read the whole weight again for little work.
    rows = gl.maximum(rows, 1)
    band = gl.cdiv(rows, gl.maximum((rows + PLAN.group // 2) // PLAN.group, 1))
    row, column = grouped_order(gl.where(expert < sizes.experts, index - first, 0), rows, columns, band)
    return Tile(expert, start, length, row * PLAN.m, column * PLAN.n), (expert, start, length, first)


@gluon.jit
def new_queue(READERS: gl.constexpr):
    """Two `Tile`s in shared memory, with the barriers that say when each was pushed and when all have popped it."""
    entries = gl.allocate_shared_memory(gl.int32, [2, 8], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return entries, new_barriers(2, 1), new_barriers(2, READERS)


@gluon.jit
def _fields():
    """The indices of an entry's fields. Every thread holds all eight."""
    return gl.arange(0, 8, gl.BlockedLayout([8], [32], [gl.num_warps()], [0]))


@gluon.jit
def push(queue, number, tile):
    entries, pushed, popped = queue
    fields = _fields()
    entry = gl.zeros_like(fields)
    for field in gl.static_range(len(tile)):
        entry = gl.where(fields == field, tile[field], entry)
    mbarrier.wait(popped.index(number % 2), number // 2 % 2 ^ 1)
    entries.index(number % 2).store(entry)
    signal(pushed.index(number % 2))


@gluon.jit
def pop(queue, number, FIRST_ROW: gl.constexpr):
    """The part of the program's tile `number` that starts at its `FIRST_ROW`."""
    entries, pushed, popped = queue
    fields = _fields()
    mbarrier.wait(pushed.index(number % 2), number // 2 % 2)
    entry = entries.index(number % 2).load(fields.type.layout)
    signal(popped.index(number % 2))
    expert, start, length, row, column = [gl.sum(gl.where(fields == field, entry, 0), 0) for field in (0, 1, 2, 3, 4)]
    return Tile(expert, start, length, row + FIRST_ROW, column)
