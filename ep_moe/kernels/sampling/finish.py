"""One program for each row: take the first proposal that top-p keeps, or else sample from its candidate chunks."""

import triton
import triton.language as tl

from ep_moe.kernels.common.pdl import pdl_wait
from ep_moe.kernels.sampling.candidate_chunks import weigh_from
from ep_moe.kernels.sampling.draws import draw, pick
from ep_moe.kernels.sampling.propose import SUM_ERROR, first_of
from ep_moe.kernels.sampling.tokens import (
    INF,
    NO_KEY,
    Row,
    load_chunks,
    load_maxima,
    min_p_floor,
    score_of,
    token_of,
    weight_of,
)
from ep_moe.kernels.sampling.top_k import select


@triton.jit
def _argmax(row, maxima, PLAN: tl.constexpr):
    chunk = tl.min(tl.where(maxima == row.top, tl.arange(0, PLAN.chunks), PLAN.chunks))
    return tl.max(tl.max(load_chunks(row, chunk + tl.arange(0, 1), PLAN)[1], 1))


@triton.jit
def _draw_from_ranked(row, ranked, k, p, least, stream, PLAN: tl.constexpr):
    """`ranked` points at the k best keys in order. `least` is min-p's floor."""
    rank = tl.arange(0, PLAN.shortlist)
    keys = tl.load(ranked + rank, rank < k, other=0)
    weights = tl.where(rank < k, weight_of(row, score_of(keys), PLAN), 0.0)
    kept = (tl.cumsum(weights) - weights <= p * tl.sum(weights)) & (keys >= least)
    return tl.load(ranked + pick(tl.where(kept, weights, 0.0), stream))


@triton.jit
def _draw_by_rejection(row, scratch, maxima, key, masses, floor, limit, least, stream, PLAN: tl.constexpr):
    """Draw until there is a key. A rejected token becomes the floor, which halves the mass on average."""
    attempt = tl.full((), PLAN.proposals, tl.int32)
    while key == NO_KEY:
        key = tl.max(draw(row, masses, tl.sum(masses), floor, stream, attempt, 1, PLAN))
        attempt += 1
        if (key < least) | (limit < INF):
            floor = tl.maximum(key + 1, least)
            masses = weigh_from(row, scratch, maxima, floor, PLAN)
            key = tl.where((key >= least) & (tl.sum(masses) <= limit), key, NO_KEY)
    return key


@triton.jit
def _draw_from_candidates(row, scratch, maxima, k, proposal, limit, PLAN: tl.constexpr):
    """`proposal` is too close to the limit to decide in fp32, or else the best rejected one, or else NO_KEY."""
    p, stream = tl.load(scratch.p + row.number).to(tl.float64), tl.load(scratch.stream + row.number)
    least = min_p_floor(row, scratch, PLAN)
    key, floor = tl.full((), NO_KEY, tl.int64), tl.maximum(proposal + 1, least)
    if k == 1:
        key = _argmax(row, maxima, PLAN)
    elif k > 1:
        ranked, skipped, k = select(row, scratch, maxima, k, PLAN)
        if skipped == 0:
            key = _draw_from_ranked(row, ranked, k, p, least, stream, PLAN)
        else:
            floor = tl.load(ranked + (k - 1 - skipped))
    if key == NO_KEY:
        masses = weigh_from(row, scratch, maxima, floor, PLAN)
        if k > 0:
            limit = p * tl.sum(masses)
        key = tl.where(tl.sum(masses) <= limit, proposal, NO_KEY)
        key = _draw_by_rejection(row, scratch, maxima, key, masses, floor, limit, least, stream, PLAN)
    return key


@triton.jit
def _logprob(scratch, number, vocab, key, PLAN: tl.constexpr):
    chunk = tl.arange(0, PLAN.chunks)
    maxima = load_maxima(scratch, number, vocab, PLAN)
    masses = tl.load(scratch.plain_masses + number * PLAN.chunks + chunk, chunk * PLAN.width < vocab, other=0.0)
    top = tl.max(maxima)
    return score_of(key) - top - tl.log(tl.sum(masses * tl.exp(maxima - top)))


@triton.jit(do_not_specialize_on_alignment=["bad_rows"])
def finish_kernel(scores, row_stride, stride, vocab, scratch, ids, logprobs, bad_rows, PLAN: tl.constexpr):
    pdl_wait(PLAN.pdl)
    number = tl.program_id(0).to(tl.int64)
    TILES: tl.constexpr = PLAN.chunks // PLAN.propose_tile
    tile, attempt = tl.arange(0, TILES)[:, None], tl.arange(0, PLAN.proposals)
    proposals = tl.load(scratch.proposals + number * PLAN.proposals + attempt)
    limit, k = tl.load(scratch.limit + number), tl.load(scratch.k + number)
    before = scratch.before + (number * TILES + tile) * PLAN.proposals + attempt[None, :]
    before = tl.sum(tl.load(before, tile * (PLAN.propose_tile * PLAN.width) < vocab, other=0.0).to(tl.float64), 0)
    before = tl.where(limit < INF, before, 0.0)  # else nothing was weighed
    key = first_of(tl.where(before - SUM_ERROR * before <= limit, proposals, NO_KEY))
    certain = tl.max(((proposals == key) & (before + SUM_ERROR * before <= limit)).to(tl.int32))

    if (key == NO_KEY) | (certain == 0):
        maxima = load_maxima(scratch, number, vocab, PLAN)
        row = Row(number, scores + number * row_stride, stride, vocab, tl.max(maxima), tl.load(scratch.scale + number))
        if (k >= 0) & (row.top > PLAN.nothing) & (row.top < INF):
            key = _draw_from_candidates(
                row, scratch, maxima, k, tl.where(key == NO_KEY, tl.max(proposals), key), limit, PLAN
            )

    tl.store(ids + number, tl.where(key == NO_KEY, 0, token_of(key)))
    if bad_rows is not None:
        tl.store(bad_rows + number, key == NO_KEY)
    if logprobs is not None:
        tl.store(logprobs + number, tl.where(key == NO_KEY, float("nan"), _logprob(scratch, number, vocab, key, PLAN)))
