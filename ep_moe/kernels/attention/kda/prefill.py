"""A KDA layer's prefill of packed requests, between its projections. The operands are those of decode.py.

Four launches: the convolution with the norms and gates, the chunks, the scan, and the output norm. The program of a
request's first tokens is the only one that reads its convolution history, and so it also writes the new one.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.kernels.attention.kda import reference
from ep_moe.kernels.attention.kda.chunks import prepare_chunks, scan_chunks
from ep_moe.kernels.attention.kda.features import activate, gated_norm, log_decay, sizes_of
from ep_moe.kernels.attention.kda.packing import Requests, count_chunks, find_chunk, find_slot
from ep_moe.kernels.attention.kda.stepwise import load_wide
from ep_moe.kernels.common.ops import writes_into
from ep_moe.kernels.common.runtime import launch, use_kernel

_ROWS = 16


@writes_into("out", "recurrent", "history")
def kda_prefill(
    out: Tensor,
    recurrent: Tensor,
    history: Tensor,
    projections: Sequence[Tensor],
    weights: Sequence[Tensor],
    slots: Tensor,
    seq_lens: Tensor,
    starts: Tensor,
    lower_bound: float | None,
    eps: float,
) -> None:
    """Each request has at least one token. One whose `seq_len` counts no others starts from zeros."""
    requests = Requests(slots, seq_lens)
    if not use_kernel(out):
        reference.mix(out, recurrent, history, projections, weights, requests, starts.tolist(), lower_bound, eps)
        return
    sizes = sizes_of(recurrent, history, lower_bound)
    tokens, heads, width = len(out), sizes["HEADS"], sizes["WIDTH"]
    (*qkv, f, z, b), (*gate_weights, norm_weight) = projections, weights
    # q and k are normalised, and so fit fp16, whose three more bits matter where their product nearly cancels.
    fine = torch.float16 if out.itemsize == 2 else out.dtype
    q, k, v = (out.new_empty(tokens, heads, width, dtype=dtype) for dtype in (fine, fine, out.dtype))
    g, beta = recurrent.new_empty(tokens, heads, width), recurrent.new_empty(tokens, heads)
    launch(
        _inputs_kernel, count_chunks(tokens, len(slots), _ROWS) * heads, out,
        (q, k, v), g, beta, history, tuple(qkv), f, b, *gate_weights, starts, *requests, len(slots), len(recurrent),
        lower_bound or 0.0, **sizes, ROWS=_ROWS,
    )  # fmt: skip
    scan_chunks(out, recurrent, recurrent, prepare_chunks(q, k, v, g, beta, starts, 1), v, starts, 1, requests)
    rows = 4096 // sizes["TILE"]
    launch(
        _norm_kernel, cdiv(tokens * heads, rows), out, out, z, norm_weight, tokens * heads, eps,
        WIDTH=width, TILE=sizes["TILE"], ROWS=rows,
    )  # fmt: skip


@triton.jit
def _load_history(history, position, mask, STRIDE: tl.constexpr, TAPS: tl.constexpr):
    """The rows at negative positions, which precede the step, and zeros for the others."""
    return tl.load(history + (position + TAPS - 1) * STRIDE, mask & (position < 0), 0.0)


@triton.jit
def convolve_rows(
    source, column, history, taps, in_head, tile, SOURCE_STRIDE: tl.constexpr, STRIDE: tl.constexpr, TAPS: tl.constexpr,
    ROWS: tl.constexpr, COPIES: tl.constexpr = 1, SPACING: tl.constexpr = 0,
):  # fmt: skip
    """The convolution of a tile of a request's tokens. Its first tile also writes `COPIES` of the new history.

    `column` [1, channels] selects from the rows of `source`. `history` and `taps` have that shape too, and point at the
    oldest row and at the first tap.
    """
    start, first_row, length, exists, continues = tile
    row = tl.arange(0, ROWS)[:, None]
    here, position = (start + first_row) * SOURCE_STRIDE + (row * SOURCE_STRIDE + column), first_row + row
    weights = ()  # loaded first, or Triton gives the whole tile the thread layout of these narrow loads
    for tap in tl.static_range(TAPS):
        weights += (load_wide(taps + tap, in_head),)  # type: ignore[assignment]
    convolved = tl.zeros(here.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        inside = (position < length) & in_head & (position >= back)
        convolved += load_wide(source + here - back * SOURCE_STRIDE, inside) * weights[tap]
    if (first_row == 0) & exists:
        for tap in tl.static_range(TAPS - 1):
            convolved += (
                _load_history(history, row - (TAPS - 1 - tap), in_head & continues, STRIDE, TAPS) * weights[tap]
            )
        last, kept = length - (TAPS - 1) + row, (row < TAPS - 1) & in_head
        tail = tl.load(source + (start + last) * SOURCE_STRIDE + column, kept & (last >= 0), 0.0)
        tail += _load_history(history, last, kept & continues, STRIDE, TAPS)
        tl.debug_barrier()  # other threads read the rows that this one overwrites
        for copy in tl.static_range(COPIES):
            tl.store(history + row * STRIDE + copy * SPACING, tail, kept)
    return convolved


@triton.jit(
    do_not_specialize=["sequences", "num_slots"], do_not_specialize_on_alignment=["b", "starts", "slots", "seq_lens"]
)
def _inputs_kernel(
    activated, g, beta, history, qkv, f, b, taps, a_log, dt_bias, starts, slots, seq_lens, sequences, num_slots,
    lower_bound, HEADS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, TAPS: tl.constexpr,
    BOUNDED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = HEADS * WIDTH
    head = tl.program_id(0) % HEADS
    request, start, length, first_row = find_chunk(starts, sequences, tl.program_id(0) // HEADS, ROWS)
    if first_row >= length:
        return
    slot, exists, continues = find_slot(slots, seq_lens, num_slots, request, length)
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, TILE)[None, :]
    position, channel, in_head = first_row + row, head * WIDTH + column, column < WIDTH
    here, inside = (start + first_row) * CHANNELS + (row * CHANNELS + channel), (position < length) & in_head

    bias = load_wide(dt_bias + channel, in_head)
    tl.store(
        g + here, log_decay(load_wide(f + here, inside) + bias, tl.load(a_log + head), lower_bound, BOUNDED), inside
    )
    line = (start + position) * HEADS + head
    tl.store(beta + line, tl.sigmoid(load_wide(b + line, position < length)), position < length)

    for part in tl.static_range(3):
        own_history = history + slot * ((TAPS - 1) * 3 * CHANNELS) + part * CHANNELS + channel
        convolved = convolve_rows(
            qkv[part], channel, own_history, taps + (part * CHANNELS + channel) * TAPS, in_head,
            (start, first_row, length, exists, continues), CHANNELS, 3 * CHANNELS, TAPS, ROWS,
        )  # fmt: skip
        tl.store(activated[part] + here, activate(convolved, part, WIDTH), inside)


@triton.jit(do_not_specialize=["lines"])
def _norm_kernel(out, z, weight, lines, eps, WIDTH: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr):
    line = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, TILE)[None, :]
    here, inside = line * WIDTH + column, (line < lines) & (column < WIDTH)
    result, gate = load_wide(out + here, inside), load_wide(z + here, inside)
    tl.store(out + here, gated_norm(result, load_wide(weight + column, column < WIDTH), gate, eps, WIDTH), inside)
