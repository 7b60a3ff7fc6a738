"""A Gated DeltaNet layer's decode step in one launch: short convolution, gates, delta rule and gated output norm.

projected [B, ·] -> out [B, N·V]; layout.py has the shapes. A program takes one value head of one request, and loads its
state first: the rest is computed while that arrives.
"""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.attention.gdn import reference
from ep_moe.kernels.attention.gdn.layout import Mixer, columns_of, sizes_of
from ep_moe.kernels.attention.kda.decode import convolve_token
from ep_moe.kernels.attention.kda.features import activate, gated_norm, log_decay
from ep_moe.kernels.attention.kda.packing import Requests, find_slot
from ep_moe.kernels.attention.kda.stepwise import advance, load_wide
from ep_moe.kernels.common.pdl import launch_pdl, pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import use_kernel


def gdn_decode(
    out: Tensor, recurrent: Tensor, history: Tensor, projected: Tensor, mixer: Mixer, requests: Requests
) -> None:
    """Request b has row b. A `seq_len` of 1 starts from zeros, and one of 0 is padding, whose output is 0."""
    count = len(requests.slots)
    if not use_kernel(out):
        reference.mix(out, recurrent, history, projected, mixer, requests, range(count + 1))
        return
    launch_pdl(
        _decode_kernel, count * recurrent.shape[1], out, out, recurrent, history, projected, *mixer[:5], *requests,
        len(recurrent), **sizes_of(recurrent, mixer), TAPS=mixer.taps.shape[2],
        num_warps=4,  # with more, Triton repeats the convolution for every row of the state that a thread holds
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_slots"], do_not_specialize_on_alignment=["slots", "seq_lens"])
def _decode_kernel(
    out, recurrent, history, projected, taps, a_log, dt_bias, norm, eps, slots, seq_lens, num_slots,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr, STRIDE: tl.constexpr, INTERLEAVED: tl.constexpr, TAPS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    KEPT: tl.constexpr = 2 * KEY + VALUE  # a head's part of a row of the history
    pdl_launch_dependents(PDL)
    request, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    keys, values = tl.arange(0, KEY_TILE), tl.arange(0, VALUE_TILE)
    is_key, is_value = keys < KEY, values < VALUE
    out += tl.program_id(0).to(tl.int64) * VALUE + values
    pdl_wait(PDL)
    slot, exists, continues = find_slot(slots, seq_lens, num_slots, request, 1)
    padding = tl.load(seq_lens + request) == 0
    if padding | ~exists:
        tl.store(out, tl.where(padding, 0.0, float("nan")), is_value)
        return
    place = recurrent + (slot * HEADS + head) * (KEY * VALUE) + (keys[:, None] * VALUE + values[None, :])
    held = is_key[:, None] & is_value[None, :]
    state = tl.load(place, held & continues, 0.0)

    projected += request.to(tl.int64) * STRIDE
    history += (slot * ((TAPS - 1) * HEADS) + head) * KEPT
    q, k, v, z, b, a = columns_of(head, HEADS, GROUP, KEY, VALUE, INTERLEAVED)
    channels = columns_of(head, HEADS, GROUP, KEY, VALUE, False)
    query, q_window = convolve_token(
        projected + q + keys, history, taps + channels[0] * TAPS, keys, is_key, continues, HEADS * KEPT, TAPS
    )
    key, k_window = convolve_token(
        projected + k + keys, history + KEY, taps + channels[1] * TAPS, keys, is_key, continues, HEADS * KEPT, TAPS
    )
    value, v_window = convolve_token(
        projected + v + values, history + 2 * KEY, taps + channels[2] * TAPS, values, is_value, continues,
        HEADS * KEPT, TAPS,
    )  # fmt: skip
    biased = tl.load(projected + a).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
    g = log_decay(biased + tl.zeros((1,), tl.float32), tl.load(a_log + head), 0.0, False)
    beta = tl.sigmoid(tl.load(projected + b).to(tl.float32))
    weight, gate = load_wide(norm + values, is_value), load_wide(projected + z + values, is_value)
    query, key, value = activate(query, 0, KEY), activate(key, 1, KEY), activate(value, 2, VALUE)

    tl.debug_barrier()  # several threads read what one of them now overwrites
    for tap in tl.static_range(TAPS - 1):
        row = history + tap * HEADS * KEPT
        tl.store(row + keys, q_window[tap + 1], is_key)
        tl.store(row + KEY + keys, k_window[tap + 1], is_key)
        tl.store(row + 2 * KEY + values, v_window[tap + 1], is_value)
    state = advance(state, key, value, g, beta)
    tl.store(place, state, held)
    result = gated_norm(tl.sum(state * query[:, None], 0), weight, gate, eps, VALUE)
    tl.store(out, result * gate, is_value)  # the gate is SiLU
