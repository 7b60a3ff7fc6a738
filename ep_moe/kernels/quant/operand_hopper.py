"""How rows of a 4-bit weight reach the registers of the tensor cores' left operand, for Hopper's weight-only GEMMs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ep_moe.kernels.common.gluon import start_copy


@gluon.constexpr_function
def operand_layout(rows, warps, columns, run):
    """Rows lie as in the left operand of `mma`. A row's four threads take turns at `run` columns, or all hold all."""
    bits = [1 << bit for bit in range(8)]
    turns = [run, 2 * run] if run else [0, 0]
    registers = [[0, bit] for bit in bits if bit < columns and bit not in turns]
    registers += [[8, 0]] + [[bit, 0] for bit in bits if 16 * warps <= bit < rows]
    lanes = [[0, turns[0]], [0, turns[1]], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(
        registers, lanes, [[16 * bit, 0] for bit in bits if bit < warps], [], [rows, columns]
    )


@gluon.jit
def weight_rows_of(lane, expert, column, PLAN: gl.constexpr):
    """Gate and up rows alternate in eights, so that a thread gets both. Rows past the weight's end repeat its last."""
    if PLAN.gated:
        n, side = gl.minimum(column * (PLAN.n // 2) + lane // 16 * 8 + lane % 8, PLAN.height // 2 - 1), lane // 8 % 2
        n = 2 * n + side if PLAN.interleaved else n + side * (PLAN.height // 2)
    else:
        n = gl.minimum(column * PLAN.n + lane, PLAN.height - 1)
    return expert.to(gl.int64) * PLAN.height + n


@gluon.jit
def first_words(data, expert, column, ROW: gl.constexpr, WORDS: gl.constexpr, RUN: gl.constexpr, PLAN: gl.constexpr):
    """The addresses of the first step's WORDS in rows of ROW words. A thread copies RUN at a time."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, RUN], [32 * RUN // WORDS, WORDS // RUN], [PLAN.warps, 1], [1, 0])
    rows = weight_rows_of(gl.arange(0, PLAN.n, gl.SliceLayout(1, LAYOUT)), expert, column, PLAN)
    words = gl.arange(0, WORDS, gl.SliceLayout(0, LAYOUT))
    return data.to(gl.pointer_type(gl.int32)) + rows[:, None] * ROW + words[None, :]


@gluon.jit
def copy_step(buffer, first, inside, step, ROW: gl.constexpr, PLAN: gl.constexpr):
    """Starts to copy a step's columns. Those past ROW, and rows that are not `inside`, become zeros."""
    WIDTH: gl.constexpr = first.shape[1]
    if PLAN.depth % PLAN.k:
        exists = step * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, first.type.layout))[None, :] < ROW
        start_copy(buffer, first + step * WIDTH, exists if inside is None else exists & inside)
    else:
        start_copy(buffer, first + step * WIDTH, inside)


@gluon.jit
def beside(scale, block):
    """`scale` with a last axis of 1, to broadcast over `block`. No data moves."""
    AXIS: gl.constexpr = len(block.shape) - 1
    scale = scale.reshape(block.shape[0]) if AXIS == 1 else scale
    return gl.expand_dims(gl.convert_layout(scale, gl.SliceLayout(AXIS, block.type.layout), assert_trivial=True), AXIS)


@gluon.jit
def gates_and_ups(sums):
    """Of the rows that `weight_rows_of` names. No data moves."""
    ROWS: gl.constexpr = sums.shape[0]
    return gl.split(
        sums.reshape(ROWS // 16, 2, 8, sums.shape[1]).permute(0, 2, 3, 1).reshape(ROWS // 2, sums.shape[1], 2)
    )
