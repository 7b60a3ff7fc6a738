"""The weight-only GEMM for 4-bit experts that have few rows each, in Gluon. weight_only.py gives the shapes.

Decoding 4 bits takes about as long as reading them, so this kernel leaves out all other work that it can. Codes go
straight from memory into registers, one step ahead. Each warp multiplies its own rows of the weight by `mma`, which
needs none of the descriptors and fences that a warpgroup's instruction does. Only x passes through shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ep_moe.kernels.common.activations import activate
from ep_moe.kernels.common.gluon import start_copy, sync_warps
from ep_moe.kernels.common.pdl import pdl_launch_dependents, pdl_wait
from ep_moe.kernels.gemm.blocks import column_parts, halves
from ep_moe.kernels.gemm.mainloop import find_tile
from ep_moe.kernels.quant import unpack


@gluon.constexpr_function
def _operand_layout(rows, warps, columns, run):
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
def _weight_rows(lane, expert, column, sizes, PLAN: gl.constexpr):
    """Gate and up rows alternate in eights, so that a thread gets both. Rows past the weight's end repeat its last."""
    if PLAN.gated:
        n, side = gl.minimum(column * (PLAN.n // 2) + lane // 16 * 8 + lane % 8, sizes.n // 2 - 1), lane // 8 % 2
        n = 2 * n + side if PLAN.interleaved else n + side * (sizes.n // 2)
    else:
        n = gl.minimum(column * PLAN.n + lane, sizes.n - 1)
    return expert.to(gl.int64) * sizes.n + n


@gluon.jit
def _first_words(
    data, expert, column, sizes, ROW: gl.constexpr, WORDS: gl.constexpr, RUN: gl.constexpr, PLAN: gl.constexpr
):
    """The addresses of the first step's WORDS in rows of ROW words."""
    LAYOUT: gl.constexpr = _operand_layout(PLAN.n, PLAN.warps, WORDS, RUN)
    rows = _weight_rows(gl.arange(0, PLAN.n, gl.SliceLayout(1, LAYOUT)), expert, column, sizes, PLAN)
    return (
        data.to(gl.pointer_type(gl.int32))
        + rows[:, None] * ROW
        + gl.arange(0, WORDS, gl.SliceLayout(0, LAYOUT))[None, :]
    )


@gluon.jit
def _load_words(first, step, ROW: gl.constexpr, PLAN: gl.constexpr):
    WORDS: gl.constexpr = first.shape[1]
    if PLAN.depth % PLAN.k == 0:
        words = gl.load(first + step * WORDS)
    else:
        column = step * WORDS + gl.arange(0, WORDS, gl.SliceLayout(0, first.type.layout))[None, :]
        words = gl.load(first + step * WORDS, column < ROW, 0)
    return words


@gluon.jit
def _start_step(sources, buffers, step, PLAN: gl.constexpr):
    """Starts to copy x, and returns the step's codes and scales, as they are stored."""
    codes, scales, inputs, inside = sources
    loaded = _load_words(codes, step, PLAN.depth // 8, PLAN), _load_words(scales, step, PLAN.scale_row_bytes // 4, PLAN)
    if PLAN.depth % PLAN.k:
        inside &= step * PLAN.k + gl.arange(0, PLAN.k, gl.SliceLayout(0, inputs.type.layout))[None, :] < PLAN.depth
    start_copy(buffers.index(step % 2), inputs + step * PLAN.k, inside)
    async_copy.commit_group()
    return loaded


@gluon.jit
def _beside(scale, block):
    """`scale` with a last axis of 1, to broadcast over `block`. No data moves."""
    AXIS: gl.constexpr = len(block.shape) - 1
    scale = scale.reshape(block.shape[0]) if AXIS == 1 else scale
    return gl.expand_dims(gl.convert_layout(scale, gl.SliceLayout(AXIS, block.type.layout), assert_trivial=True), AXIS)


@gluon.jit
def _mma(left, right, total):
    left = left.to(right.dtype).reshape(total.shape[0], right.shape[0])
    left = gl.convert_layout(left, gl.DotOperandLayout(0, total.type.layout, 2), assert_trivial=True)
    return mma_v2(
        left, gl.convert_layout(right, gl.DotOperandLayout(1, total.type.layout, 2), assert_trivial=True), total
    )


@gluon.jit
def _q4_k_scales(fields, HALF: gl.constexpr, PLAN: gl.constexpr):
    """The scales and the minima of four groups, for codes that are 128 too large."""
    factors, min_factors = halves(fields[2])[HALF], halves(fields[3])[HALF]
    scale = unpack.scaled(factors, _beside(fields[0], factors), 128, PLAN)
    return scale, unpack.scaled(min_factors, _beside(fields[1], min_factors), 128, PLAN) + 128 * scale


@gluon.jit
def _add_q4_k_sums(total, words, scale, minimum, right):
    """Applies scales and minima to each group's sums. The tensor cores then need only 128 + the codes, in bf16."""
    PTX: gl.constexpr = "lop3.b32 $0, $1, 0x000F000F, 0x43004300, 0xEA;"  # a & b | c
    words = gl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x3120;", "=r,r", [words], gl.int32, True, 1)
    pairs = [gl.inline_asm_elementwise(PTX, "=r,r", [words >> shift], gl.int32, True, 1) for shift in (0, 8, 4, 12)]
    codes = column_parts(unpack.in_order([unpack.split_pair(pair, gl.bfloat16) for pair in pairs], 128), 4)
    inputs, scales, minima = column_parts(right.permute(1, 0), 4), column_parts(scale, 4), column_parts(minimum, 4)
    ones, zeros = gl.full_like(codes[0], 1), gl.zeros_like(total)
    for group in gl.static_range(4):
        total += _mma(codes[group], inputs[group].permute(1, 0), zeros) * _beside(scales[group], total)
        total -= _mma(ones, inputs[group].permute(1, 0), zeros) * _beside(minima[group], total)
    return total


@gluon.jit
def _add_half(total, words, scales, right, HALF: gl.constexpr, PLAN: gl.constexpr):
    """Of a step of 256 columns. All of one would be decoded before its first product, into too many registers."""
    words, right = halves(words)[HALF], halves(right.permute(1, 0))[HALF].permute(1, 0)
    if PLAN.format == "Q4_K":
        scale, minimum = _q4_k_scales(unpack.q4_k_fields(scales, 128), HALF, PLAN)
        if right.dtype == gl.bfloat16:
            total = _add_q4_k_sums(total, words, scale, minimum, right)
        else:
            codes = unpack.ordered_codes(unpack.nibbles(words), 128, 16, 32)
            total = _mma(codes * _beside(scale, codes) - _beside(minimum, codes), right, total)
    else:
        scale = halves(unpack.scales_in_words(scales, PLAN))[HALF]
        codes = unpack.four_bit_values(words, PLAN.chunk, PLAN).reshape(PLAN.n, scale.shape[1], 128 // scale.shape[1])
        total = _mma(unpack.times_scale(codes, _beside(scale, codes), PLAN), right, total)
    return total


@gluon.jit
def _add(first, second):
    return first + second


@gluon.jit
def _count_tiles(offsets, sizes, PLAN: gl.constexpr):
    """As `count_tiles`, in each warp by itself."""
    expert = gl.arange(0, PLAN.expert_lanes, gl.BlockedLayout([PLAN.expert_lanes // 32], [32], [PLAN.warps], [0]))
    rows = gl.load(offsets + gl.minimum(expert + 1, sizes.experts)) - gl.load(
        offsets + gl.minimum(expert, sizes.experts)
    )
    return gl.associative_scan(gl.cdiv(rows.to(gl.int32), PLAN.m), 0, _add) * gl.cdiv(sizes.n, PLAN.n)


@gluon.jit(do_not_specialize=["num_rows"])
def few_rows_kernel(
    out, x, values, scales, bias, offsets, pairs, num_rows, sizes, limit,
    PLAN: gl.constexpr, NAME: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [PLAN.warps, 1], [16, 8])
    COPIES: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [PLAN.warps, 1], [1, 0])
    STEPS: gl.constexpr = (PLAN.depth + PLAN.k - 1) // PLAN.k
    DTYPE: gl.constexpr = x.dtype.element_ty
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    tile_ends = _count_tiles(offsets, sizes, PLAN)
    if gl.program_id(0) >= gl.max(tile_ends, 0):
        return
    expert, span, row, column = find_tile(gl.program_id(0), tile_ends, offsets, sizes, PLAN)

    rows = row + gl.arange(0, PLAN.m, gl.SliceLayout(1, COPIES))[:, None]
    tokens = span[0] + gl.minimum(rows, span[1] - 1)
    if pairs is not None:
        tokens = gl.load(pairs + tokens) // sizes.top_k
    sources = (
        _first_words(values, expert, column, sizes, PLAN.depth // 8, PLAN.k // 8, PLAN.chunk // 32, PLAN),
        _first_words(scales, expert, column, sizes, PLAN.scale_row_bytes // 4, PLAN.scale_words, 0, PLAN),
        x + tokens.to(gl.int64) * PLAN.depth + gl.arange(0, PLAN.k, gl.SliceLayout(0, COPIES))[None, :],
        rows < span[1],
    )
    buffers = gl.allocate_shared_memory(DTYPE, [2, PLAN.m, PLAN.k], gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
    total = gl.zeros([PLAN.n, PLAN.m], gl.float32, MMA)
    coming = _start_step(sources, buffers, 0, PLAN)
    for step in range(STEPS):
        loaded = coming
        async_copy.wait_group(0)
        sync_warps()
        if STEPS > 1:  # noqa: SIM102, as Triton 3.6 crashes on a branch that is never taken
            if step + 1 < STEPS:
                coming = _start_step(sources, buffers, step + 1, PLAN)
        right = buffers.index(step % 2).permute((1, 0)).load(gl.DotOperandLayout(1, MMA, 2))
        for half in gl.static_range(2):
            total = _add_half(total, loaded[0], loaded[1], right, half, PLAN)

    if PLAN.format == "NVFP4":
        own_rows = _weight_rows(gl.arange(0, PLAN.n, gl.SliceLayout(1, MMA)), expert, column, sizes, PLAN)
        total *= unpack.matrix_scale(scales, own_rows, PLAN)[:, None]
    if bias is not None:
        lane = gl.arange(0, PLAN.n, gl.SliceLayout(1, MMA))
        total += gl.load(bias + _weight_rows(lane, expert, column, sizes, PLAN)).to(gl.float32)[:, None]
    if PLAN.gated:
        gate, up = gl.split(
            total.reshape(PLAN.n // 16, 2, 8, PLAN.m).permute(0, 2, 3, 1).reshape(PLAN.n // 2, PLAN.m, 2)
        )
        result = activate(gate, up, limit, NAME)[0]
    elif NAME is not None:
        result = activate(total, total, limit, NAME)[0]
    else:
        result = total
    width = sizes.n // 2 if PLAN.gated else sizes.n
    columns = column * result.shape[0] + gl.arange(0, result.shape[0], gl.SliceLayout(1, result.type.layout))[:, None]
    own = row + gl.arange(0, PLAN.m, gl.SliceLayout(0, result.type.layout))[None, :]
    gl.store(out + (span[0] + own).to(gl.int64) * width + columns, result, (own < span[1]) & (columns < width))
