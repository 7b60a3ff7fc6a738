"""A Gated DeltaNet layer's prefill of packed requests: projected [T, ·] -> out [T, N·V]. layout.py has the shapes.

Four launches: the convolution, the chunks, KDA's scan, and the output norm. The chunks are those of kda/chunks.py, but
with one decay for a whole head, P[i, j] comes out of the sums over the key channels. So the scores and overlaps take
one product each. P's exponent is a difference of running sums of g. As g has no bound, those sums are taken in fp64.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.kernels.attention.gdn import reference
from ep_moe.kernels.attention.gdn.layout import Mixer, columns_of, sizes_of
from ep_moe.kernels.attention.kda.chunks import empty_chunks, finite_decay, scan_chunks, solver_of
from ep_moe.kernels.attention.kda.features import activate, gated_norm, log_decay
from ep_moe.kernels.attention.kda.packing import Requests, count_chunks, find_chunk, find_slot
from ep_moe.kernels.attention.kda.prefill import convolve_rows
from ep_moe.kernels.attention.kda.stepwise import load_wide
from ep_moe.kernels.common.runtime import launch, use_kernel

_ROWS = 16  # of the convolution's tile


def gdn_prefill(
    out: Tensor, recurrent: Tensor, history: Tensor, projected: Tensor, mixer: Mixer, requests: Requests, starts: Tensor
) -> None:
    """Each request has at least one token. One whose `seq_len` counts no others starts from zeros."""
    if not use_kernel(out):
        reference.mix(out, recurrent, history, projected, mixer, requests, starts.tolist())
        return
    sizes, tokens, sequences = sizes_of(recurrent, mixer), len(out), len(requests.slots)
    _, heads, key_dim, value_dim = recurrent.shape
    # q and k are normalised, and so fit fp16, whose three more bits matter where their product nearly cancels.
    fine = torch.float16 if out.itemsize == 2 else out.dtype
    q, k = (out.new_empty(tokens, mixer.key_heads, key_dim, dtype=fine) for _ in range(2))
    v = out.new_empty(tokens, heads, value_dim)
    launch(
        _inputs_kernel, count_chunks(tokens, sequences, _ROWS) * mixer.key_heads, out,
        (q, k), v, history, projected, mixer.taps, starts, *requests, sequences, len(recurrent),
        **sizes, TAPS=mixer.taps.shape[2], ROWS=_ROWS,
    )  # fmt: skip
    chunks, levels = empty_chunks(v, key_dim, sequences)
    launch(
        _chunk_kernel, len(chunks.decay) * heads, out,
        *chunks, q, k, projected, mixer.a_log, mixer.dt_bias, starts, sequences, tokens, **sizes, LEVELS=levels,
    )  # fmt: skip
    scan_chunks(out, recurrent, recurrent, chunks, v, starts, 1, requests)
    rows = 4096 // sizes["VALUE_TILE"]
    launch(
        _norm_kernel, cdiv(tokens, rows) * heads, out, out, projected, mixer.norm, mixer.eps, tokens, **sizes, ROWS=rows
    )


@triton.jit(
    do_not_specialize=["sequences", "num_slots"], do_not_specialize_on_alignment=["starts", "slots", "seq_lens"]
)
def _inputs_kernel(
    qk, v, history, projected, taps, starts, slots, seq_lens, sequences, num_slots,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr, STRIDE: tl.constexpr, INTERLEAVED: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A program takes one key head and its value heads."""
    KEY_HEADS: tl.constexpr = HEADS // GROUP
    KEPT: tl.constexpr = 2 * KEY + VALUE  # a head's part of a row of the history
    key_head = tl.program_id(0) % KEY_HEADS
    request, start, length, first_row = find_chunk(starts, sequences, tl.program_id(0) // KEY_HEADS, ROWS)
    if first_row >= length:
        return
    slot, exists, continues = find_slot(slots, seq_lens, num_slots, request, length)
    tile, head = (start, first_row, length, exists, continues), key_head * GROUP
    row, keys, values = tl.arange(0, ROWS)[:, None], tl.arange(0, KEY_TILE)[None, :], tl.arange(0, VALUE_TILE)[None, :]
    token, inside = start + first_row + row, first_row + row < length
    history += (slot * ((TAPS - 1) * HEADS) + head) * KEPT
    columns = columns_of(head, HEADS, GROUP, KEY, VALUE, INTERLEAVED)
    channels = columns_of(head, HEADS, GROUP, KEY, VALUE, False)
    for part in tl.static_range(2):
        convolved = convolve_rows(
            projected, columns[part] + keys, history + part * KEY + keys, taps + (channels[part] + keys) * TAPS,
            keys < KEY, tile, STRIDE, HEADS * KEPT, TAPS, ROWS, GROUP, KEPT,
        )  # fmt: skip
        target = qk[part] + (token * KEY_HEADS + key_head) * KEY + keys
        tl.store(target, activate(convolved, part, KEY), inside & (keys < KEY))
    for member in tl.range(GROUP, num_stages=1):
        own = member * VALUE + values
        value = convolve_rows(
            projected, columns[2] + own, history + (member * KEPT + 2 * KEY) + values,
            taps + (channels[2] + own) * TAPS, values < VALUE, tile, STRIDE, HEADS * KEPT, TAPS, ROWS,
        )  # fmt: skip
        tl.store(v + (token * HEADS + head) * VALUE + own, activate(value, 2, VALUE), inside & (values < VALUE))


@triton.jit(do_not_specialize=["sequences", "tokens"], do_not_specialize_on_alignment=["starts"])
def _chunk_kernel(
    queries, keys, keys_at_end, scores, solver, decay, q, k, projected, a_log, dt_bias, starts, sequences, tokens,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr, STRIDE: tl.constexpr, INTERLEAVED: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = 1 << LEVELS
    KEYS: tl.constexpr = HEADS // GROUP * KEY
    head = tl.program_id(0) % HEADS
    _, start, length, first_row = find_chunk(starts, sequences, tl.program_id(0) // HEADS, ROWS)
    if first_row >= length:
        return
    row, column, first = tl.arange(0, ROWS), tl.arange(0, KEY_TILE), start + first_row
    i, j, inside = row[:, None], row[None, :], row < length - first_row
    read = first * KEYS + head // GROUP * KEY + (i * KEYS + column[None, :])
    exists = inside[:, None] & (column[None, :] < KEY)
    query, key = tl.load(q + read, exists, 0.0), tl.load(k + read, exists, 0.0)

    columns, lines = columns_of(head, HEADS, GROUP, KEY, VALUE, INTERLEAVED), projected + (first + row) * STRIDE
    strength = tl.where(inside, tl.sigmoid(load_wide(lines + columns[4], inside)), 0.0)
    biased = load_wide(lines + columns[5], inside) + tl.load(dt_bias + head).to(tl.float32)
    g = tl.where(inside, finite_decay(log_decay(biased, tl.load(a_log + head), 0.0, False)), 0.0).to(tl.float64)
    running, total = tl.cumsum(g, 0), tl.sum(g, 0)
    high = running.to(tl.float32)
    low = (running - high.to(tl.float64)).to(tl.float32)  # so that the C² differences need no fp64

    target = head.to(tl.int64) * tokens + first
    written, from_start = target * KEY_TILE + (i * KEY_TILE + column[None, :]), tl.exp(high)[:, None]
    tl.store(queries + written, query * from_start, inside[:, None])
    tl.store(keys + written, key * from_start, inside[:, None])
    tl.store(keys_at_end + written, key * tl.exp((total - running).to(tl.float32))[:, None], inside[:, None])
    tl.store(decay + tl.program_id(0).to(tl.int64) * KEY_TILE + column, tl.exp(total.to(tl.float32)))

    exponents = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    between, square = tl.exp(tl.where(j <= i, exponents, -float("inf"))), target * ROWS + (i * ROWS + j)
    tl.store(scores + square, tl.dot(query, key.T, input_precision="ieee") * between, inside[:, None])
    overlaps = tl.dot(key, key.T, input_precision="ieee") * between
    tl.store(solver + square, solver_of(overlaps, strength, q.dtype.element_ty, LEVELS), inside[:, None])


@triton.jit(do_not_specialize=["tokens"])
def _norm_kernel(
    out, projected, norm, eps, tokens,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr, STRIDE: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    head, column = tl.program_id(0) % HEADS, tl.arange(0, VALUE_TILE)[None, :]
    token = (tl.program_id(0) // HEADS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    here, inside = out + (token * HEADS + head) * VALUE + column, (token < tokens) & (column < VALUE)
    z = columns_of(head, HEADS, GROUP, KEY, VALUE, INTERLEAVED)[3]
    result, gate = load_wide(here, inside), load_wide(projected + token * STRIDE + z + column, inside)
    result = gated_norm(result, load_wide(norm + column, column < VALUE), gate, eps, VALUE)
    tl.store(here, result * gate, inside)  # the gate is SiLU
