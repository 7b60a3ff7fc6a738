"""Decodes a block [PLAN.n, PLAN.k] of a packed weight to fp32, inside a kernel. repack.py gives the layout.

Between the loads and the product stand only constants, elementwise operations and views. The compiler can then read
the packed words straight into the layout of a tensor-core operand, and no decoded weight passes through memory.
A range or a run-time scalar in that chain would undo this, which is why shifts are spelled out and joined.
"""

import math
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


def decoding_plan(tiles: Tiles, weight: QuantizedWeight, like: Tensor, **constants: object) -> Any:
    """The `PLAN` of a kernel that decodes `weight` for the dtype and the device of `like`."""
    depth, block_columns = weight.shape[-1], weight.block_size[1]
    return make_plan(
        tiles, format=weight.format, depth=depth, chunk=chunk_size(depth), scale_row_bytes=weight.scales.shape[-1],
        block_columns=block_columns, run=math.gcd(block_columns, tiles.k),  # columns under one scale
        has_fp8=gpu_of(like.device).mma == "wgmma",  # all other cards decode FP8 by bits
        ptx=like.itemsize == 2 and torch.version.hip is None and not triton.knobs.runtime.interpret, **constants,
    )  # fmt: skip


@triton.jit
def load_weights(values, scales, rows, scale_rows, depth, PLAN: tl.constexpr):
    """`rows` and `scale_rows` [n, 1] count over all experts. Columns past the end read as zeros."""
    if PLAN.format == "FP8":
        block = _fp8(values, scales, rows, scale_rows, depth, PLAN)
    elif PLAN.format == "Q8_0":
        block = _q8_0(values, scales, rows, depth, PLAN)
    elif PLAN.format == "Q4_K":
        block = _q4_k(values, scales, rows, depth, PLAN)
    elif PLAN.format == "Q6_K":
        block = _q6_k(values, scales, rows, depth, PLAN)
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
def _bytes(words, BASE: tl.constexpr):
    """[n, w] -> [n, 4w]."""
    even = tl.join(_byte(words, 0, BASE), _byte(words, 2, BASE))
    odd = tl.join(_byte(words, 1, BASE), _byte(words, 3, BASE))
    return tl.join(even, odd).reshape(words.shape[0], 4 * words.shape[1])


@triton.jit
def _interleave(first, second):
    return tl.join(first, second).reshape(first.shape[0], 2 * first.shape[1])


@triton.jit
def _nibbles(words):
    return _interleave(words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F)


@triton.jit
def _codes(words, BASE: tl.constexpr, TURNS: tl.constexpr, GROUP: tl.constexpr):
    """BASE + the codes in these words, put back in order: [n, groups, GROUP]."""
    codes = _bytes(words, BASE).reshape(words.shape[0], words.shape[1] // (2 * TURNS), 4, TURNS, 2)
    return codes.permute(0, 1, 3, 2, 4).reshape(words.shape[0], 4 * words.shape[1] // GROUP, GROUP)


@triton.jit
def _scaled(codes, scale, ZERO: tl.constexpr, PLAN: tl.constexpr):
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
    return _scaled(_codes(words, BASE, 4, 32), d[:, :, None], BASE + 128, PLAN)


@triton.jit
def _q4_k(values, scales, rows, depth, PLAN: tl.constexpr):
    BASE: tl.constexpr = 128 * PLAN.ptx
    words = _load(values, tl.int32, rows * (PLAN.depth // 8), depth, 8, PLAN)
    even, odd = _load(scales, tl.int32, rows * (PLAN.depth // 64), depth, 64, PLAN).reshape(PLAN.n, 1, 2, 2).split()
    head, second = even.split()
    first, third = odd.split()
    d = head.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    d_min = (head >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    scale = _scaled(_six_bits(first, third, BASE), d, BASE, PLAN)
    minimum = _scaled(_six_bits(second, third >> 4, BASE), d_min, BASE, PLAN) + BASE * scale
    return _codes(_nibbles(words), BASE, 16, 32) * scale[:, :, None] - minimum[:, :, None]


@triton.jit
def _six_bits(own, shared, BASE: tl.constexpr):
    return _bytes(_interleave(own & 0x3F3F3F3F, shared & 0x0F0F0F0F | own >> 2 & 0x30303030), BASE)


@triton.jit
def _q6_k(values, scales, rows, depth, PLAN: tl.constexpr):
    BASE: tl.constexpr = 128 * PLAN.ptx
    starts = rows * (PLAN.depth // 256 * 52)
    low = _load(values, tl.int32, starts, depth, 8, PLAN)
    high = _load(values, tl.int32, starts + PLAN.depth // 8, depth, 16, PLAN)
    factors = _load(values, tl.int32, starts + PLAN.depth // 16 * 3, depth, 64, PLAN)
    d = _load(scales, tl.float16, rows * (PLAN.depth // 256), depth, 256, PLAN).to(tl.float32)
    high = _interleave(_interleave(high << 4, high), _interleave(high << 2, high >> 2)) & 0x30303030
    scale = _scaled(_bytes(factors, 256 * BASE), d, 256 * BASE + 128, PLAN)
    return _scaled(_codes(_nibbles(low) | high, BASE, 16, 16), scale[:, :, None], BASE + 32, PLAN)


@triton.constexpr_function
def _nf4_level(code):
    return NF4[code]


@triton.jit
def _nf4(code, FIRST: tl.constexpr, COUNT: tl.constexpr):
    if COUNT == 2:
        value = tl.where(code & 1 != 0, _nf4_level(FIRST + 1), _nf4_level(FIRST))
    else:
        HALF: tl.constexpr = COUNT // 2
        value = tl.where(code & HALF != 0, _nf4(code, FIRST + HALF, HALF), _nf4(code, FIRST, HALF))
    return value


@triton.jit
def _code_value(words, INDEX: tl.constexpr, PLAN: tl.constexpr):
    code = words >> 4 * (INDEX if PLAN.format == "NF4" else INDEX // 2 + INDEX % 2 * 4) & 15
    if PLAN.format == "NF4":
        value = _nf4(code, 0, 16)
    elif PLAN.format == "INT4":
        value = (code | 0x4B000000).to(tl.float32, bitcast=True) - 8388616.0
    else:  # the same bits in fp16's fields are 2^14 times smaller
        value = ((code & 8) << 12 | (code & 7) << 9).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 16384
    return value


@triton.jit
def _four_bit(values, scales, rows, depth, PLAN: tl.constexpr):
    words = _load(values, tl.int32, rows * (PLAN.depth // 8), depth, 8, PLAN)
    v = [_code_value(words, index, PLAN) for index in (0, 1, 2, 3, 4, 5, 6, 7)]
    even = tl.join(tl.join(v[0], v[4]), tl.join(v[2], v[6]))
    odd = tl.join(tl.join(v[1], v[5]), tl.join(v[3], v[7]))
    codes = tl.join(even, odd).reshape(PLAN.n, PLAN.k // PLAN.chunk, 4, PLAN.chunk // 8, 2).permute(0, 1, 3, 2, 4)
    COUNT: tl.constexpr = PLAN.depth // PLAN.block_columns
    column = tl.minimum((depth + PLAN.run * tl.arange(0, PLAN.k // PLAN.run)[None, :]) // PLAN.block_columns, COUNT - 1)
    if PLAN.format == "MXFP4":
        exponent = tl.load(scales + rows * PLAN.scale_row_bytes + column).to(tl.int32)
        scale = tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        TYPE: tl.constexpr = tl.bfloat16 if PLAN.scale_row_bytes == 2 * COUNT else tl.float32
        scale = tl.load(scales.to(tl.pointer_type(TYPE)) + rows * COUNT + column).to(tl.float32)
    return codes.reshape(PLAN.n, PLAN.k // PLAN.run, PLAN.run) * scale[:, :, None]
