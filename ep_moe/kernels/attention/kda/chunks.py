"""The chunked delta rule. `prepare_chunks` computes all that C tokens can without the state, for all chunks at once.

With P[i, j] the decay from after token j through token i, a vector over the key channels:
scores[i, j] = Σ q_i·k_j·P[i, j] for j ≤ i, overlaps[i, j] = β_i·Σ k_i·k_j·P[i, j] for j < i,
and solver = (I + overlaps)⁻¹·diag(β).

To be a matrix product, P must split into a factor for i and one for j, and around a fixed token one of them overflows.
So the chunk is halved again and again, and each pair is split at the cut between them. Both factors are then decays,
at most 1, and their exponents are sums of g without a subtraction. The same halving inverts the triangular matrix.

`scan_chunks` then carries the state S [key, value] through a sequence's chunks, and writes the outputs.
For each chunk: u = solver·(v - keys·S), out = queries·S + scores·u, and S ← decay·S + keys_at_endᵀ·u.
Everything is transposed. The state and u are then left operands, which stay in registers from product to product.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.kernels.attention.kda.packing import Requests, count_chunks, find_chunk, find_slot, span_of, tile_of
from ep_moe.kernels.common.runtime import gpu_of, launch

_LOG2_E = tl.constexpr(1.4426950408889634)
_TOTAL_DECAY = tl.constexpr(-200.0)  # its exp is 0 in fp32, and unlike -inf it can be multiplied by 0
_COLUMNS = 128  # key channels at a time


class Chunks(NamedTuple):
    queries: Tensor  # [N, T, key tile], decayed from the chunk's start
    keys: Tensor  # likewise
    keys_at_end: Tensor  # decayed to the chunk's end
    scores: Tensor  # [N, T, C]
    solver: Tensor  # [N, T, C]
    decay: Tensor  # [chunks, N, key tile], fp32, over the whole chunk


def empty_chunks(v: Tensor, key_dim: int, sequences: int) -> tuple[Chunks, int]:
    """Also return log2 of C."""
    levels = 6 if v.itemsize == 2 else 4  # exact fp32 products have no tensor cores to pay for long chunks
    (tokens, heads, _), rows, tile = v.shape, 2**levels, tile_of(key_dim)
    decay = v.new_empty(count_chunks(tokens, sequences, rows), heads, tile, dtype=torch.float32)
    return Chunks._make([*(v.new_empty(heads, tokens, size) for size in (tile, tile, tile, rows, rows)), decay]), levels


def prepare_chunks(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, starts: Tensor, shortest: int) -> Chunks:
    """The results have the dtype of v. Sequences of fewer than `shortest` tokens are left out."""
    (tokens, heads, width), sequences = q.shape, len(starts) - 1
    chunks, levels = empty_chunks(v, width, sequences)
    rows, (count, _, tile) = 2**levels, chunks.decay.shape
    # For values of a known range, fp16 has three bits more than bf16.
    spans = q.new_empty(levels + 2, rows, rows, dtype=torch.float16 if q.itemsize == 2 else torch.float32)
    launch(_spans_kernel, len(spans), q, spans, LEVELS=levels)
    launch(
        _chunk_kernel, count * heads, q, *chunks, q, k, g, beta, spans, starts, sequences, tokens, shortest,
        HEADS=heads, WIDTH=width, TILE=tile, COLUMNS=min(tile, _COLUMNS), LEVELS=levels,
    )  # fmt: skip
    return chunks


@triton.jit
def _product(a, b, addend=None):
    return tl.dot(a, b, addend, input_precision="ieee")


@triton.jit
def _add_where(mask, addend, total, STILL_ZERO: tl.constexpr):
    return tl.where(mask, addend, total) if STILL_ZERO else total + tl.where(mask, addend, 0.0)


@triton.jit
def _parted(i, j, level):
    """Whether i is in the later and j in the earlier block of a pair."""
    return j >> level == tl.where((i >> level) & 1 == 1, (i >> level) - 1, -1)


@triton.jit
def _spans_kernel(spans, LEVELS: tl.constexpr):
    """spans[level, i, j] is 1 if token j lies between row i and its cut. A table is cheaper than the comparisons.

    Blocks of 2^level tokens pair up: the later one decays from its start, and the earlier one to its end.
    The last two levels take the whole chunk as the earlier block, and as the later one.
    """
    level, row = tl.program_id(0), tl.arange(0, 1 << LEVELS)
    i, j = row[:, None], row[None, :]
    later = ((i >> level) & 1 == 1) | (level > LEVELS)
    between = ((i ^ j) >> level == 0) & ((j <= i) == later)
    tl.store(spans + (((level << LEVELS) + i) << LEVELS) + j, tl.where(between, 1.0, 0.0))


@triton.jit
def _decay_to_cut(spans, level, log2_decay):
    ROWS: tl.constexpr = log2_decay.shape[0]
    row = tl.arange(0, ROWS)
    return tl.exp2(_product(tl.load(spans + level * ROWS * ROWS + (row[:, None] * ROWS + row[None, :])), log2_decay))


@triton.jit
def finite_decay(log_decay):
    return tl.where(log_decay < _TOTAL_DECAY, _TOTAL_DECAY, log_decay)  # `maximum` would hide a NaN


@triton.jit
def _load_columns(operands, lines, column, inside, WIDTH: tl.constexpr):
    q, k, g = operands
    read, exists = lines + column[None, :], inside[:, None] & (column[None, :] < WIDTH)
    log_decay = tl.load(g + read, exists, 0.0).to(tl.float32)
    query, key = tl.load(q + read, exists, 0.0), tl.load(k + read, exists, 0.0)
    return query, key, finite_decay(log_decay)


@triton.jit
def _store_decayed(targets, decay, columns, spans, lines, column, inside, LEVELS: tl.constexpr):
    queries, keys, keys_at_end = targets
    query, key, log_decay = columns
    tl.store(decay + column, tl.exp(tl.sum(log_decay, 0)))
    written, log2_decay = lines + column[None, :], (log_decay * _LOG2_E).to(spans.dtype.element_ty)
    from_start = _decay_to_cut(spans, LEVELS + 1, log2_decay)
    tl.store(queries + written, query * from_start, inside[:, None])
    tl.store(keys + written, key * from_start, inside[:, None])
    tl.store(keys_at_end + written, key * _decay_to_cut(spans, LEVELS, log2_decay), inside[:, None])


@triton.jit(do_not_specialize=["sequences", "tokens", "shortest"], do_not_specialize_on_alignment=["starts"])
def _chunk_kernel(
    queries, keys, keys_at_end, scores_out, solver, decay, q, k, g, beta, spans, starts, sequences, tokens, shortest,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = 1 << LEVELS
    OPERAND: tl.constexpr = q.dtype.element_ty
    FINE: tl.constexpr = spans.dtype.element_ty
    chunk, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    _, start, length, first_row = find_chunk(starts, sequences, chunk, ROWS)
    if (first_row >= length) | (length < shortest):
        return
    row = tl.arange(0, ROWS)
    i, j, inside = row[:, None], row[None, :], row < length - first_row
    source, target = (start + first_row) * HEADS + head, head.to(tl.int64) * tokens + start + first_row
    decay += tl.program_id(0).to(tl.int64) * TILE

    operands, targets = (q, k, g), (queries, keys, keys_at_end)
    lines = source * WIDTH + i * (HEADS * WIDTH)
    scores, overlaps = tl.zeros((ROWS, ROWS), tl.float32), tl.zeros((ROWS, ROWS), tl.float32)
    for first in tl.range(0, TILE, COLUMNS, num_stages=1):
        column = first + tl.arange(0, COLUMNS)
        query, key, log_decay = _load_columns(operands, lines, column, inside, WIDTH)
        log2_decay = (log_decay * _LOG2_E).to(FINE)
        _store_decayed(targets, decay, (query, key, log_decay), spans, (target + i) * TILE, column, inside, LEVELS)
        scores = _add_where(i == j, _product(query, key.T), scores, TILE == COLUMNS)
        for level in tl.range(LEVELS, num_stages=3):
            factor = _decay_to_cut(spans, level, log2_decay).to(OPERAND)
            decayed, parted = key * factor, _parted(i, j, level)
            overlaps = _add_where(parted, _product(decayed, decayed.T), overlaps, TILE == COLUMNS)
            scores = _add_where(parted, _product(query * factor, decayed.T), scores, TILE == COLUMNS)
    square = target * ROWS + (i * ROWS + j)
    tl.store(scores_out + square, scores, inside[:, None])

    strength = tl.load(beta + source + row * HEADS, inside, 0.0).to(tl.float32)
    tl.store(solver + square, solver_of(overlaps, strength, FINE, LEVELS), inside[:, None])


@triton.jit
def solver_of(overlaps, strength, FINE: tl.constexpr, LEVELS: tl.constexpr):
    """`overlaps` still lack their factor β, and only their part below the diagonal is read."""
    row = tl.arange(0, 1 << LEVELS)
    i, j = row[:, None], row[None, :]
    overlaps *= -strength[:, None]
    inverse = tl.where(i == j, 1.0, tl.where(_parted(i, j, 0), overlaps, 0.0))
    for level in tl.range(1, LEVELS, num_stages=1):
        # The inverse of [[A, 0], [B, C]] has -C⁻¹·B·A⁻¹ in its corner.
        blocks, corners = inverse.to(FINE), tl.where(_parted(i, j, level), overlaps, 0.0).to(FINE)
        inverse = _product(_product(blocks, corners).to(FINE), blocks, inverse)
    return inverse * strength[None, :]


def scan_chunks(
    out: Tensor,
    final: Tensor,
    initial: Tensor | None,
    chunks: Chunks,
    v: Tensor,
    starts: Tensor,
    shortest: int,
    requests: Requests | None = None,
) -> None:
    """Without `requests`, sequence s has state s. `final` may be `initial`."""
    (tokens, heads, value_dim), key_tile = v.shape, chunks.keys.shape[2]
    values = min(tile_of(value_dim), 64 if v.itemsize == 2 else 16)
    # Three stages take 219 KiB of shared memory.
    stages = 3 if gpu_of(v.device).mma == "wgmma" and key_tile <= 128 and v.itemsize == 2 else 1
    launch(
        _scan_kernel, (len(starts) - 1) * heads * cdiv(value_dim, values), v,
        out, final, initial, *chunks, v, starts, *(requests or (None, None)), len(final), tokens, shortest,
        HEADS=heads, KEY=final.shape[2], KEY_TILE=key_tile, VALUE=value_dim, VALUES=values,
        ROWS=chunks.scores.shape[2], STAGES=stages,
    )  # fmt: skip


@triton.jit
def _load_rows(tensor, first, inside, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    offsets = tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return tl.load(tensor + first * WIDTH + offsets, inside, 0.0)


@triton.jit(
    do_not_specialize=["num_slots", "tokens", "shortest"],
    do_not_specialize_on_alignment=["starts", "slots", "seq_lens"],
)
def _scan_kernel(
    out, final, initial, queries, keys, keys_at_end, scores, solver, decay, v, starts, slots, seq_lens,
    num_slots, tokens, shortest,
    HEADS: tl.constexpr, KEY: tl.constexpr, KEY_TILE: tl.constexpr, VALUE: tl.constexpr, VALUES: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    OPERAND: tl.constexpr = v.dtype.element_ty
    PARTS: tl.constexpr = (VALUE + VALUES - 1) // VALUES
    sequence, head = tl.program_id(0) // (PARTS * HEADS), tl.program_id(0) // PARTS % HEADS
    start, length = span_of(starts, sequence)
    if length < shortest:
        return
    row, key = tl.arange(0, ROWS)[:, None], tl.arange(0, KEY_TILE)
    value = tl.program_id(0) % PARTS * VALUES + tl.arange(0, VALUES)
    slot, held = sequence.to(tl.int64), (key[None, :] < KEY) & (value[:, None] < VALUE)
    continued, filler = held, 0.0
    if slots is not None:
        slot, exists, continues = find_slot(slots, seq_lens, num_slots, sequence, length)
        held, continued, filler = held & exists, held & continues, tl.where(exists, 0.0, float("nan"))
    place = (slot * HEADS + head) * (KEY * VALUE) + (key[None, :] * VALUE + value[:, None])
    if initial is None:
        state = tl.zeros((VALUES, KEY_TILE), tl.float32)
    else:
        state = tl.load(initial + place, continued, 0.0) + filler

    decay += ((start // ROWS + sequence).to(tl.int64) * HEADS + head) * KEY_TILE
    for chunk in tl.range(tl.cdiv(length, ROWS), num_stages=STAGES):
        token, inside = (start + chunk * ROWS).to(tl.int64), row < length - chunk * ROWS
        first = head.to(tl.int64) * tokens + token
        lines = (token * HEADS + head) * VALUE + (row * (HEADS * VALUE) + value[None, :])
        in_use, before = inside & (value[None, :] < VALUE), state.to(OPERAND)

        recalled = tl.dot(before, _load_rows(keys, first, inside, ROWS, KEY_TILE).T, input_precision="ieee")
        # v has a product of its own, since only the operands of products are fetched ahead into shared memory.
        solve = _load_rows(solver, first, inside, ROWS, ROWS).T
        update = tl.dot(tl.load(v + lines, in_use, 0.0).T, solve, input_precision="ieee")
        update = tl.dot((-recalled).to(OPERAND), solve, update, input_precision="ieee").to(OPERAND)
        result = tl.dot(before, _load_rows(queries, first, inside, ROWS, KEY_TILE).T, input_precision="ieee")
        state *= tl.load(decay + tl.cast(chunk, tl.int64) * (HEADS * KEY_TILE) + key)[None, :]
        result = tl.dot(update, _load_rows(scores, first, inside, ROWS, ROWS).T, result, input_precision="ieee")
        state = tl.dot(update, _load_rows(keys_at_end, first, inside, ROWS, KEY_TILE), state, input_precision="ieee")
        tl.store(out + lines, result.to(OPERAND).T, in_use)
    tl.store(final + place, state, held)
