"""The weight-only GEMM for 4-bit experts that have few rows each, in Gluon. weight_only.py gives the shapes.

Decoding 4 bits takes about as long as reading them, so this kernel leaves out all other work that it can. Each warp
multiplies its own rows of the weight by `mma`, which needs none of the descriptors and fences that a warpgroup's
instruction does. NF4 and Q4_K apply their scales to the sums of each block, which are fewer than its weights.
"""

import struct

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ep_moe.kernels.common.activations import activate
from ep_moe.kernels.common.gluon import reinterpret, sync_warps
from ep_moe.kernels.common.pdl import pdl_launch_dependents, pdl_wait
from ep_moe.kernels.gemm.blocks import column_parts, halves, load_span
from ep_moe.kernels.quant import unpack
from ep_moe.kernels.quant.four_bit import NF4
from ep_moe.kernels.quant.operand_hopper import (
    beside,
    copy_step,
    first_words,
    gates_and_ups,
    operand_layout,
    weight_rows_of,
)
from ep_moe.kernels.quant.ptx_hopper import as_numbers, fp16_at, look_up, prmt, selectors, top_byte, upper_half

_FP16_LEVELS = struct.unpack("16H", struct.pack("16e", *NF4))
_BF16_LEVELS = tuple(bits + 0x8000 >> 16 for bits in struct.unpack("16I", struct.pack("16f", *NF4)))

# Of the stages. The swizzles spread neighbouring rows over the banks.
_CODES = gl.constexpr(gl.SwizzledSharedLayout(16, 1, 2, [1, 0]))
_SCALES = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_INPUTS = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))


@gluon.jit
def _copy_weights(buffers, sources, stage, step, PLAN: gl.constexpr):
    copy_step(buffers[0].index(stage), sources[0], None, step, PLAN.depth // 8, PLAN)
    copy_step(buffers[1].index(stage), sources[1], None, step, PLAN.scale_row_bytes // 4, PLAN)


@gluon.jit
def _mma(weights, inputs, total):
    """total + weights @ inputs.T. Weights in words are pairs, as `as_numbers` takes them."""
    left = weights.reshape(total.shape[0], inputs.shape[1])
    left = gl.convert_layout(left, gl.DotOperandLayout(0, total.type.layout, 2), assert_trivial=True)
    right = gl.convert_layout(inputs.permute(1, 0), gl.DotOperandLayout(1, total.type.layout, 2), assert_trivial=True)
    return mma_v2(as_numbers(left, right.dtype) if left.dtype == gl.int32 else left.to(right.dtype), right, total)


@gluon.jit
def _in_register(constant, WANTED: gl.constexpr = True):
    """`prmt` takes one constant, and ptxas would load a second anew each time. It cannot see that this factor is 1."""
    PTX: gl.constexpr = "{ .reg .b32 lane; mov.u32 lane, %lanemask_eq; min.u32 $0, lane, 1; }"
    return gl.to_tensor(constant) * (gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, True, 1) if WANTED else 1)


@gluon.jit
def _byte_in_fp16(words, INDEX: gl.constexpr):
    return fp16_at(prmt(words, 0, 0x4341 if INDEX % 2 else 0x4240), INDEX // 2)


@gluon.jit
def _add_q4_k(total, words, header, inputs, HALF: gl.constexpr):
    """A code in the low bits of a power of two needs no arithmetic. Its sums start from minus that power's."""
    BASE: gl.constexpr = 128 if inputs.dtype == gl.bfloat16 else 1024
    top = _in_register(0x43 if inputs.dtype == gl.bfloat16 else 0x64)  # its high byte
    head, first, second, third = [beside(word, total) for word in column_parts(header, 4)]
    factors, minima = unpack.six_bit_words(first, third)[HALF], unpack.six_bit_words(second, third >> 4)[HALF]
    nibbles = words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F
    pairs = [prmt(nibbles[pair // 2], top, 0x4342 if pair % 2 else 0x4140) for pair in (0, 1, 2, 3)]
    codes, groups = column_parts(unpack.in_order([(pair, pair) for pair in pairs], 128), 4), column_parts(inputs, 4)
    base, zeros = gl.full_like(codes[0], -BASE, dtype=inputs.dtype), gl.zeros_like(total)
    scaled, offset = zeros, zeros
    for group in gl.static_range(4):
        sums = _mma(base, groups[group], zeros)
        offset = gl.fma(sums, _byte_in_fp16(minima, group), offset)
        scaled = gl.fma(_mma(codes[group], groups[group], sums), _byte_in_fp16(factors, group), scaled)
    total = gl.fma(scaled, fp16_at(head, 0) * 2.0**24, total)
    return gl.fma(offset, fp16_at(head, 1) * (2.0**24 / BASE), total)


@gluon.constexpr_function
def _level_bytes(dtype, byte, first):
    levels = (_BF16_LEVELS if dtype == gl.bfloat16 else _FP16_LEVELS)[first : first + 4]
    return int.from_bytes([bits >> 8 * byte & 255 for bits in levels], "little", signed=True)


@gluon.jit
def _nf4_levels(DTYPE: gl.constexpr):
    """Their low bytes and their high bytes, and in each lane the level of its number's low four bits."""
    lows = [_in_register(_level_bytes(DTYPE, 0, first), first % 8 == 0) for first in (0, 4, 8, 12)]
    highs = [_in_register(_level_bytes(DTYPE, 1, first), first % 8 == 0) for first in (0, 4, 8, 12)]
    low_bits, side = selectors(gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, True, 1))
    return lows, highs, look_up(lows, highs, low_bits, side)[0] & 0xFFFF


@gluon.jit
def _shuffled_pair(level, first, second):
    """The levels of the codes in the low bits of two words."""
    PTX: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    both = [gl.inline_asm_elementwise(PTX, "=r,r,r", [level, code], gl.int32, True, 1) for code in (first, second)]
    return gl.inline_asm_elementwise("mad.lo.u32 $0, $2, 65536, $1;", "=r,r,r", both, gl.int32, True, 1)


@gluon.jit
def _add_nf4(total, words, scales, inputs, levels, PLAN: gl.constexpr):
    """Half of the codes are looked up by `prmt` and half by shuffles, which run on different pipes."""
    lows, highs, own = levels
    low_bits, side = selectors(words)
    pairs = look_up(lows, highs, low_bits, side)
    pairs += _shuffled_pair(own, upper_half(words), words >> 20), _shuffled_pair(own, top_byte(words), words >> 28)
    blocks = halves(unpack.in_order([(pair, pair) for pair in pairs], PLAN.chunk))
    for block in gl.static_range(2):
        sums = _mma(blocks[block], halves(inputs)[block], gl.zeros_like(total))
        total += sums * beside(halves(scales)[block], total)
    return total


@gluon.jit
def _add_half(total, words, scales, buffer, levels, HALF: gl.constexpr, PLAN: gl.constexpr):
    """Of a step of 256 columns. All of one would be decoded before its first product, into too many registers."""
    right = buffer.slice(128 * HALF, 128, 1).permute((1, 0)).load(gl.DotOperandLayout(1, total.type.layout, 2))
    words, inputs = halves(words)[HALF], right.permute(1, 0)
    if PLAN.format == "Q4_K":
        total = _add_q4_k(total, words, scales, inputs, HALF)
    else:
        scale = halves(unpack.scales_in_words(scales, PLAN))[HALF]
        if PLAN.format == "NF4":
            total = _add_nf4(total, words, scale, inputs, levels, PLAN)
        else:
            codes = unpack.four_bit_values(words, PLAN.chunk, PLAN)
            codes = codes.reshape(PLAN.n, scale.shape[1], 128 // scale.shape[1])
            total = _mma(unpack.times_scale(codes, beside(scale, codes), PLAN), inputs, total)
    return total


@gluon.jit
def _multiply(x, values, scales, pairs, depth, place, x_buffers, PLAN: gl.constexpr):
    """The tile [n, M]."""
    expert, span, row, column = place
    M: gl.constexpr = x_buffers.shape[1]
    COPIES: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [PLAN.warps, 1], [1, 0])
    STEPS: gl.constexpr = (PLAN.depth + PLAN.k - 1) // PLAN.k
    WORDS: gl.constexpr = PLAN.k // 8
    buffers = (
        gl.allocate_shared_memory(gl.int32, [PLAN.stages, PLAN.n, WORDS], _CODES),
        gl.allocate_shared_memory(gl.int32, [PLAN.stages, PLAN.n, PLAN.scale_words], _SCALES),
        x_buffers,
    )
    rows = row + gl.arange(0, M, gl.SliceLayout(1, COPIES))[:, None]
    tokens = span[0] + gl.minimum(rows, span[1] - 1)
    if pairs is not None:
        tokens = gl.load(pairs + tokens)
    sources = (
        first_words(values, expert, column, PLAN.depth // 8, WORDS, 4, PLAN),
        first_words(scales, expert, column, PLAN.scale_row_bytes // 4, PLAN.scale_words, 1, PLAN),
    )
    _copy_weights(buffers, sources, 0, 0, PLAN)  # while the pairs are on their way
    if pairs is not None:
        tokens = (tokens.to(gl.uint32) // PLAN.top_k).to(gl.int32)
    inputs = x + tokens.to(gl.int64) * PLAN.depth + gl.arange(0, PLAN.k, gl.SliceLayout(0, COPIES))[None, :]
    for early in gl.static_range(PLAN.stages - 1):
        if early < STEPS:
            if early > 0:
                _copy_weights(buffers, sources, early, early, PLAN)
            copy_step(buffers[2].index(early), inputs, rows < span[1], early, PLAN.depth, PLAN)
        async_copy.commit_group()

    total = gl.zeros([PLAN.n, M], gl.float32, gl.NVMMADistributedLayout([2, 0], [PLAN.warps, 1], [16, 8]))
    levels = _nf4_levels(x.dtype.element_ty) if PLAN.format == "NF4" else ()
    stage, free = gl.to_tensor(0), gl.to_tensor(PLAN.stages - 1)
    for step in range(STEPS):
        async_copy.wait_group(PLAN.stages - 2)
        sync_warps()
        if PLAN.stages <= STEPS:  # noqa: SIM102, as Triton 3.6 crashes on a branch that is never taken
            if step + PLAN.stages - 1 < STEPS:
                _copy_weights(buffers, sources, free, step + PLAN.stages - 1, PLAN)
                copy_step(buffers[2].index(free), inputs, rows < span[1], step + PLAN.stages - 1, PLAN.depth, PLAN)
        async_copy.commit_group()
        words = buffers[0].index(stage).load(operand_layout(PLAN.n, PLAN.warps, WORDS, PLAN.chunk // 32))
        stored = buffers[1].index(stage).load(operand_layout(PLAN.n, PLAN.warps, PLAN.scale_words, 0))
        total = _add_half(total, words, stored, buffers[2].index(stage), levels, 0, PLAN)
        # For Q4_K this is always true. Without a branch, ptxas would mingle the halves and spill.
        if PLAN.format != "Q4_K" or step * PLAN.k < depth:
            total = _add_half(total, words, stored, buffers[2].index(stage), levels, 1, PLAN)
        stage, free = gl.where(stage == PLAN.stages - 1, 0, stage + 1), stage
    return total


@gluon.jit
def _add(first, second):
    return first + second


@gluon.jit
def _find_rows(number, offsets, experts, PLAN: gl.constexpr):
    """The expert of this tile of rows, if it exists, and the tile's first row. Each warp finds them by itself."""
    lane = gl.arange(0, PLAN.expert_lanes, gl.BlockedLayout([PLAN.expert_lanes // 32], [32], [PLAN.warps], [0]))
    rows = gl.load(offsets + gl.minimum(lane + 1, experts)) - gl.load(offsets + gl.minimum(lane, experts))
    ends = gl.associative_scan(gl.cdiv(rows.to(gl.int32), PLAN.m), 0, _add)
    passed = ends <= number
    return gl.sum(passed.to(gl.int32), 0), (number - gl.max(gl.where(passed, ends, 0), 0)) * PLAN.m


@gluon.jit
def _run_tile(
    out, x, values, scales, bias, pairs, depth, limit, place, buffers, PLAN: gl.constexpr, NAME: gl.constexpr
):
    """As many rows as the `buffers` for x hold."""
    expert, span, row, column = place
    M: gl.constexpr = buffers.shape[1]
    total = _multiply(x, values, scales, pairs, depth, place, buffers, PLAN)
    weight_rows = weight_rows_of(gl.arange(0, PLAN.n, gl.SliceLayout(1, total.type.layout)), expert, column, PLAN)
    if PLAN.format == "NVFP4":
        total *= unpack.matrix_scale(scales, weight_rows, PLAN)[:, None]
    if bias is not None:
        total += gl.load(bias + weight_rows).to(gl.float32)[:, None]
    if PLAN.gated:
        gate, up = gates_and_ups(total)
        result = activate(gate, up, limit, NAME)[0]
    elif NAME is not None:
        result = activate(total, total, limit, NAME)[0]
    else:
        result = total
    WIDTH: gl.constexpr = PLAN.height // 2 if PLAN.gated else PLAN.height
    columns = column * result.shape[0] + gl.arange(0, result.shape[0], gl.SliceLayout(1, result.type.layout))[:, None]
    own = row + gl.arange(0, M, gl.SliceLayout(0, result.type.layout))[None, :]
    gl.store(out + (span[0] + own).to(gl.int64) * WIDTH + columns, result, (own < span[1]) & (columns < WIDTH))


@gluon.jit
def few_rows_kernel(
    out, x, values, scales, bias, offsets, pairs, experts, depth, limit,
    PLAN: gl.constexpr, NAME: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    COLUMNS: gl.constexpr = (PLAN.height + PLAN.n - 1) // PLAN.n
    number, column = gl.program_id(0) // COLUMNS, gl.program_id(0) % COLUMNS
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    expert, row = _find_rows(number, offsets, experts, PLAN)
    if expert >= experts:
        return
    span = load_span(offsets, expert)
    place = expert, span, row, column
    buffers = gl.allocate_shared_memory(x.dtype.element_ty, [PLAN.stages, PLAN.m, PLAN.k], _INPUTS)
    if PLAN.m > 8 and span[1] - row <= 8:  # half of the products would be of zeros
        short = reinterpret(buffers, [PLAN.stages, 8, PLAN.k], buffers)
        _run_tile(out, x, values, scales, bias, pairs, depth, limit, place, short, PLAN, NAME)
    else:
        _run_tile(out, x, values, scales, bias, pairs, depth, limit, place, buffers, PLAN, NAME)
