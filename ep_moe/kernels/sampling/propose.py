"""Top-p by rejection: draw from the whole row, and keep the token if the mass that ranks before it is at most p.

Several tokens are drawn at once, so that one more pass settles nearly every row. The programs of a row all draw the
same ones, and each sums its own tiles. Often the chunks' masses show that the first is kept, and nothing is read.
"""

import triton
import triton.language as tl

from ep_moe.kernels.common.pdl import pdl_launch_dependents, pdl_wait
from ep_moe.kernels.sampling.draws import draw
from ep_moe.kernels.sampling.tokens import (
    INF,
    NO_KEY,
    Row,
    fp32_weight_of,
    key_of,
    load_maxima,
    load_scores,
    lowest_key,
    min_p_floor,
    reaches,
    score_of,
    token_of,
    weight_of,
)

SUM_ERROR = tl.constexpr(1e-5)  # above the relative error of a tile's fp32 sum. Within it, the sum is redone in fp64.


@triton.jit
def first_of(keys):
    """The first that is not NO_KEY, or else NO_KEY."""
    index = tl.arange(0, keys.shape[0])
    return tl.max(tl.where(index == tl.min(tl.where(keys != NO_KEY, index, keys.shape[0])), keys, NO_KEY))


@triton.jit
def _weigh_before(row, scratch, keys, part, parts, PLAN: tl.constexpr):
    """One sum for each tile and key, so that no rounding depends on how the row is split."""
    TOKENS: tl.constexpr = PLAN.propose_tile * PLAN.width
    TILES: tl.constexpr = PLAN.chunks // PLAN.propose_tile
    before = scratch.before + row.number * TILES * PLAN.proposals + tl.arange(0, PLAN.proposals)
    own_tile = token_of(keys) // TOKENS
    for tile in range(part, tl.cdiv(row.vocab, TOKENS), parts):
        token = tile * TOKENS + tl.arange(0, TOKENS)[None, :]
        score = load_scores(row.scores, row.stride, row.vocab, token, PLAN)
        weights = fp32_weight_of(row, score, PLAN)
        if tl.min(tl.abs(own_tile - tile)) == 0:
            masses = tl.sum(tl.where(key_of(score, token) > keys[:, None], weights, 0.0), 1)
        else:
            # The pass is bound by arithmetic. In any other tile ties fall all one way, so scores alone decide.
            bar = score_of(tl.where(tile < own_tile, keys - (1 << 32), keys))
            masses = tl.sum((score > bar[:, None]).to(tl.float32) * weights, 1)
        tl.store(before + tile * PLAN.proposals, masses)


@triton.jit(do_not_specialize=["parts"])
def propose_kernel(scores, row_stride, stride, vocab, scratch, parts, PLAN: tl.constexpr):
    pdl_launch_dependents(PLAN.pdl)
    pdl_wait(PLAN.pdl)
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # the last rows are still in L2
    number, part = (program // parts).to(tl.int64), program % parts
    chunk, attempt = tl.arange(0, PLAN.chunks), tl.arange(0, PLAN.proposals)
    k, p = tl.load(scratch.k + number), tl.load(scratch.p + number)
    scale, stream = tl.load(scratch.scale + number), tl.load(scratch.stream + number)
    maxima = load_maxima(scratch, number, vocab, PLAN)
    masses = tl.load(scratch.masses + number * PLAN.chunks + chunk, chunk * PLAN.width < vocab, other=0.0)

    keys, limit = tl.full(attempt.shape, NO_KEY, tl.int64), p.to(tl.float64)
    if k == 0:
        row = Row(number, scores + number * row_stride, stride, vocab, tl.max(maxima), scale)
        if PLAN.logits:
            masses *= weight_of(row, maxima, PLAN)
        total = tl.sum(masses)
        if PLAN.logits:
            limit *= total
        least = tl.where((total > 0) & (total < INF), min_p_floor(row, scratch, PLAN), 2**63 - 1)  # or a bad row
        keys = draw(row, masses, total, lowest_key(PLAN), stream, tl.full((), 0, tl.int32), PLAN.proposals, PLAN)
        keys = tl.where(keys >= least, keys, NO_KEY)
        first = first_of(keys)
        # Whatever ranks before it lies in the chunks that reach it.
        most = tl.sum(tl.where(reaches(maxima, first, PLAN), masses, 0.0)) - weight_of(row, score_of(first), PLAN)
        if first != NO_KEY:
            if most + SUM_ERROR * total <= limit:
                limit = tl.full((), INF, tl.float64)  # so the first proposal stands
            else:
                _weigh_before(row, scratch, keys, part, parts, PLAN)
    if part == 0:
        tl.store(scratch.proposals + number * PLAN.proposals + attempt, keys)
        tl.store(scratch.limit + number, limit)
