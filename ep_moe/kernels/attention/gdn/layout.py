"""The operands of a Gated DeltaNet layer, with M key heads of width K, and N = M·G value heads of width V.

A token's projection holds q and k [M, K], v and the output's gate z [N, V], and the logits b (β) and a (decay) [N].
States: recurrent fp32 [slots, N, K, V], and history [slots, taps - 1, N, 2·K + V], the last rows of q, k and v before
the convolution. Each value head has its own copy of q and k there, so that no program of a decode waits for another.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.attention.kda.packing import tile_of


class Mixer(NamedTuple):
    """All of a layer that lies between its projections."""

    taps: Tensor  # [2·M·K + N·V, 1, taps], for q, then k, then v
    a_log: Tensor  # [N]
    dt_bias: Tensor  # [N]
    norm: Tensor  # [V]
    eps: float
    key_heads: int
    # The projection is q, k, v and z for each key head in turn, then b and a likewise. If not, it is q, k, v, z, b, a.
    interleaved: bool


def sizes_of(recurrent: Tensor, mixer: Mixer) -> dict[str, int]:
    """What all kernels of a layer are compiled for."""
    _, heads, key_dim, value_dim = recurrent.shape
    return {
        "HEADS": heads,
        "GROUP": heads // mixer.key_heads,
        "KEY": key_dim,
        "VALUE": value_dim,
        "KEY_TILE": tile_of(key_dim),
        "VALUE_TILE": tile_of(value_dim),
        "STRIDE": 2 * (mixer.key_heads * key_dim + heads * value_dim + heads),  # of the projection
        "INTERLEAVED": mixer.interleaved,
    }


@triton.jit
def columns_of(
    head, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, INTERLEAVED: tl.constexpr
):
    """Where a value head's q, k, v, z, b and a begin. Without `INTERLEAVED`, the first three index the taps too."""
    KEYS: tl.constexpr = HEADS // GROUP * KEY
    LOGITS: tl.constexpr = 2 * (KEYS + HEADS * VALUE)
    key_head, member = head // GROUP, head % GROUP
    if INTERLEAVED:
        q, b = key_head * (2 * (KEY + GROUP * VALUE)), LOGITS + key_head * (2 * GROUP) + member
        v = q + 2 * KEY + member * VALUE
        k, z, a = q + KEY, v + GROUP * VALUE, b + GROUP
    else:
        q, v, b = key_head * KEY, 2 * KEYS + head * VALUE, LOGITS + head
        k, z, a = q + KEYS, v + HEADS * VALUE, b + HEADS
    return q, k, v, z, b, a
