"""Turns 4-bit codes into pairs of 16-bit numbers, a pair to a word, for Hopper's kernels.

The integer pipe, which runs `prmt`, is what limits them, so work that another pipe can do goes there.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ep_moe.kernels.quant import unpack


@gluon.jit
def prmt(first, second, selector):
    """Four of the eight bytes, chosen by the selector's low four nibbles."""
    operands = [gl.to_tensor(operand) for operand in (first, second, selector)]
    return gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, gl.int32, True, 1)


@gluon.jit
def upper_half(words):
    """words >> 16, as a dot product."""
    return gl.inline_asm_elementwise("dp2a.lo.u32.u32 $0, $1, 0x100, 0;", "=r,r", [words], gl.int32, True, 1)


@gluon.jit
def top_byte(words):
    """words >> 24, likewise."""
    return gl.inline_asm_elementwise("dp4a.u32.u32 $0, $1, 0x1000000, 0;", "=r,r", [words], gl.int32, True, 1)


@gluon.jit
def fp16_at(words, HALF: gl.constexpr):
    """One half of each word, in fp32. The bits of a whole number below 1024 mean 2^-24 times that number."""
    PTX: gl.constexpr = "{ .reg .b16 h0, h1; mov.b32 {h0, h1}, $1; cvt.f32.f16 $0, h" + ("1; }" if HALF else "0; }")
    return gl.inline_asm_elementwise(PTX, "=r,r", [words], gl.float32, True, 1)


@gluon.jit
def selectors(words):
    """For `look_up`: the codes' low three bits, and which of two results each code's top bit picks."""
    SIDE: gl.constexpr = "lop3.b32 $0, $1, 0x44444444, 0x32103210, 0xEA;"  # a & b | c
    return words & 0x77777777, gl.inline_asm_elementwise(SIDE, "=r,r", [words >> 1], gl.int32, True, 1)


@gluon.jit
def look_up(lows, highs, low_bits, side):
    """Two pairs for a word's first four codes. Four words hold the low bytes of 16 numbers, and four the high."""
    low = prmt(prmt(lows[0], lows[1], low_bits), prmt(lows[2], lows[3], low_bits), side)
    high = prmt(prmt(highs[0], highs[1], low_bits), prmt(highs[2], highs[3], low_bits), side)
    return prmt(low, high, 0x5140), prmt(low, high, 0x7362)


@gluon.jit
def _nf4_pair(absmax, FIRST: gl.constexpr, DTYPE: gl.constexpr):
    PTX: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if gl.bfloat16 == DTYPE else "cvt.rn.f16x2.f32 $0, $2, $1;"
    both = [absmax * unpack.nf4_level(FIRST), absmax * unpack.nf4_level(FIRST + 1)]
    return gl.inline_asm_elementwise(PTX, "=r,r,r", both, gl.int32, True, 1)


@gluon.jit
def nf4_pairs(words, absmax, DTYPE: gl.constexpr):
    """A block of 64 in each row, as `as_numbers` takes it.

    It has only 16 values. They are rounded once, and their low and high bytes are then looked up in fours.
    """
    fours = [(_nf4_pair(absmax, first, DTYPE), _nf4_pair(absmax, first + 2, DTYPE)) for first in (0, 4, 8, 12)]
    lows = [prmt(four[0], four[1], 0x6420) for four in fours]
    highs = [prmt(four[0], four[1], 0x7531) for four in fours]
    low_bits, side = selectors(words)
    pairs = look_up(lows, highs, low_bits, side) + look_up(lows, highs, upper_half(low_bits), upper_half(side))
    return unpack.in_order([(pair, pair) for pair in pairs], 64)


@gluon.jit
def as_numbers(doubled, DTYPE: gl.constexpr):
    """Each pair stands in both of its columns, which must be neighbours among a thread's registers.

    Unlike `split_pair`, this leaves ptxas no moves to make.
    """
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [doubled], gl.int16, True, 2).to(DTYPE, bitcast=True)
