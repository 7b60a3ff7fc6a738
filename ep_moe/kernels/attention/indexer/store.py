"""Writes the indexer's paged key cache: k [T, D] -> keys [blocks, block_size / P, D].

`store_pools` keeps one key for P tokens, and `store_token_keys` one for each token, as DeepSeek-V3.2 does.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import next_power_of_2, widen
from ep_moe.kernels.attention.limits import with_strides
from ep_moe.kernels.attention.rope import rotate, rotate_queries, rotation_at
from ep_moe.kernels.common.ops import writes_into
from ep_moe.kernels.common.runtime import launch, use_kernel


@writes_into("keys", "tail")
def store_pools(
    keys: Tensor,
    tail: Tensor,
    k: Tensor,
    gates: Tensor,
    slots: Tensor,
    ape: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    eps: float,
) -> None:
    """Pool each run of P tokens' keys into one. The caches are contiguous. A negative slot is padding.

    The tokens of an unfinished pool wait in their block's `tail` [blocks, 2, P, D]. A token's slot says where it stands
    in its pool, and its neighbours' slots say which members came in this call, so no kernel looks at the requests.
    """
    pool, width = ape.shape
    block_size = keys.shape[1] * pool
    if use_kernel(k):
        k, gates, slots, *weights = (part.contiguous() for part in (k, gates, slots, ape, norm_weight, norm_bias))
        shared = tail, k, gates, slots, len(k), len(keys) * block_size
        sizes = {"BLOCK_SIZE": block_size, "POOL": pool, "WIDTH": width, "WIDTH_TILE": next_power_of_2(width)}
        # Two launches, because the new tail may replace rows that the first pool still has to read.
        launch(_pool_kernel, len(k), k, *shared, keys, *weights, eps, **sizes, POOL_TILE=next_power_of_2(pool))
        launch(_tail_kernel, len(k), k, *shared, **sizes, num_warps=1)
        return

    def in_this_call(token: Tensor, step: Tensor) -> Tensor:
        other = token + step
        return (other >= 0) & (other < len(k)) & (slots[other.clamp(0, len(k) - 1)] == slots[token] + step)

    new, token = torch.stack([k, gates], 1), torch.nonzero(slots >= 0)[:, 0]
    last, back = token[slots[token] % pool == pool - 1], torch.arange(1 - pool, 1, device=k.device)
    members = new[(last[:, None] + back).clamp(min=0)].transpose(1, 2)
    members = members.where(in_this_call(last[:, None], back)[:, None, :, None], tail[slots[last] // block_size])
    raw, logits = widen(members).unbind(1)
    normed = F.layer_norm(raw, [width], eps=eps) * norm_weight + norm_bias
    keys.view(-1, width)[slots[last] // pool] = ((logits + ape).softmax(1) * normed).sum(1).to(keys.dtype)
    waiting = token[~in_this_call(token, pool - 1 - slots[token] % pool)]
    tail[slots[waiting] // block_size, :, slots[waiting] % pool] = new[waiting]


@triton.jit
def _row_moments(raw, inside, eps, WIDTH: tl.constexpr):
    """The mean and the reciprocal deviation of each row of `raw`, which is 0 where it is not `inside`."""
    mean = tl.sum(raw, 1, keep_dims=True) / WIDTH
    centred = tl.where(inside, raw - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / WIDTH + eps)


@triton.jit
def _normalise(raw, moments, weight, bias, column, inside):
    gain = tl.load(weight + column, inside, other=0.0).to(tl.float32)
    return (raw - moments[0]) * moments[1] * gain + tl.load(bias + column, inside, other=0.0).to(tl.float32)


@triton.jit
def _new_or_old(new, old, is_new, inside):
    return tl.where(is_new, tl.load(new, inside & is_new, other=0.0), tl.load(old, inside, other=0.0)).to(tl.float32)


@triton.jit(do_not_specialize=["tokens", "capacity"], do_not_specialize_on_alignment=["slots"])
def _pool_kernel(
    tail, k, gates, slots, tokens, capacity, keys, ape, norm_weight, norm_bias, eps,
    BLOCK_SIZE: tl.constexpr, POOL: tl.constexpr, WIDTH: tl.constexpr,
    WIDTH_TILE: tl.constexpr, POOL_TILE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if (slot >= 0) & (slot < capacity) & (slot % POOL == POOL - 1):
        member, column = tl.arange(0, POOL_TILE)[:, None], tl.arange(0, WIDTH_TILE)[None, :]
        inside, back = (member < POOL) & (column < WIDTH), member - (POOL - 1)
        is_new = tl.load(slots + token + back, (token + back >= 0) & (member < POOL), other=-1) == slot + back
        new, old = (token + back) * WIDTH + column, tail + (slot // BLOCK_SIZE * 2 * POOL + member) * WIDTH + column
        raw = _new_or_old(k + new, old, is_new, inside)
        normed = _normalise(raw, _row_moments(raw, inside, eps, WIDTH), norm_weight, norm_bias, column, column < WIDTH)
        logits = _new_or_old(gates + new, old + POOL * WIDTH, is_new, inside)
        logits += tl.load(ape + member * WIDTH + column, inside, other=0.0).to(tl.float32)
        logits = tl.where(member < POOL, logits, -float("inf"))
        weights = tl.exp(logits - tl.max(logits, 0, keep_dims=True))
        pooled = tl.sum(tl.where(inside, weights * normed, 0.0), 0, keep_dims=True) / tl.sum(weights, 0, keep_dims=True)
        tl.store(keys + slot // POOL * WIDTH + column, pooled, column < WIDTH)


@triton.jit(do_not_specialize=["tokens", "capacity"], do_not_specialize_on_alignment=["slots"])
def _tail_kernel(
    tail, k, gates, slots, tokens, capacity,
    BLOCK_SIZE: tl.constexpr, POOL: tl.constexpr, WIDTH: tl.constexpr, WIDTH_TILE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if (slot >= 0) & (slot < capacity):
        ahead = POOL - 1 - slot % POOL
        if tl.load(slots + token + ahead, token + ahead < tokens, other=-1) != slot + ahead:
            column = tl.arange(0, WIDTH_TILE)
            row, inside = tail + (slot // BLOCK_SIZE * 2 * POOL + slot % POOL) * WIDTH + column, column < WIDTH
            tl.store(row, tl.load(k + token * WIDTH + column, inside), inside)
            tl.store(row + POOL * WIDTH, tl.load(gates + token * WIDTH + column, inside), inside)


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
    """One kernel normalises each key, rotates its first channels, and rotates those of q [T, N, D] in place.

    `keys` is contiguous. A negative slot is not written. Without `turns` nothing rotates.
    """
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
    moments = _row_moments(raw, column < WIDTH, eps, WIDTH)
    normed = _normalise(raw, moments, norm_weight, norm_bias, column, column < WIDTH)
    tl.store(target + column, normed, kept & (column >= ROPE) & (column < WIDTH))
    if ROPE:
        lane = tl.arange(0, ROPE_TILE)[None, :].to(tl.int64)
        rotation = rotation_at(tl.load(positions + token), turns, magnitude, lane, ROPE, INTERLEAVED)
        _, partner, cos, sin = rotation
        own = tl.load(source + lane, lane < ROPE, other=0.0).to(tl.float32)
        other = tl.load(source + partner, lane < ROPE, other=0.0).to(tl.float32)
        own = _normalise(own, moments, norm_weight, norm_bias, lane, lane < ROPE)
        other = _normalise(other, moments, norm_weight, norm_bias, partner, lane < ROPE)
        tl.store(target + lane, own * cos + other * sin, kept & (lane < ROPE))
        rotate_queries(q, token, rotation, HEADS, ROPE)
