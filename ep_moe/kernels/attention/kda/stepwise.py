"""The recurrence token by token, for sequences too short to fill a chunk.

q, k, g [T, N, key], v [T, N, value], beta [T, N]. The state is read once and written once, and that is all the cost.
"""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.kernels.attention.kda.packing import span_of, tile_of
from ep_moe.kernels.common.runtime import launch

_STATE_TILE = 8192  # values of the state in one program


def step_through(
    out: Tensor, final: Tensor, initial: Tensor | None, inputs: list[Tensor], starts: Tensor, longest: int
) -> None:
    """`inputs` are q, k, v, g and beta. Sequences of more than `longest` tokens are left out.

    On a GPU, the kernel asserts that `starts` rise from 0 to the number of tokens.
    """
    sequences, heads, key_dim, value_dim = final.shape
    values = min(tile_of(value_dim), _STATE_TILE // tile_of(key_dim))
    launch(
        _stepwise_kernel, sequences * heads * cdiv(value_dim, values), out, out, final, initial, *inputs, starts,
        len(out), sequences, longest, HEADS=heads, KEY=key_dim, KEY_TILE=tile_of(key_dim), VALUE=value_dim,
        VALUES=values, debug=True, sanitize_overflow=False,  # keeps our assertion, and adds none of Triton's
    )  # fmt: skip


@triton.jit
def load_wide(pointers, mask):
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def advance(state, k, v, g, beta):
    """The state [key, value] after one more token."""
    state *= tl.exp(g)[:, None]
    return state + k[:, None] * (beta * (v - tl.sum(state * k[:, None], 0)))[None, :]


@triton.jit(do_not_specialize=["tokens", "sequences", "longest"], do_not_specialize_on_alignment=["starts"])
def _stepwise_kernel(
    out, final, initial, q, k, v, g, beta, starts, tokens, sequences, longest,
    HEADS: tl.constexpr, KEY: tl.constexpr, KEY_TILE: tl.constexpr, VALUE: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = (VALUE + VALUES - 1) // VALUES
    matrix = tl.program_id(0) // PARTS
    sequence = matrix // HEADS
    start, length = span_of(starts, sequence)
    key, value = tl.arange(0, KEY_TILE), tl.program_id(0) % PARTS * VALUES + tl.arange(0, VALUES)
    place = matrix.to(tl.int64) * (KEY * VALUE) + (key[:, None] * VALUE + value[None, :])
    held = (key[:, None] < KEY) & (value[None, :] < VALUE)
    state = tl.zeros((KEY_TILE, VALUES), tl.float32) if initial is None else tl.load(initial + place, held, 0.0)
    end = start + length  # needed only now, so that the state is on its way meanwhile
    covers = ((sequence > 0) | (start == 0)) & ((sequence < sequences - 1) | (end == tokens))
    inside = (start >= 0) & (start <= end) & (end <= tokens)
    tl.device_assert(covers & inside, "cu_seqlens must rise from 0 to the number of tokens, and never fall")
    if length > longest:
        return
    for step in range(length):
        line = (start + step).to(tl.int64) * HEADS + matrix % HEADS
        keys, values = line * KEY + key, line * VALUE + value
        by_key = [tl.load(tensor + keys, key < KEY, 0.0) for tensor in (q, k, g)]
        target, strength = load_wide(v + values, value < VALUE), tl.load(beta + line).to(tl.float32)
        tl.debug_barrier()  # or Triton would wait for each load, to widen it, before it starts the next
        query, written, decay = [vector.to(tl.float32) for vector in by_key]
        state = advance(state, written, target, decay, strength)
        tl.store(out + values, tl.sum(state * query[:, None], 0), value < VALUE)
    tl.store(final + place, state, held)
