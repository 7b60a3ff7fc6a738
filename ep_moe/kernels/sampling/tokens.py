"""Reading a row: each token's score, weight and key.

A key is an int64 with the score above the reversed id. Keys are distinct, and a higher key ranks first, so every
filter comes down to a floor: it keeps the tokens whose keys are at least that.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
NO_KEY = tl.constexpr(-(2**63))  # below every token
LAST_ID = tl.constexpr(2**31 - 1)


class Row(NamedTuple):
    number: Any  # int64
    scores: Any  # a pointer to the first
    stride: Any
    vocab: Any
    top: Any  # the highest score
    scale: Any  # log2(e) / temperature


@triton.jit
def _ordered(bits):
    """From a float's bits, an int32 that sorts as the float does. The two zeros become one."""
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def key_of(score, token):
    return (_ordered(score.to(tl.int32, bitcast=True)).to(tl.int64) << 32) | (LAST_ID - token)


@triton.jit
def score_of(key):
    order = (key >> 32).to(tl.int32)
    size = tl.abs(order).to(tl.float32, bitcast=True)
    return tl.where(order < 0, -size, size)


@triton.jit
def token_of(key):
    return ((key & LAST_ID) ^ LAST_ID).to(tl.int32)


@triton.jit
def lowest_key(PLAN: tl.constexpr):
    """The floor that drops only what cannot be drawn: a probability of 0, or a logit of -inf."""
    return key_of(tl.full((), PLAN.nothing, tl.float32), LAST_ID) + (1 << 32)


@triton.jit
def min_p_floor(row, scratch, PLAN: tl.constexpr):
    floor = lowest_key(PLAN)
    if PLAN.logits:
        floor = tl.maximum(floor, key_of(row.top - tl.load(scratch.reach + row.number), LAST_ID))
    return floor


@triton.jit
def fp32_weight_of(row, score, PLAN: tl.constexpr):
    if PLAN.logits:
        score = tl.exp2((score - row.top) * row.scale)
    return score


@triton.jit
def weight_of(row, score, PLAN: tl.constexpr):
    """In fp64, where the rounding of a sum stays far below the mass of the token that top-p cuts at."""
    return fp32_weight_of(row, score, PLAN).to(tl.float64)


@triton.jit
def load_maxima(scratch, number, vocab, PLAN: tl.constexpr):
    chunk = tl.arange(0, PLAN.chunks)
    return tl.load(scratch.maxima + number * PLAN.chunks + chunk, chunk * PLAN.width < vocab, other=PLAN.nothing)


@triton.jit
def reaches(maxima, floor, PLAN: tl.constexpr):
    """Which chunks may hold a token at or above `floor`."""
    return key_of(maxima, tl.arange(0, PLAN.chunks) * PLAN.width) >= floor


@triton.jit
def load_scores(scores, stride, vocab, token, PLAN: tl.constexpr):
    return tl.load(scores + token.to(tl.int64) * stride, token < vocab, other=PLAN.nothing).to(tl.float32)


@triton.jit
def load_chunks(row, chunk, PLAN: tl.constexpr):
    """Scores and keys [chunks, width]."""
    token = chunk[:, None] * PLAN.width + tl.arange(0, PLAN.width)[None, :]
    score = load_scores(row.scores, row.stride, row.vocab, token, PLAN)
    return score, key_of(score, token)
