"""Stores one key for each token, as DeepSeek-V3.2 does: k [T, D] -> keys [blocks, block_size, D].

One kernel normalises the key, rotates its first channels, and rotates those of the queries [T, N, D] in place.
"""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import next_power_of_2, widen
from ep_moe.kernels.attention.indexer.pools import normalise, row_moments
from ep_moe.kernels.attention.limits import with_strides
from ep_moe.kernels.attention.rope import rotate, rotate_queries, rotation_at
from ep_moe.kernels.common.ops import writes_into
from ep_moe.kernels.common.runtime import launch, use_kernel


@writes_into("keys", "q")
def store_token_keys(
    keys: Tensor,
    q: Tensor,
    k: Tensor,
    slots: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    eps: float,
    positions: Tensor,
    turns: Tensor | None,
    magnitude: float,
    interleaved: bool,
) -> None:
    """`keys` is contiguous. A negative slot is not written. Without `turns` nothing rotates."""
    width, rope_dim = k.shape[1], 0 if turns is None else 2 * len(turns)
    if use_kernel(k):
        inputs = (part.contiguous() for part in (k, slots, norm_weight, norm_bias, positions))
        launch(
            _token_keys_kernel, len(k), k, keys, with_strides(q), *inputs, turns, keys.numel() // width, eps, magnitude,
            WIDTH=width, ROPE=rope_dim, HEADS=q.shape[1], INTERLEAVED=interleaved,
            WIDTH_TILE=next_power_of_2(width), ROPE_TILE=next_power_of_2(rope_dim),
        )  # fmt: skip
        return
    normed = F.layer_norm(widen(k), [width], eps=eps) * norm_weight + norm_bias
    if turns is not None:
        normed[:, :rope_dim] = rotate(normed[:, :rope_dim], positions, turns, magnitude, interleaved)
        q[..., :rope_dim] = rotate(q[..., :rope_dim], positions[:, None], turns, magnitude, interleaved)
    keys.view(-1, width)[slots[slots >= 0]] = normed[slots >= 0].to(keys.dtype)


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["slots", "positions"])
def _token_keys_kernel(
    keys, q, k, slots, norm_weight, norm_bias, positions, turns, capacity, eps, magnitude,
    WIDTH: tl.constexpr, ROPE: tl.constexpr, HEADS: tl.constexpr, INTERLEAVED: tl.constexpr,
    WIDTH_TILE: tl.constexpr, ROPE_TILE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    kept = tl.where((slot >= 0) & (slot < capacity), True, False)
    source, target, column = k + token * WIDTH, keys + slot * WIDTH, tl.arange(0, WIDTH_TILE)[None, :]
    raw = tl.load(source + column, column < WIDTH, other=0.0).to(tl.float32)
    moments = row_moments(raw, column < WIDTH, eps, WIDTH)
    normed = normalise(raw, moments, norm_weight, norm_bias, column, column < WIDTH)
    tl.store(target + column, normed, kept & (column >= ROPE) & (column < WIDTH))
    if ROPE:
        lane = tl.arange(0, ROPE_TILE)[None, :].to(tl.int64)
        rotation = rotation_at(tl.load(positions + token), turns, magnitude, lane, ROPE, INTERLEAVED)
        _, partner, cos, sin = rotation
        own = tl.load(source + lane, lane < ROPE, other=0.0).to(tl.float32)
        other = tl.load(source + partner, lane < ROPE, other=0.0).to(tl.float32)
        own = normalise(own, moments, norm_weight, norm_bias, lane, lane < ROPE)
        other = normalise(other, moments, norm_weight, norm_bias, partner, lane < ROPE)
        tl.store(target + lane, own * cos + other * sin, kept & (lane < ROPE))
        rotate_queries(q, token, rotation, HEADS, ROPE)
