"""Rotary position embeddings (RoPE), in PyTorch and for use inside kernels."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import widen

TWO_PI = tl.constexpr(2 * math.pi)


def rotate(x: Tensor, positions: Tensor, turns: Tensor, magnitude: float, interleaved: bool) -> Tensor:
    """RoPE for x [..., dr] at `positions` [...]. `turns` fp64 [dr / 2] are the frequencies, divided by 2π."""
    angles = (positions[..., None] * turns).frac() * TWO_PI.value  # in fp32 an angle at position 10⁵ is off by 0.004
    wide = widen(x)
    cos, sin = ((magnitude * part).to(wide.dtype) for part in (angles.cos(), angles.sin()))
    a, b = (wide[..., 0::2], wide[..., 1::2]) if interleaved else wide.chunk(2, -1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).flatten(-2).to(x.dtype)


@triton.jit
def load_rotated(rows, stride, exists, rotation):
    """Each value times the cosine, plus the other value of its rotary pair times the signed sine."""
    column, partner, cos, sin = rotation
    own = tl.load(rows + column * stride, exists, other=0.0).to(tl.float32)
    return own * cos + tl.load(rows + partner * stride, exists, other=0.0).to(tl.float32) * sin


@triton.jit
def rotation_at(position, turns, magnitude, lane, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr):
    """For the columns `lane` [1, ·]: themselves, their partners, the cosines and the signed sines."""
    if INTERLEAVED:
        pair, partner = lane // 2, lane ^ 1
    else:
        pair, partner = lane % (ROPE // 2), (lane + ROPE // 2) % ROPE
    cycles = position.to(tl.float64) * tl.load(turns + pair, lane < ROPE, other=0.0)
    angle = (cycles - tl.floor(cycles + 0.5)).to(tl.float32) * TWO_PI
    sin = tl.where(partner > lane, -magnitude, magnitude) * tl.sin(angle)
    return lane, partner, magnitude * tl.cos(angle), sin


@triton.jit
def rotate_queries(q, token, rotation, HEADS: tl.constexpr, ROPE: tl.constexpr):
    """Rotate all heads of one token in place. `q` is as `with_strides` gives it."""
    lane = rotation[0]
    for first in range(0, HEADS, 32):
        head = first + tl.arange(0, 32)[:, None].to(tl.int64)
        rows, exists = q[0] + token * q[1] + head * q[2], (head < HEADS) & (lane < ROPE)
        queries = load_rotated(rows, q[3], exists, rotation)
        tl.debug_barrier()  # another thread may not yet have read this value as its partner
        tl.store(rows + lane * q[3], queries, exists)
