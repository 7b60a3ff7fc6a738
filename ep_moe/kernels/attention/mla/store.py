"""Normalises the latents, rotates the RoPE parts and writes both to their cache slots, in one kernel.

kv [T, r + dr] -> latent [slots, r], rope [slots, dr], and for FP8 latents scales [slots]. The queries' RoPE parts
[T, N, dr] rotate in place in the same launch, by the sines and cosines that a token's program already holds.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import next_power_of_2, widen
from ep_moe.kernels.attention.limits import with_strides
from ep_moe.kernels.attention.mla.operands import FP8
from ep_moe.kernels.attention.rope import load_rotated, rotate, rotate_queries, rotation_at
from ep_moe.kernels.common.ops import writes_into
from ep_moe.kernels.common.runtime import launch, use_kernel

_FP8_MAX = tl.constexpr(torch.finfo(FP8).max)
_SMALLEST_SCALE = tl.constexpr(1e-30)  # a row of zeros is not divided by zero


@writes_into("latent", "rope", "scales", "q_rope")
def store_latents(
    latent: Tensor,
    rope: Tensor | None,
    scales: Tensor | None,
    q_rope: Tensor | None,
    kv: Tensor,
    slots: Tensor,
    norm_weight: Tensor,
    eps: float,
    positions: Tensor,
    turns: Tensor | None,
    magnitude: float,
    interleaved: bool,
) -> None:
    """A negative slot is not written. Without `turns` nothing rotates."""
    for name, cache in (("latent", latent), ("rope", rope), ("scales", scales)):
        if cache is not None and not cache.is_contiguous():
            raise ValueError(f"the cache's {name} has strides {cache.stride()}, expected a contiguous tensor")
    rank = latent.shape[-1]
    rope_dim, capacity = kv.shape[1] - rank, latent.numel() // rank
    if turns is None:
        q_rope = None
    # The interpreter rounds to FP8 wrongly.
    if use_kernel(kv) and use_kernel(latent) and (kv.is_cuda or scales is None):
        launch(
            _store_kernel, len(kv), kv,
            latent, rope, scales, with_strides(q_rope), with_strides(kv),
            slots.contiguous(), norm_weight.contiguous(), positions.contiguous(), turns, capacity, eps, magnitude,
            RANK=rank, ROPE=rope_dim, HEADS=0 if q_rope is None else q_rope.shape[1], INTERLEAVED=interleaved,
            RANK_TILE=next_power_of_2(rank), ROPE_TILE=max(2, next_power_of_2(rope_dim)),
        )  # fmt: skip
        return
    raw, k_rope = widen(kv).split([rank, rope_dim], 1)
    normed = raw * (raw.square().mean(1, keepdim=True) + eps).rsqrt() * norm_weight
    if turns is not None:
        k_rope = rotate(k_rope, positions, turns, magnitude, interleaved)
        if q_rope is not None:
            q_rope.copy_(rotate(q_rope, positions[:, None], turns, magnitude, interleaved))
    kept = slots >= 0
    if scales is not None:
        factors = (normed.abs().amax(1) / _FP8_MAX.value).clamp(min=_SMALLEST_SCALE.value).float()
        scales.view(-1)[slots[kept]] = factors[kept]
        normed = normed / factors[:, None]
    latent.view(-1, rank)[slots[kept]] = normed[kept].to(latent.dtype)
    if rope is not None:
        rope.view(-1, rope_dim)[slots[kept]] = k_rope[kept].to(rope.dtype)


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["slots", "positions"])
def _store_kernel(
    latent, rope, scales, q_rope, kv, slots, norm_weight, positions, turns, capacity, eps, magnitude,
    RANK: tl.constexpr, ROPE: tl.constexpr, HEADS: tl.constexpr, INTERLEAVED: tl.constexpr,
    RANK_TILE: tl.constexpr, ROPE_TILE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    # Without `where`, Triton 3.9's interpreter broadcasts a scalar comparison as an integer.
    kept = tl.where((slot >= 0) & (slot < capacity), True, False)
    source, column = kv[0] + token * kv[1], tl.arange(0, RANK_TILE).to(tl.int64)
    raw = tl.load(source + column * kv[2], column < RANK, other=0.0).to(tl.float32)
    weight = tl.load(norm_weight + column, column < RANK, other=0.0).to(tl.float32)
    normed = raw * tl.rsqrt(tl.sum(raw * raw) / RANK + eps) * weight
    if scales is not None:
        factor = tl.maximum(tl.max(tl.abs(normed)) / _FP8_MAX, _SMALLEST_SCALE)
        tl.store(scales + slot, factor, kept)
        normed /= factor
    tl.store(latent + slot * RANK + column, normed, kept & (column < RANK))

    if ROPE:
        lane = tl.arange(0, ROPE_TILE)[None, :].to(tl.int64)
        source += tl.cast(kv[2], tl.int64) * RANK
        if turns is None:
            key = tl.load(source + lane * kv[2], lane < ROPE)
        else:
            rotation = rotation_at(tl.load(positions + token), turns, magnitude, lane, ROPE, INTERLEAVED)
            key = load_rotated(source, kv[2], lane < ROPE, rotation)
            if q_rope is not None:
                rotate_queries(q_rope, token, rotation, HEADS, ROPE)
        tl.store(rope + slot * ROPE + lane, key, kept & (lane < ROPE))
