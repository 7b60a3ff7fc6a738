"""A KDA layer's decode step in one launch: short convolution, gates, delta rule and gated output norm.

Projections: q, k, v, f, z [B, N·D] and b [B, N]. Weights: taps [3·N·D, 1, taps], A_log [N], dt_bias [N·D], norm [D].
States: recurrent [slots, N, D, D] and history [slots, taps - 1, 3·N·D].
A program takes one head of one request, and loads its state first: the rest is computed while that arrives.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.attention.kda import reference
from ep_moe.kernels.attention.kda.features import activate, gated_norm, log_decay, sizes_of
from ep_moe.kernels.attention.kda.packing import Requests, find_slot
from ep_moe.kernels.attention.kda.stepwise import advance, load_wide
from ep_moe.kernels.common.ops import writes_into
from ep_moe.kernels.common.runtime import launch, use_kernel


@writes_into("out", "recurrent", "history")
def kda_decode(
    out: Tensor,
    recurrent: Tensor,
    history: Tensor,
    projections: Sequence[Tensor],
    weights: Sequence[Tensor],
    slots: Tensor,
    seq_lens: Tensor,
    lower_bound: float | None,
    eps: float,
) -> None:
    """Request b has row b. A `seq_len` of 1 starts from zeros, and one of 0 is padding, whose output is 0."""
    if not use_kernel(out):
        requests = Requests(slots, seq_lens)
        reference.mix(out, recurrent, history, projections, weights, requests, range(len(slots) + 1), lower_bound, eps)
        return
    sizes = sizes_of(recurrent, history, lower_bound)
    launch(
        _decode_kernel, len(slots) * sizes["HEADS"], out, out, recurrent, history, *projections, *weights,
        slots, seq_lens, len(recurrent), lower_bound or 0.0, eps, **sizes,
        num_warps=4,  # with more, Triton repeats the convolution for every row of the state that a thread holds
    )  # fmt: skip


@triton.jit
def convolve_token(newest, history, taps, channel, in_head, continues, STRIDE: tl.constexpr, TAPS: tl.constexpr):
    """Return the convolution and its inputs, oldest first."""
    window = ()
    for tap in tl.static_range(TAPS - 1):
        earlier = tl.load(history + tap * STRIDE + channel, in_head & continues, 0.0)
        window += (earlier,)  # type: ignore[assignment]
    window += (tl.load(newest, in_head, 0.0),)  # type: ignore[assignment]
    convolved = tl.zeros(channel.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        convolved += window[tap] * load_wide(taps + channel * TAPS + tap, in_head)
    return convolved, window


@triton.jit(do_not_specialize=["num_slots"], do_not_specialize_on_alignment=["slots", "seq_lens"])
def _decode_kernel(
    out, recurrent, history, q, k, v, f, z, b, taps, a_log, dt_bias, norm_weight, slots, seq_lens, num_slots,
    lower_bound, eps,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, TAPS: tl.constexpr, BOUNDED: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = HEADS * WIDTH
    request, head, column = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.arange(0, TILE)
    line, channel, in_head = tl.program_id(0).to(tl.int64) * WIDTH + column, head * WIDTH + column, column < WIDTH
    slot, exists, continues = find_slot(slots, seq_lens, num_slots, request, 1)
    padding = tl.load(seq_lens + request) == 0
    if padding | ~exists:
        tl.store(out + line, tl.where(padding, 0.0, float("nan")), in_head)
        return
    place = recurrent + (slot * HEADS + head) * (WIDTH * WIDTH) + (column[:, None] * WIDTH + column[None, :])
    held = in_head[:, None] & in_head[None, :]
    state = tl.load(place, held & continues, 0.0)

    history += slot * ((TAPS - 1) * 3 * CHANNELS)
    query, q_window = convolve_token(q + line, history, taps, channel, in_head, continues, 3 * CHANNELS, TAPS)
    key, k_window = convolve_token(k + line, history, taps, CHANNELS + channel, in_head, continues, 3 * CHANNELS, TAPS)
    value, v_window = convolve_token(
        v + line, history, taps, 2 * CHANNELS + channel, in_head, continues, 3 * CHANNELS, TAPS
    )
    biased = load_wide(f + line, in_head) + load_wide(dt_bias + channel, in_head)
    g = log_decay(biased, tl.load(a_log + head), lower_bound, BOUNDED)
    beta = tl.sigmoid(tl.load(b + tl.program_id(0)).to(tl.float32))
    weight, gate = load_wide(norm_weight + column, in_head), load_wide(z + line, in_head)
    query, key, value = activate(query, 0, WIDTH), activate(key, 1, WIDTH), activate(value, 2, WIDTH)

    tl.debug_barrier()  # several threads read what one of them now overwrites
    for tap in tl.static_range(TAPS - 1):
        row = history + tap * 3 * CHANNELS + channel
        tl.store(row, q_window[tap + 1], in_head)
        tl.store(row + CHANNELS, k_window[tap + 1], in_head)
        tl.store(row + 2 * CHANNELS, v_window[tap + 1], in_head)
    state = advance(state, key, value, g, beta)
    tl.store(place, state, held)
    tl.store(out + line, gated_norm(tl.sum(state * query[:, None], 0), weight, gate, eps, WIDTH), in_head)
