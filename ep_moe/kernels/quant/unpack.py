"""Decodes a block [PLAN.n, PLAN.k] of a packed weight, inside a kernel. repack.py and four_bit.py give the layouts.

Between the loads and the product stand only constants, elementwise operations and views. The compiler can then read
the packed words straight into the layout of a tensor-core operand, and no decoded weight passes through memory.
A range or a run-time scalar in that chain would undo this, which is why shifts are spelled out and joined.
"""

import math
import struct
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.common.runtime import gpu_of
from ep_moe.kernels.gemm.plan import make_plan
from ep_moe.kernels.gemm.tiles import Tiles
from ep_moe.kernels.quant.four_bit import NF4, chunk_size
from ep_moe.kernels.quant.weight import QuantizedWeight

_NF4_BITS = tuple(f"0x{struct.pack('>f', level).hex()}" for level in NF4)


def decoding_plan(tiles: Tiles, weight: QuantizedWeight, like: Tensor, **constants: object) -> Any:
    """The `PLAN` of a kernel that decodes `weight` for the dtype and the device of `like`."""
    return make_plan(tiles, **decoding_constants(weight, like, tiles.k), **constants)


def decoding_constants(weight: QuantizedWeight, like: Tensor, step: int) -> dict[str, Any]:
    """For decoding `step` columns at a time."""
    depth, block_columns, scale_row_bytes = weight.shape[-1], weight.block_size[1], weight.scales.shape[-1]
    ptx = like.itemsize == 2 and torch.version.hip is None and not triton.knobs.runtime.interpret
    short_scales = weight.format in ("MXFP4", "NVFP4") or (
        weight.format == "INT4" and scale_row_bytes * block_columns == 2 * depth
    )
    return {
        "format": weight.format,
        "depth": depth,
        "chunk": chunk_size(depth),
        "scale_row_bytes": scale_row_bytes,
        "block_columns": block_columns,
        "run": math.gcd(block_columns, step),  # columns under one scale
        "has_fp8": gpu_of(like.device).mma == "wgmma",  # all other cards decode FP8 by bits
        "ptx": ptx,
        "short_scales": short_scales,
        "bf16x2": ptx and short_scales and like.dtype == torch.bfloat16,
    }


@triton.jit
def load_weights(values, scales, rows, scale_rows, depth, PLAN: tl.constexpr):
    """`rows` and `scale_rows` [n, 1] count over all experts. Columns past the end read as zeros.

    Unless `PLAN.exact`, NVFP4 still lacks its `matrix_scale`: without it, every weight is exact in 16 bits.
    """
    if PLAN.format == "FP8":
        block = _fp8(values, scales, rows, scale_rows, depth, PLAN)
    elif PLAN.format == "Q8_0":
        block = _q8_0(values, scales, rows, depth, PLAN)
    elif PLAN.format == "Q4_K":
        block = _q4_k(values, scales, rows, depth, PLAN)
    elif PLAN.format == "Q6_K":
        block = _q6_k(values, scales, rows, depth, PLAN)
    elif PLAN.format == "NVFP4":
        block = _nvfp4(values, scales, rows, depth, PLAN)
    else:
        block = _four_bit(values, scales, rows, depth, PLAN)
    return block.reshape(PLAN.n, PLAN.k)


@triton.jit
def _load(data, TYPE: tl.constexpr, row_starts, depth, WEIGHTS: tl.constexpr, PLAN: tl.constexpr):
    """This step's elements of an array that has one for every WEIGHTS weights."""
    column = depth // PLAN.k * (PLAN.k // WEIGHTS) + tl.arange(0, PLAN.k // WEIGHTS)[None, :]
    addresses = data.to(tl.pointer_type(TYPE)) + row_starts + column
    if PLAN.depth % PLAN.k == 0:
        elements = tl.load(addresses)
    else:
        elements = tl.load(addresses, column < PLAN.depth // WEIGHTS, other=0)
    return elements


@triton.jit
def _byte(words, INDEX: tl.constexpr, BASE: tl.constexpr):
    """BASE + a byte. With a base of 128 (for bytes below it) or 32768, that is one move into a float's mantissa."""
    if BASE == 0:
        value = (words >> 8 * INDEX & 255).to(tl.float32)
    else:
        value = tl.inline_asm_elementwise(_move_byte(INDEX, BASE), "=r,r", [words], tl.float32, True, 1)
    return value


@triton.constexpr_function
def _move_byte(index, base):
    bits, selector = (0x43000000, 0x3400 + (index << 8)) if base == 128 else (0x47000000, 0x3040 + (index << 4))
    return f"prmt.b32 $0, {bits}, $1, {selector};"


@triton.jit
def byte_values(words, BASE: tl.constexpr):
    """[n, w] -> [n, 4w]."""
    even = tl.join(_byte(words, 0, BASE), _byte(words, 2, BASE))
    odd = tl.join(_byte(words, 1, BASE), _byte(words, 3, BASE))
    return tl.join(even, odd).reshape(words.shape[0], 4 * words.shape[1])


@triton.jit
def _interleave(first, second):
    return tl.join(first, second).reshape(first.shape[0], 2 * first.shape[1])


@triton.jit
def nibbles(words):
    return _interleave(words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F)


@triton.jit
def ordered_codes(words, BASE: tl.constexpr, TURNS: tl.constexpr, GROUP: tl.constexpr):
    """BASE + the codes in these words, put back in order: [n, groups, GROUP]."""
    codes = byte_values(words, BASE).reshape(words.shape[0], words.shape[1] // (2 * TURNS), 4, TURNS, 2)
    return codes.permute(0, 1, 3, 2, 4).reshape(words.shape[0], 4 * words.shape[1] // GROUP, GROUP)


@triton.jit
def scaled(codes, scale, ZERO: tl.constexpr, PLAN: tl.constexpr):
    """scale · (codes - ZERO). Scales are short enough for ZERO · scale to be exact, so both forms agree."""
    return tl.fma(codes, scale, -ZERO * scale) if PLAN.ptx else (codes - ZERO) * scale


@triton.jit
def _fp8(values, scales, rows, scale_rows, depth, PLAN: tl.constexpr):
    codes = _load(values, tl.uint8, rows * PLAN.depth, depth, 1, PLAN)
    COUNT: tl.constexpr = (PLAN.depth + PLAN.block_columns - 1) // PLAN.block_columns
    column = (depth + PLAN.run * tl.arange(0, PLAN.k // PLAN.run)[None, :]) // PLAN.block_columns
    scale = tl.load(scales.to(tl.pointer_type(tl.float32)) + scale_rows * COUNT + tl.minimum(column, COUNT - 1))
    if PLAN.has_fp8:
        numbers = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:  # the same bits in fp16's fields are 256 times smaller
        wide = codes.to(tl.uint16)
        numbers = ((wide & 128) << 8 | (wide & 127) << 7).to(tl.float16, bitcast=True).to(tl.float32)
        scale *= 256
    return numbers.reshape(PLAN.n, PLAN.k // PLAN.run, PLAN.run) * scale[:, :, None]


@triton.jit
def _q8_0(values, scales, rows, depth, PLAN: tl.constexpr):
    BASE: tl.constexpr = 32768 * PLAN.ptx
    words = _load(values, tl.int32, rows * (PLAN.depth // 4), depth, 4, PLAN)
    d = _load(scales, tl.float16, rows * (PLAN.depth // 32), depth, 32, PLAN).to(tl.float32)
    return scaled(ordered_codes(words, BASE, 4, 32), d[:, :, None], BASE + 128, PLAN)


@triton.jit
def _q4_k(values, scales, rows, depth, PLAN: tl.constexpr):
    BASE: tl.constexpr = 128 * PLAN.ptx
    words = _load(values, tl.int32, rows * (PLAN.depth // 8), depth, 8, PLAN)
    header = _load(scales, tl.int32, rows * (PLAN.depth // 64), depth, 64, PLAN)
    d, d_min, factors, min_factors = _q4_k_fields(header, BASE)
    scale, minimum = scaled(factors, d, BASE, PLAN), scaled(min_factors, d_min, BASE, PLAN)
    codes = ordered_codes(nibbles(words), BASE, 16, 32)
    if PLAN.exact:
        block = (codes - BASE) * scale[:, :, None] - minimum[:, :, None]
    else:  # saves an instruction for each weight, and rounds once more in fp32
        block = codes * scale[:, :, None] - (minimum + BASE * scale)[:, :, None]
    return block


@triton.jit
def _q4_k_fields(header, BASE: tl.constexpr):
    """Of a block's first four words: d and d_min [n, 1], and BASE + the factors of each [n, 8]."""
    even, odd = header.reshape(header.shape[0], 1, 2, 2).split()
    head, second = even.split()
    first, third = odd.split()
    d = head.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    d_min = (head >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return d, d_min, _six_bits(first, third, BASE), _six_bits(second, third >> 4, BASE)


@triton.jit
def six_bit_words(own, shared):
    """Q4_K's first four factors and its last four, a byte each."""
    return own & 0x3F3F3F3F, shared & 0x0F0F0F0F | own >> 2 & 0x30303030


@triton.jit
def _six_bits(own, shared, BASE: tl.constexpr):
    first, last = six_bit_words(own, shared)
    return byte_values(_interleave(first, last), BASE)


@triton.jit
def _high_bits(words):
    """Q6_K's upper two bits, in their place beside the `nibbles`."""
    return _interleave(_interleave(words << 4, words), _interleave(words << 2, words >> 2)) & 0x30303030


@triton.jit
def _q6_k(values, scales, rows, depth, PLAN: tl.constexpr):
    BASE: tl.constexpr = 128 * PLAN.ptx
    starts = rows * (PLAN.depth // 256 * 52)
    low = _load(values, tl.int32, starts, depth, 8, PLAN)
    high = _load(values, tl.int32, starts + PLAN.depth // 8, depth, 16, PLAN)
    factors = _load(values, tl.int32, starts + PLAN.depth // 16 * 3, depth, 64, PLAN)
    d = _load(scales, tl.float16, rows * (PLAN.depth // 256), depth, 256, PLAN).to(tl.float32)
    scale = scaled(byte_values(factors, 256 * BASE), d, 256 * BASE + 128, PLAN)
    return scaled(ordered_codes(nibbles(low) | _high_bits(high), BASE, 16, 16), scale[:, :, None], BASE + 32, PLAN)


@triton.constexpr_function
def nf4_level(code):
    return NF4[code]


@triton.jit
def _nf4(code, FIRST: tl.constexpr, COUNT: tl.constexpr):
    if COUNT == 2:
        value = tl.where(code & 1 != 0, nf4_level(FIRST + 1), nf4_level(FIRST))
    else:
        HALF: tl.constexpr = COUNT // 2
        value = tl.where(code & HALF != 0, _nf4(code, FIRST + HALF, HALF), _nf4(code, FIRST, HALF))
    return value


@triton.constexpr_function
def _nf4_ptx():
    """A shuffle looks the code up: each lane holds the level of its number's low four bits. ptxas finds that once."""
    choices = [
        f"setp.eq.u32 own, lane, {code}; selp.b32 level, {bits}, level, own;" for code, bits in enumerate(_NF4_BITS)
    ]
    start = "{ .reg .b32 lane, level; .reg .pred own; mov.u32 lane, %laneid; and.b32 lane, lane, 15; mov.b32 level, 0;"
    return start + "".join(choices) + "shfl.sync.idx.b32 $0, level, $1, 31, -1; }"


@triton.jit
def _code_value(words, INDEX: tl.constexpr, PLAN: tl.constexpr):
    shifted = words >> 4 * (INDEX if PLAN.format == "NF4" else INDEX // 2 + INDEX % 2 * 4)
    code = shifted & 15
    if PLAN.format == "NF4" and PLAN.ptx:
        value = tl.inline_asm_elementwise(_nf4_ptx(), "=r,r", [shifted], tl.float32, True, 1)
    elif PLAN.format == "NF4":
        value = _nf4(code, 0, 16)
    elif PLAN.format == "INT4":
        value = (code | 0x4B000000).to(tl.float32, bitcast=True) - 8388616.0
    else:  # the same bits in fp16's fields are 2^14 times smaller
        value = ((code & 8) << 12 | (code & 7) << 9).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 16384
    return value


@triton.constexpr_function
def _pair_ptx(format, index):
    """Moves two codes that lie 16 bits apart into the fields of two bf16 numbers, and corrects those exactly."""
    if format == "INT4":  # 128 + code, less 136
        moves = f"shr.u32 p, $1, {4 * index}; lop3.b32 p, p, 0x000F000F, 0x43004300, 0xEA;"
        factor, term = 0x3F803F80, 0xC308C308
    else:  # the product copies a code to bits 6 and 12, for its size and its sign. That is 2^126 times too small.
        moves = f"shr.u32 p, $1, {index // 2 * 8}; and.b32 p, p, {0x000F000F << index % 2 * 4};"
        moves += f"mul.lo.u32 p, p, {0x1040 >> index % 2 * 4}; and.b32 p, p, 0x81C081C0;"
        factor, term = 0x7E807E80, 0x80008000
    corrects = f"mov.b32 a, {factor}; mov.b32 b, {term}; fma.rn.bf16x2 $0, p, a, b;"
    return "{ .reg .b32 p, a, b; " + moves + corrects + " }"


@triton.jit
def split_pair(pair, DTYPE: tl.constexpr):
    """A word's two 16-bit values. In PTX, so that ptxas sees that joining them again gives the word."""
    low = tl.inline_asm_elementwise("{ .reg .b16 other; mov.b32 {$0, other}, $1; }", "=h,r", [pair], tl.int16, True, 1)
    high = tl.inline_asm_elementwise("{ .reg .b16 other; mov.b32 {other, $0}, $1; }", "=h,r", [pair], tl.int16, True, 1)
    return low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True)


@triton.jit
def _pair(words, INDEX: tl.constexpr, PLAN: tl.constexpr):
    if PLAN.bf16x2:
        PTX: tl.constexpr = _pair_ptx(PLAN.format, INDEX)
        pair = split_pair(tl.inline_asm_elementwise(PTX, "=r,r", [words], tl.int32, True, 1), tl.bfloat16)
    else:
        pair = _code_value(words, 2 * INDEX, PLAN), _code_value(words, 2 * INDEX + 1, PLAN)
    return pair


@triton.jit
def in_order(p, CHUNK: tl.constexpr):
    """[n, 8w], of the four pairs of values in words [n, w]."""
    even = tl.join(tl.join(p[0][0], p[2][0]), tl.join(p[1][0], p[3][0]))
    odd = tl.join(tl.join(p[0][1], p[2][1]), tl.join(p[1][1], p[3][1]))
    values = tl.join(even, odd).reshape(even.shape[0], 8 * even.shape[1] // CHUNK, 4, CHUNK // 8, 2)
    return values.permute(0, 1, 3, 2, 4).reshape(even.shape[0], 8 * even.shape[1])


@triton.jit
def four_bit_values(words, CHUNK: tl.constexpr, PLAN: tl.constexpr):
    return in_order([_pair(words, index, PLAN) for index in (0, 1, 2, 3)], CHUNK)


@triton.jit
def times_scale(values, scale, PLAN: tl.constexpr):
    """Where both factors are exact in bf16, their product in bf16 is that in fp32, rounded."""
    if PLAN.bf16x2:
        PTX: tl.constexpr = "{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }"
        product = tl.inline_asm_elementwise(PTX, "=r,r,r", [values, scale.to(tl.bfloat16)], tl.bfloat16, True, 2)
    else:
        product = values * scale.to(tl.float32)
    return product


@triton.jit
def scales_in_words(words, PLAN: tl.constexpr):
    """The scales of 4-bit blocks that these words hold, in order."""
    if PLAN.format == "MXFP4":  # 2^(byte - 127), whose least value is subnormal
        exponent = split_words(words, 4) & 255
        scale = tl.maximum(exponent << 7, 1 << 6).to(tl.int16).to(tl.bfloat16, bitcast=True)
    elif PLAN.format == "NVFP4":  # the same bits in fp16's fields are 256 times smaller, and never NaN
        scale = ((split_words(words, 4) & 127) << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif PLAN.short_scales:
        scale = split_words(words, 2).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        scale = words.to(tl.float32, bitcast=True)
    return scale


@triton.jit
def matrix_scale(scales, rows, PLAN: tl.constexpr):
    """NVFP4's, which ends each row."""
    WORDS: tl.constexpr = PLAN.scale_row_bytes // 4
    return tl.load(scales.to(tl.pointer_type(tl.float32)) + rows * WORDS + (WORDS - 1))


@triton.jit
def _nvfp4(values, scales, rows, depth, PLAN: tl.constexpr):
    codes = four_bit_values(_load(values, tl.int32, rows * (PLAN.depth // 8), depth, 8, PLAN), PLAN.chunk, PLAN)
    codes = codes.reshape(PLAN.n, PLAN.k // 16, 16)
    scale = scales_in_words(_load_scale_words(scales, rows, depth, PLAN), PLAN)
    if PLAN.exact:
        block = codes.to(tl.float32) * (scale * matrix_scale(scales, rows, PLAN))[:, :, None]
    else:
        block = times_scale(codes, scale[:, :, None], PLAN)
    return block


@triton.jit
def _four_bit(values, scales, rows, depth, PLAN: tl.constexpr):
    codes = four_bit_values(_load(values, tl.int32, rows * (PLAN.depth // 8), depth, 8, PLAN), PLAN.chunk, PLAN)
    COUNT: tl.constexpr = PLAN.depth // PLAN.block_columns
    TYPE: tl.constexpr = tl.bfloat16 if PLAN.short_scales else tl.float32
    if PLAN.short_scales and PLAN.block_columns == 32 and PLAN.scale_row_bytes % 4 == 0:
        scale = scales_in_words(_load_scale_words(scales, rows, depth, PLAN), PLAN)
    elif PLAN.run == PLAN.block_columns:
        scale = _load(scales, TYPE, rows * COUNT, depth, PLAN.run, PLAN)
    else:
        column = (depth + PLAN.run * tl.arange(0, PLAN.k // PLAN.run)[None, :]) // PLAN.block_columns
        scale = tl.load(scales.to(tl.pointer_type(TYPE)) + rows * COUNT + tl.minimum(column, COUNT - 1))
    return times_scale(codes.reshape(PLAN.n, PLAN.k // PLAN.run, PLAN.run), scale[:, :, None], PLAN)


@triton.jit
def _load_scale_words(scales, rows, depth, PLAN: tl.constexpr):
    """Narrow scales, as whole words: the compiler prefetches nothing smaller."""
    WEIGHTS: tl.constexpr = 128 if PLAN.format == "MXFP4" else 64
    WORDS: tl.constexpr = PLAN.scale_row_bytes // 4
    column = depth // PLAN.k * (PLAN.k // WEIGHTS) + tl.arange(0, PLAN.k // WEIGHTS)[None, :]
    addresses = scales.to(tl.pointer_type(tl.int32)) + rows * WORDS + column
    return tl.load(addresses) if PLAN.depth % PLAN.k == 0 else tl.load(addresses, column < WORDS, other=0)


@triton.jit
def split_words(words, PARTS: tl.constexpr):
    """[n, w] -> [n, PARTS · w], with each part in the low bits."""
    if PARTS == 4:
        words = _interleave(words, words >> 16)
    return _interleave(words, words >> 32 // PARTS)
