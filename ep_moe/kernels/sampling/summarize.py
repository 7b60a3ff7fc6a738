"""The one pass that every row needs: scores [B, V] -> each chunk's maximum and mass [B, chunks].

A row is spread over many programs. Its first also puts the row's settings in the form that the later kernels read.
"""

import triton
import triton.language as tl

from ep_moe.kernels.common.pdl import pdl_launch_dependents
from ep_moe.kernels.sampling.draws import stream_of
from ep_moe.kernels.sampling.tokens import INF, LOG2_E, load_scores


@triton.jit
def _setting(values, number, default):
    if values is None:
        return default
    else:
        return tl.load(values + number)


@triton.jit(do_not_specialize_on_alignment=["top_k", "top_p", "temperature", "min_p", "seeds", "positions"])
def summarize_kernel(
    scores, row_stride, stride, vocab, scratch, top_k, top_p, temperature, min_p, seeds, positions, PLAN: tl.constexpr
):
    pdl_launch_dependents(PLAN.pdl)
    tiles = tl.cdiv(vocab, PLAN.summarize_tile * PLAN.width)
    number, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    chunk = tile * PLAN.summarize_tile + tl.arange(0, PLAN.summarize_tile)
    token = chunk[:, None] * PLAN.width + tl.arange(0, PLAN.width)[None, :]
    score = load_scores(scores + number * row_stride, stride, vocab, token, PLAN)
    # Loaded beside the scores, so that the two waits for memory are one.
    k, p, seed = tl.load(top_k + number), tl.load(top_p + number), tl.load(seeds + number)
    temp = _setting(temperature, number, tl.full((), 1.0, tl.float32))
    ratio = _setting(min_p, number, tl.full((), 0.0, tl.float32))
    position = _setting(positions, number, tl.full((), 0, tl.int64))
    divisor = tl.minimum(tl.maximum(temp, 1e-30), 1e30)  # keeps 0 · inf out of the exponent
    scale = LOG2_E / divisor

    score = tl.where(score >= PLAN.nothing, score, INF)  # NaN and negative probabilities
    maxima = tl.max(score, 1)
    place = number * PLAN.chunks + chunk
    tl.store(scratch.maxima + place, maxima)
    if PLAN.logits:
        below = score - tl.where(maxima > -INF, maxima, 0.0)[:, None]
        tl.store(scratch.plain_masses + place, tl.sum(tl.exp2(below * LOG2_E), 1))
        score = tl.exp2(below * scale)
    tl.store(scratch.masses + place, tl.sum(score.to(tl.float64), 1))

    if tile == 0:
        k = tl.where((p <= 0) | (temp == 0), 1, tl.where((k > 0) & (k < vocab), k, 0))
        allowed = (p == p) & (temp >= 0) & (temp < INF) & (ratio >= 0) & (ratio <= 1)
        tl.store(scratch.k + number, tl.where(allowed, k, -1))
        tl.store(scratch.p + number, tl.where(p < 1, p, INF))
        tl.store(scratch.scale + number, scale)
        tl.store(scratch.reach + number, tl.where(ratio > 0, -divisor * tl.log(tl.where(ratio > 0, ratio, 1.0)), INF))
        tl.store(scratch.stream + number, stream_of(seed, position))
