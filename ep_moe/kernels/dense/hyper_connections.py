"""Manifold-constrained hyper-connections (mHC): S residual streams [T, S, H], mixed by per-token weights.

A block reads a weighted sum of the streams, and its output is added to a mix of them. A token's S·(S + 2) weights are
made in one program, the Sinkhorn iterations included. All tensors are contiguous.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2, widen
from ep_moe.kernels.common.pdl import launch_pdl, pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import use_kernel
from ep_moe.kernels.dense.norm import rms_norm


class Mixing(NamedTuple):
    base: Tensor  # [S·(S + 2)]: the biases of the read, write and mix weights
    scale: Tensor  # [3]
    iterations: int
    floor: float  # keeps every weight and divisor above 0


def read_streams(streams: Tensor, logits: Tensor, mixing: Mixing, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The block's normalised input [T, H], and the weights [T, S + 1, S] for `write_streams`.

    `logits` [T, S·(S + 2)] are a projection of the streams as they are: their norm is applied here.
    """
    tokens, count, width = streams.shape
    if not use_kernel(streams):
        return _read_reference(streams, logits, mixing, gain, eps)
    out, weights = streams.new_empty(tokens, width), logits.new_empty(tokens, count + 1, count)
    launch_pdl(
        _read_kernel, tokens, streams, streams, logits, out, weights, *mixing, gain, eps, COUNT=count, WIDTH=width,
        LANES=next_power_of_2(count), TILE=next_power_of_2(width), num_warps=8,
    )  # fmt: skip
    return out, weights


def write_streams(streams: Tensor, update: Tensor, weights: Tensor) -> Tensor:
    """New streams: stream j is the sum over i of `weights[i, j]` times stream i, with the update [T, H] as the last."""
    tokens, count, width = streams.shape
    if not use_kernel(streams):
        return (weights.mT @ widen(torch.cat([streams, update[:, None]], 1))).to(streams.dtype)
    out = torch.empty_like(streams)
    launch_pdl(
        _write_kernel, tokens * cdiv(width, 1024), streams, streams, update.contiguous(), weights, out,
        COUNT=count, WIDTH=width, LANES=next_power_of_2(count), TILE=1024,
    )  # fmt: skip
    return out


def _read_reference(streams: Tensor, logits: Tensor, mixing: Mixing, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    wide, count = widen(streams), streams.shape[1]
    sizes = [count, count, count * count]
    parts = (logits * (wide.square().mean((1, 2))[:, None] + eps).rsqrt()).split(sizes, 1)
    read, write, mix = (part * s + b for part, s, b in zip(parts, mixing.scale, mixing.base.split(sizes), strict=True))
    mix = mix.unflatten(1, (count, count)).softmax(2) + mixing.floor
    for axis in [1, *[2, 1] * (mixing.iterations - 1)]:
        mix = mix / (mix.sum(axis, keepdim=True) + mixing.floor)
    out = rms_norm(((read.sigmoid() + mixing.floor)[..., None] * wide).sum(1), gain, eps)
    return out.to(streams.dtype), torch.cat([mix, 2 * write.sigmoid()[:, None]], 1)


@triton.jit
def _logit(logits, base, scale, place, exists, factor):
    scaled = tl.load(logits + place, exists, other=0.0) * factor * tl.load(scale)
    return scaled + tl.load(base + place, exists, other=0.0)


@triton.jit
def _read_kernel(
    streams, logits, out, weights, base, scale, iterations, floor, gain, eps,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    token, lane, column = tl.program_id(0).to(tl.int64), tl.arange(0, LANES), tl.arange(0, TILE)
    real = lane < COUNT
    places = streams + (token * COUNT + lane)[:, None] * WIDTH + column[None, :]
    rows = tl.load(places, real[:, None] & (column < WIDTH)[None, :], other=0.0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(tl.sum(rows * rows, 0)) / (COUNT * WIDTH) + eps)
    logits += token * (COUNT * (COUNT + 2))
    weights += token * (COUNT * (COUNT + 1))

    x = tl.sum((tl.sigmoid(_logit(logits, base, scale, lane, real, factor)) + floor)[:, None] * rows, 0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(gain + column, column < WIDTH, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, x, column < WIDTH)
    write = 2 * tl.sigmoid(_logit(logits, base, scale + 1, COUNT + lane, real, factor))
    tl.store(weights + COUNT * COUNT + lane, write, real)

    cell, exists = lane[:, None] * COUNT + lane[None, :], real[:, None] & real[None, :]
    mix = tl.where(real[None, :], _logit(logits, base, scale + 2, 2 * COUNT + cell, exists, factor), -float("inf"))
    mix = tl.exp(mix - tl.max(mix, 1, keep_dims=True))
    mix = tl.where(exists, mix / tl.sum(mix, 1, keep_dims=True) + floor, 0.0)
    mix /= tl.sum(mix, 0, keep_dims=True) + floor
    for _ in range(iterations - 1):
        mix /= tl.sum(mix, 1, keep_dims=True) + floor
        mix /= tl.sum(mix, 0, keep_dims=True) + floor
    tl.store(weights + cell, mix, exists)


@triton.jit
def _write_kernel(
    streams, update, weights, out,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    token, lane = (tl.program_id(0) // tl.cdiv(WIDTH, TILE)).to(tl.int64), tl.arange(0, LANES)[:, None]
    column = tl.program_id(0) % tl.cdiv(WIDTH, TILE) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((LANES, TILE), tl.float32)
    for source in tl.static_range(COUNT + 1):
        row = update + token * WIDTH if source == COUNT else streams + (token * COUNT + source) * WIDTH
        factors = tl.load(weights + (token * (COUNT + 1) + source) * COUNT + lane, lane < COUNT, other=0.0)
        total += factors * tl.load(row + column, column < WIDTH, other=0.0).to(tl.float32)
    tl.store(out + (token * COUNT + lane) * WIDTH + column, total, (lane < COUNT) & (column < WIDTH))
