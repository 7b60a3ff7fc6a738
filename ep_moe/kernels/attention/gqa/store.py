"""QK norm, clipping, RoPE and the KV cache's update, in one kernel between the projections and attention.

qkv [T, (N + 2M)·D] -> queries [T, N, D]. Keys and values go to `slots` [T] of the cache, unless the slot is -1.
With an output gate, each head's query is followed in qkv by D values of the gate, which are left alone.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import next_power_of_2, widen
from ep_moe.kernels.attention.rope import TWO_PI, rotate
from ep_moe.kernels.common.pdl import launch_pdl, pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import use_kernel
from ep_moe.kernels.dense.norm import gain_of, rms_norm


class Preparation(NamedTuple):
    """The steps, in the order in which they apply. A norm's weight is [D] for each head, or spans all heads."""

    q_norm: Tensor | None
    k_norm: Tensor | None
    eps: float
    clip: float | None
    turns: Tensor  # fp64 [R / 2], for element i and its partner i + R / 2. RoPE leaves the last D - R alone.
    magnitude: float
    zero_centred: bool = False  # the norms multiply by 1 + weight
    gated: bool = False
    v_norm: bool = False  # each head's values are normalised too, without a weight
    parts: int = 3  # of q, k and v, in qkv. With 2, values start as the keys do. With 1, nothing is stored.


def store_keys(cache: Tensor, qkv: Tensor, slots: Tensor, positions: Tensor, how: Preparation) -> Tensor:
    """Return the queries."""
    _, _, kv_heads, block_size, width = cache.shape
    heads, pairs = (qkv.shape[1] // width - (how.parts - 1) * kv_heads) // (1 + how.gated), len(how.turns)
    if not use_kernel(qkv):
        return _store_reference(cache, qkv, slots, positions, how, heads)
    queries = qkv.new_empty(len(qkv), heads, width)
    launch_pdl(
        _store_kernel, (3 if how.parts > 1 else 1) * len(qkv), qkv, cache, queries, qkv, slots, positions, *how,
        HEADS=heads, KV_HEADS=kv_heads, WIDTH=width, BLOCK_SIZE=block_size, PAIRS=pairs,
        RUN=math.gcd(pairs, width // 2, 8),
        JOINT_NORM=how.q_norm is not None and len(how.q_norm) > width,
        HEADS_TILE=next_power_of_2(heads), KV_TILE=next_power_of_2(kv_heads), HALF_TILE=next_power_of_2(width // 2),
        num_warps=4 if width <= 256 else 8,
    )  # fmt: skip
    return queries


def _store_reference(
    cache: Tensor, qkv: Tensor, slots: Tensor, positions: Tensor, how: Preparation, heads: int
) -> Tensor:
    _, _, kv_heads, block_size, width = cache.shape

    def prepared(x: Tensor, norm: Tensor | None, zero_centred: bool) -> Tensor:
        if norm is not None:
            x = rms_norm(x.unflatten(1, (-1, len(norm))), norm, how.eps, zero_centred).flatten(1)
        return (x if how.clip is None else x.clamp(-how.clip, how.clip)).unflatten(1, (-1, width))

    def rotated(x: Tensor) -> Tensor:
        turning, rest = x.tensor_split([2 * len(how.turns)], 2)
        return torch.cat([rotate(turning, positions[:, None], how.turns, how.magnitude, False), rest], 2)

    q, *kv = widen(qkv).split([(1 + how.gated) * heads * width, *[kv_heads * width] * (how.parts - 1)], 1)
    q = q.unflatten(1, (heads, -1))[..., :width].flatten(1)
    if kv:
        v_norm = q.new_ones(width) if how.v_norm else None
        keys = rotated(prepared(kv[0], how.k_norm, how.zero_centred))
        new, kept = torch.stack([keys, prepared(kv[-1], v_norm, False)], 1), slots >= 0
        cache[slots[kept] // block_size, :, :, slots[kept] % block_size] = new[kept].to(cache.dtype)
    return rotated(prepared(q, how.q_norm, how.zero_centred)).to(qkv.dtype)


@triton.jit
def _move_heads(
    source, target, stride, kept, norm, eps, clip, angles, magnitude,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, JOINT_NORM: tl.constexpr, TILE: tl.constexpr, columns,
    SPACING: tl.constexpr, ZERO_CENTRED: tl.constexpr, BARE_NORM: tl.constexpr = False,
):  # fmt: skip
    head, lower, upper = tl.arange(0, TILE)[:, None], columns[0][None, :], columns[1][None, :]
    exists = (head < HEADS) & (tl.arange(0, columns[0].shape[0])[None, :] < WIDTH // 2)
    low = tl.load(source + head * SPACING + lower, exists, other=0.0).to(tl.float32)
    high = tl.load(source + head * SPACING + upper, exists, other=0.0).to(tl.float32)
    if norm is not None:
        mean = tl.sum(low * low + high * high, 1, keep_dims=True) / WIDTH
        if JOINT_NORM:
            mean = tl.sum(mean, 0, keep_dims=True) / HEADS
        gains, factor = norm + head * (WIDTH if JOINT_NORM else 0), tl.rsqrt(mean + eps)
        low *= factor * gain_of(tl.load(gains + lower, exists, other=0.0), ZERO_CENTRED)
        high *= factor * gain_of(tl.load(gains + upper, exists, other=0.0), ZERO_CENTRED)
    if BARE_NORM:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / WIDTH + eps)
        low, high = low * factor, high * factor
    if clip is not None:
        low = tl.where(tl.abs(low) > clip, tl.where(low > 0, clip, -clip), low)  # minimum would swallow NaN
        high = tl.where(tl.abs(high) > clip, tl.where(high > 0, clip, -clip), high)
    if angles is not None:
        cos, sin = (magnitude * tl.cos(angles))[None, :], (magnitude * tl.sin(angles))[None, :]
        low, high = low * cos - high * sin, high * cos + low * sin
    if kept:
        tl.store(target + head * stride + lower, low, exists)
        tl.store(target + head * stride + upper, high, exists)


@triton.jit
def _store_kernel(
    cache, queries, qkv, slots, positions, q_norm, k_norm, eps, clip, turns, magnitude,
    ZERO_CENTRED: tl.constexpr, GATED: tl.constexpr, V_NORM: tl.constexpr, PARTS: tl.constexpr,
    PAIRS: tl.constexpr, RUN: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, JOINT_NORM: tl.constexpr, HEADS_TILE: tl.constexpr, KV_TILE: tl.constexpr,
    HALF_TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_launch_dependents(PDL)
    PROGRAMS: tl.constexpr = 3 if PARTS > 1 else 1  # for each token
    token, part, pair = (
        (tl.program_id(0) // PROGRAMS).to(tl.int64),
        tl.program_id(0) % PROGRAMS,
        tl.arange(0, HALF_TILE),
    )
    rates = tl.load(turns + pair, pair < PAIRS, other=0.0)
    SPACING: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    halves = pair, pair + WIDTH // 2
    columns = halves
    if PAIRS < WIDTH // 2:  # the columns past RoPE's pair up too, and turn by an angle of 0
        lower, upper = tl.where(pair < PAIRS, pair, pair + PAIRS), pair + tl.where(pair < PAIRS, PAIRS, WIDTH // 2)
        columns = tl.max_contiguous(tl.multiple_of(lower, RUN), RUN), tl.max_contiguous(tl.multiple_of(upper, RUN), RUN)
        magnitude = tl.where(pair < PAIRS, magnitude, 1.0)
    slot, cycles = tl.load(slots + token).to(tl.int64), tl.load(positions + token).to(tl.float64) * rates
    angles = (cycles - tl.floor(cycles + 0.5)).to(tl.float32) * TWO_PI
    source, STRIDE = qkv + token * (HEADS * SPACING + (PARTS - 1) * KV_HEADS * WIDTH), BLOCK_SIZE * WIDTH
    keys = cache + slot // BLOCK_SIZE * (2 * KV_HEADS * STRIDE) + slot % BLOCK_SIZE * WIDTH
    pdl_wait(PDL)
    if part == 0:
        _move_heads(
            source, queries + token * (HEADS * WIDTH), WIDTH, True, q_norm, eps, clip, angles, magnitude,
            HEADS, WIDTH, JOINT_NORM, HEADS_TILE, columns, SPACING, ZERO_CENTRED,
        )  # fmt: skip
    elif part == 1:
        _move_heads(
            source + HEADS * SPACING, keys, STRIDE, slot >= 0, k_norm, eps, clip, angles, magnitude,
            KV_HEADS, WIDTH, JOINT_NORM, KV_TILE, columns, WIDTH, ZERO_CENTRED,
        )  # fmt: skip
    else:
        _move_heads(
            source + HEADS * SPACING + (PARTS - 2) * KV_HEADS * WIDTH, keys + KV_HEADS * STRIDE, STRIDE, slot >= 0,
            None, eps, clip, None, magnitude, KV_HEADS, WIDTH, False, KV_TILE, halves, WIDTH, False, V_NORM,
        )  # fmt: skip
